// A bfloat16 matrix product on AVX-512's dot-product instruction.
#pragma once

#include "elements.h"

namespace baton {

constexpr int kInputMultiple = 2 * kLanes, kOutputMultiple = 8;
constexpr int kRowsInTask = 32;  // so that threads do not write to the same cache line

template <typename T>
struct Product {
  T* out;           // [tokens, outputs]
  const T* x;       // [tokens, inputs]
  const T* weight;  // [outputs, inputs]
  const T* bias;    // [outputs], or null
  int tokens, inputs, outputs;

  int tasks() const { return (outputs + kRowsInTask - 1) / kRowsInTask; }
};

#if BATON_CLONED
inline bool has_dots() { return has_wide_vectors() && __builtin_cpu_supports("avx512bf16"); }

// Only where `has_dots`.
void multiply_by_dots(const Product<BFloat16>& p);
#endif

}  // namespace baton
