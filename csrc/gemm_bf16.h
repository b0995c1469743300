// A bfloat16 GEMM on AVX-512's dot-product instruction.
#pragma once

#include "elements.h"

namespace baton {

constexpr int kInputMultiple = 2 * kLanes, kOutputMultiple = 8;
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

#if BATON_CLONED
inline bool has_avx512_bf16() { return has_wide_vectors() && __builtin_cpu_supports("avx512bf16"); }

// Call it only if `has_avx512_bf16()`.
void gemm_bf16(const Gemm<BFloat16>& p);
#endif

}  // namespace baton
