// All the vectorized kernels, for the includer's target and its `BATON_LANES` floats in a register.
#pragma once

#include "attention.h"
#include "experts.h"
#include "fp8_linear.h"
#include "fused.h"
#include "linear.h"
#include "logits.h"
#include "lora.h"
#include "packed_linear.h"
#include "scan.h"

namespace baton {
namespace {

constexpr Kernels kKernelTable{
    dense::linear,
    fp8::fp8_linear,
    fp8::dequantize,
    packed::packed_linear,
    packed::packed_dequantize,
    experts::packed_experts,
    experts::select_experts,
    lora::add_lora,
    add_rms_norm,
    act_and_mul,
    squared_relu,
    mul_sigmoid,
    rotate_and_store,
    paged_attention,
    recurrent::scan,
    recurrent::gated_norm,
    widen_row,
    argmax,
};

}  // namespace
}  // namespace baton
