// A matrix product for a few tokens, which is bound by reading the weights and not by arithmetic.
#include <algorithm>
#include <type_traits>
#include <vector>

#include "elements.h"

namespace baton {
namespace {

constexpr int kStep = 2 * kLanes;  // inputs that one load of 16-bit weights covers
constexpr int kRows = 4;           // of the weights, read side by side
constexpr int kRowsInTask = 32;

template <typename T>
struct Product {
  T* out;           // [tokens, outputs]
  const float* x;   // [tokens, inputs], in the order of `place`
  const T* weight;  // [outputs, inputs]
  const T* bias;    // [outputs], or null
  int tokens, inputs, outputs;
};

// A word holds two 16-bit weights. It is cheapest to split them into even and odd ones, so the
// inputs are put in that order too.
template <typename T>
int place(int input) {
  if constexpr (std::is_same_v<T, float>) return input;
  return input / kStep * kStep + input % 2 * kLanes + input % kStep / 2;
}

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

template <typename T, int kTokens>
void tile(const Product<T>& p, int row, int token) {
  const T* weight = p.weight + int64_t{row} * p.inputs;
  const float* x = p.x + token * p.inputs;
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
BATON_HOT void multiply(const Product<T>& p, int first_row, int widest) {
  for (int row = first_row; row < std::min(first_row + kRowsInTask, p.outputs); row += kRows) {
    int token = 0;
    for (; widest == 4 && token + 4 <= p.tokens; token += 4) tile<T, 4>(p, row, token);
    for (; widest == 4 && token + 2 <= p.tokens; token += 2) tile<T, 2>(p, row, token);
    for (; token < p.tokens; ++token) tile<T, 1>(p, row, token);
  }
}

void linear(py::array out, py::array x, py::array weight, std::optional<py::array> bias) {
  require(x.ndim() == 2 && weight.ndim() == 2 && x.shape(1) == weight.shape(1), "shapes differ");
  const int tokens = x.shape(0), inputs = x.shape(1), outputs = weight.shape(0);
  require(out.size() == int64_t{tokens} * outputs && (!bias || bias->size() == outputs),
          "the result or the bias has another shape");
  require(inputs % kStep == 0 && outputs % kRows == 0, "unsupported size");
  with_type_of(weight, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    std::vector<float> wide(int64_t{tokens} * inputs + kLanes);
    float* aligned = wide.data() + -(reinterpret_cast<uintptr_t>(wide.data()) / 4) % kLanes;
    const T* narrow = elements<T>(x, weight);
    const Product<T> p{elements<T>(out, weight), aligned, elements<T>(weight, weight),
                       bias ? elements<T>(*bias, weight) : nullptr, tokens, inputs, outputs};

    py::gil_scoped_release unlocked;
    for (int i = 0; i < tokens * inputs; ++i) aligned[place<T>(i)] = narrow[i];
    const int widest = has_wide_vectors() ? 4 : 1;  // more sums would not fit the registers
#pragma omp parallel for schedule(static)
    for (int row = 0; row < outputs; row += kRowsInTask) multiply(p, row, widest);
  });
}

}  // namespace

void bind_linear(py::module_& module) {
  module.def("linear", linear);
  module.def("has_wide_vectors", has_wide_vectors);
  module.attr("LINEAR_INPUT_MULTIPLE") = kStep;
  module.attr("LINEAR_OUTPUT_MULTIPLE") = kRows;
}

}  // namespace baton
