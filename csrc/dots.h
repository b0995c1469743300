// A bfloat16 matrix product on AVX-512's dot-product instruction.
#pragma once

#include "elements.h"

namespace baton {

template <typename T>
struct Product {
  T* out;           // [tokens, outputs]
  const T* x;       // [tokens, inputs]
  const T* weight;  // [outputs, inputs]
  const T* bias;    // [outputs], or null
  int tokens, inputs, outputs;
};

constexpr int kInputMultiple = 2 * kLanes, kOutputMultiple = 8;

#if BATON_CLONED
inline bool has_dots() { return has_wide_vectors() && __builtin_cpu_supports("avx512bf16"); }

// Only where `has_dots`.
void multiply_by_dots(const Product<BFloat16>& p);
#else
inline bool has_dots() { return false; }
#endif

}  // namespace baton
