// A matrix product for a few tokens, which is bound by reading the weights and not by arithmetic.
#include <algorithm>
#include <type_traits>
#include <vector>

#include "dots.h"

namespace baton {
namespace {

constexpr int kStep = kInputMultiple;  // inputs that one load of 16-bit weights covers
constexpr int kRows = 4;               // of the weights, read side by side
constexpr int kRowsInTask = 32;
constexpr int kTokensWorthDots = 5;  // fewer leave too many of its lanes empty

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

// `wide` is the input as floats, in the order of `load`.
template <typename T, int kTokens>
void tile(const Product<T>& p, const float* wide, int row, int token) {
  const T* weight = p.weight + int64_t{row} * p.inputs;
  const float* x = wide + token * p.inputs;
  Floats sums[kRows][kTokens] = {};
  for (int input = 0; input < p.inputs; input += kStep) {
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      Floats first, second;
      load(weight + r * p.inputs + input, first, second);
      // The next tile's weights, in the order that they lie in memory.
      const T* ahead = weight + kRows * (p.inputs + input) + r * kStep;
      __builtin_prefetch(ahead);
      if constexpr (std::is_same_v<T, float>) __builtin_prefetch(ahead + kLanes);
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
BATON_HOT void multiply(const Product<T>& p, const float* wide, int first_row, int widest) {
  for (int row = first_row; row < std::min(first_row + kRowsInTask, p.outputs); row += kRows) {
    int token = 0;
    for (; widest == 4 && token + 4 <= p.tokens; token += 4) tile<T, 4>(p, wide, row, token);
    for (; widest == 4 && token + 2 <= p.tokens; token += 2) tile<T, 2>(p, wide, row, token);
    for (; token < p.tokens; ++token) tile<T, 1>(p, wide, row, token);
  }
}

template <typename T>
BATON_HOT void widen(const Product<T>& p, float* wide) {
  for (int64_t i = 0; i < int64_t{p.tokens} * p.inputs; i += kStep) {
    Floats first, second;
    load(p.x + i, first, second);
    store_floats(wide + i, first), store_floats(wide + i + kLanes, second);
  }
}

template <typename T>
void multiply_as_floats(const Product<T>& p) {
  std::vector<float> space(int64_t{p.tokens} * p.inputs + kLanes);
  float* wide = space.data() + -(reinterpret_cast<uintptr_t>(space.data()) / 4) % kLanes;
  widen(p, wide);
  const int widest = has_wide_vectors() ? 4 : 1;  // more sums would not fit the registers
#pragma omp parallel for schedule(static)
  for (int row = 0; row < p.outputs; row += kRowsInTask) multiply(p, wide, row, widest);
}

void linear(Buffer out, Buffer x, Buffer weight, std::optional<Buffer> bias) {
  require(x.ndim() == 2 && weight.ndim() == 2 && x.shape(1) == weight.shape(1), "shapes differ");
  const int tokens = x.shape(0), inputs = x.shape(1), outputs = weight.shape(0);
  require(out.size() == int64_t{tokens} * outputs && (!bias || bias->size() == outputs),
          "the result or the bias has another shape");
  require(inputs % kStep == 0 && outputs % kOutputMultiple == 0, "unsupported size");
  with_type_of(weight, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    const Product<T> p{out.elements<T>(), x.elements<T>(), weight.elements<T>(),
                       elements_or_null<T>(bias), tokens, inputs, outputs};
    py::gil_scoped_release unlocked;
#if BATON_CLONED
    if constexpr (std::is_same_v<T, BFloat16>) {
      if (tokens >= kTokensWorthDots && has_dots()) return multiply_by_dots(p);
    }
#endif
    multiply_as_floats(p);
  });
}

}  // namespace

void bind_linear(py::module_& module) {
  module.def("linear", linear);
  module.def("has_dots", has_dots);
  module.def("has_wide_vectors", has_wide_vectors);
  module.attr("LINEAR_INPUT_MULTIPLE") = kStep;
  module.attr("LINEAR_OUTPUT_MULTIPLE") = kOutputMultiple;
}

}  // namespace baton
