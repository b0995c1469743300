// Matrix multiplication for a few tokens, which is bound by reading the weights. More tokens in
// bfloat16 go to gemm_bf16.cpp.
#include <algorithm>
#include <type_traits>
#include <vector>

#include "gemm_bf16.h"
#include "tape.h"
#include "thread_pool.h"

namespace baton {
namespace {

constexpr int kStep = kInputMultiple;  // inputs that one load of 16-bit weights covers
constexpr int kRows = 4;               // of the weights, read side by side
constexpr int kMinBf16Tokens = 5;  // with fewer, gemm_bf16 leaves too many lanes empty

// A word holds two 16-bit weights. It is cheapest to split them into even and odd ones, so the
// inputs are put in that order too.
template <typename T>
void load(const T* weights, Floats& first, Floats& second) {
  if constexpr (std::is_same_v<T, float>) {
    first = load_floats(weights), second = load_floats(weights + kLanes);
  } else {
    Words words;
    std::memcpy(&words, weights, sizeof words);
    first = T::widen(words << 16), second = T::widen(words & 0xffff0000u);
  }
}

// A non-temporal prefetch of the weights keeps the server's other code and data in the caches. That
// helps on AMD's cores; on Intel's, that hint also bypasses the L2 cache and its prefetcher.
bool prefers_non_temporal() {
#if BATON_CLONED
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

__attribute__((always_inline)) inline void prefetch(const void* address, bool non_temporal) {
  non_temporal ? __builtin_prefetch(address, 0, 0) : __builtin_prefetch(address);
}

// `wide` is the input as floats, in the order of `load`.
template <typename T, int kTokens>
void tile(const Gemm<T>& p, const float* wide, int row, int token) {
  const T* weight = p.weight + int64_t{row} * p.inputs;
  const float* x = wide + token * p.inputs;
  const bool non_temporal = prefers_non_temporal();
  Floats sums[kRows][kTokens] = {};
  for (int input = 0; input < p.inputs; input += kStep) {
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      Floats first, second;
      load(weight + r * p.inputs + input, first, second);
      // The next tile's weights, in the order that they lie in memory.
      const T* ahead = weight + kRows * (p.inputs + input) + r * kStep;
      prefetch(ahead, non_temporal);
      if constexpr (std::is_same_v<T, float>) prefetch(ahead + kLanes, non_temporal);
#pragma GCC unroll 4
      for (int t = 0; t < kTokens; ++t) {
        sums[r][t] += first * load_floats(x + t * p.inputs + input);
        sums[r][t] += second * load_floats(x + t * p.inputs + input + kLanes);
      }
    }
  }
#pragma GCC unroll 4
  for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const float bias = p.bias ? float(p.bias[row + r]) : 0.0f;
      p.out[int64_t{token + t} * p.outputs + row + r] = sum(sums[r][t]) + bias;
    }
  }
}

template <typename T>
BATON_HOT void multiply(const Gemm<T>& p, const float* wide, int first_row, int max_tile_tokens) {
  for (int row = first_row; row < std::min(first_row + kRowsInTask, p.outputs); row += kRows) {
    int token = 0;
    for (; max_tile_tokens == 4 && token + 4 <= p.tokens; token += 4)
      tile<T, 4>(p, wide, row, token);
    for (; max_tile_tokens == 4 && token + 2 <= p.tokens; token += 2)
      tile<T, 2>(p, wide, row, token);
    for (; token < p.tokens; ++token) tile<T, 1>(p, wide, row, token);
  }
}

template <typename T>
BATON_HOT void widen(const Gemm<T>& p, float* wide) {
  for (int64_t i = 0; i < int64_t{p.tokens} * p.inputs; i += kStep) {
    Floats first, second;
    load(p.x + i, first, second);
    store_floats(wide + i, first), store_floats(wide + i + kLanes, second);
  }
}

template <typename T>
void multiply_as_floats(const Gemm<T>& p) {
  std::vector<float> space(int64_t{p.tokens} * p.inputs + kLanes);
  float* wide = space.data() + -(reinterpret_cast<uintptr_t>(space.data()) / 4) % kLanes;
  widen(p, wide);
  const int max_tile_tokens = has_wide_vectors() ? 4 : 1;  // more sums would not fit the registers
  parallel_for(p.tasks(),
               [&](int task) { multiply(p, wide, task * kRowsInTask, max_tile_tokens); });
}

// Returns whether gemm_bf16 is this processor's fastest way. With AMX, torch is faster.
bool has_fastest_bfloat16() {
#if BATON_CLONED
  return has_avx512_bf16() && !__builtin_cpu_supports("amx-bf16");
#else
  return false;
#endif
}

void linear(const Buffer& out, const Buffer& x, const Buffer& weight,
            const std::optional<Buffer>& bias) {
  require(x.ndim() == 2 && weight.ndim() == 2 && x.shape(1) == weight.shape(1), "shapes differ");
  const int tokens = x.shape(0), inputs = x.shape(1), outputs = weight.shape(0);
  require(out.size() == int64_t{tokens} * outputs && (!bias || bias->size() == outputs),
          "the result or the bias has another shape");
  require(inputs % kStep == 0 && outputs % kOutputMultiple == 0, "unsupported size");
  with_type_of(weight, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    const Gemm<T> p{out.elements<T>(), x.elements<T>(), weight.elements<T>(),
                       elements_or_null<T>(bias), tokens, inputs, outputs};
#if BATON_CLONED
    if constexpr (std::is_same_v<T, BFloat16>) {
      if (tokens >= kMinBf16Tokens && has_avx512_bf16()) return gemm_bf16(p);
    }
#endif
    multiply_as_floats(p);
  });
}

}  // namespace

void bind_linear(py::module_& module) {
  define_kernel(module, "linear", linear);
  module.def("has_fastest_bfloat16", has_fastest_bfloat16);
  module.def("has_wide_vectors", has_wide_vectors);
  module.attr("LINEAR_INPUT_MULTIPLE") = kStep;
  module.attr("LINEAR_OUTPUT_MULTIPLE") = kOutputMultiple;
}

}  // namespace baton
