// All the vectorized kernels, for the includer's target and its `BATON_LANES` floats in a register.
#pragma once

#include "attention.h"
#include "fp8_linear.h"
#include "fused.h"
#include "linear.h"
#include "logits.h"

namespace baton {
namespace {

constexpr Kernels kKernelTable{dense::linear,   fp8::fp8_linear, fp8::dequantize,
                               add_rms_norm,    act_and_mul,     rotate_and_store,
                               paged_attention, widen_row,       argmax};

}  // namespace
}  // namespace baton
