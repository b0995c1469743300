// What the matrix multiplications share.
#pragma once

#include "simd.h"

namespace baton {
namespace {

constexpr int kRowsInTask = 32;  // so that threads do not write to the same cache line

// The operands of out = x @ weight.T + bias.
template <typename T>
struct Gemm {
  T* out;           // [tokens, outputs]
  const T* x;       // [tokens, inputs]
  const T* weight;  // [outputs, inputs]
  const T* bias;    // [outputs], or null
  int tokens, inputs, outputs;

  int tasks() const { return (outputs + kRowsInTask - 1) / kRowsInTask; }
};

}  // namespace
}  // namespace baton
