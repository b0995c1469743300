// Multiplies a few tokens with an FP8 weight, which is bound by reading the weight, and dequantizes
// a weight for use with many tokens. `Fp8Weight` in baton/kernels/fp8_types.py gives the layout.
#pragma once

#include "gemm.h"

namespace baton {
namespace {
namespace fp8 {

constexpr int kStep = 4 * kLanes;  // inputs that one load of weights covers
constexpr int kRows = 4;           // of the weights, read side by side

// An e4m3 whose bits are moved into a float is too small by the square of this. The input and the
// scale are each multiplied by it once, so that neither overflows.
constexpr float kExponentScale = 0x1p60f;
constexpr uint32_t kE4m3Bits = 0x87f00000u;

inline float unpack_e4m3(uint8_t byte) {
  return bits_as<float>(uint32_t(int32_t{int8_t(byte)}) << 20 & kE4m3Bits);
}

// Unpacks byte `index` of each word.
inline Floats unpack_e4m3(Words words, int index) {
  return Floats(Words(Ints(words << (24 - 8 * index)) >> 4) & kE4m3Bits);
}

struct Fp8Weight {
  const uint8_t* bytes;  // [outputs, inputs]
  const float* scales;   // [groups, outputs]
  int outputs, inputs, group_size;

  Fp8Weight(const Buffer& data, const Buffer& scales, int group_size)
      : bytes(data.elements<uint8_t>()), scales(scales.elements<float>()), group_size(group_size) {
    require(data.ndim() == 2 && group_size > 0, "not a matrix");
    outputs = data.shape(0), inputs = data.shape(1);
    require(scales.size() == int64_t{(inputs + group_size - 1) / group_size} * outputs,
            "shapes differ");
  }

  const uint8_t* row(int row) const { return bytes + int64_t{row} * inputs; }
  float scale(int row, int input) const {
    return scales[int64_t{input / group_size} * outputs + row];
  }
  int group_end(int input) const { return std::min(input + group_size, inputs); }
  int tasks() const { return (outputs + kRowsInTask - 1) / kRowsInTask; }
  int task_end(int task) const { return std::min((task + 1) * kRowsInTask, outputs); }
};

// Converts one token's input to floats, each whole step of a group in the order of `unpack_e4m3`.
template <typename T>
BATON_HOT void prepare_input(const Fp8Weight& m, const T* x, float* wide) {
  for (int input = 0; input < m.inputs;) {
    const int end = m.group_end(input);
    for (; input + kStep <= end; input += kStep) {
      for (int lane = 0; lane < kLanes; ++lane) {
        for (int i = 0; i < 4; ++i) {
          wide[input + i * kLanes + lane] = float(x[input + 4 * lane + i]) * kExponentScale;
        }
      }
    }
    for (; input < end; ++input) wide[input] = float(x[input]) * kExponentScale;
  }
}

template <int kHeight, int kTokens, typename T>
void tile(const Fp8Weight& m, const float* wide, const T* bias, T* out, int row, int token) {
  const uint8_t* weight = m.row(row);
  const float* x = wide + int64_t{token} * m.inputs;
  float totals[kHeight][kTokens] = {};
  for (int input = 0; input < m.inputs;) {
    const int start = input, end = m.group_end(input);
    Floats sums[kHeight][kTokens] = {};
    for (; input + kStep <= end; input += kStep) {
#pragma GCC unroll 4
      for (int r = 0; r < kHeight; ++r) {
        const Words words = load_words(weight + r * m.inputs + input);
        __builtin_prefetch(weight + kHeight * (m.inputs + input) + r * kStep);  // the next tile
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          const Floats weights = unpack_e4m3(words, i);
#pragma GCC unroll 4
          for (int t = 0; t < kTokens; ++t) {
            sums[r][t] += weights * load_floats(x + t * m.inputs + input + i * kLanes);
          }
        }
      }
    }
#pragma GCC unroll 4
    for (int r = 0; r < kHeight; ++r) {
#pragma GCC unroll 4
      for (int t = 0; t < kTokens; ++t) {
        float total = sum(sums[r][t]);
        for (int i = input; i < end; ++i) {
          total += unpack_e4m3(weight[r * m.inputs + i]) * x[t * m.inputs + i];
        }
        totals[r][t] += total * kExponentScale * m.scale(row + r, start);
      }
    }
    input = end;
  }
  for (int t = 0; t < kTokens; ++t) {
    for (int r = 0; r < kHeight; ++r) {
      const float bias_value = bias ? float(bias[row + r]) : 0.0f;
      out[int64_t{token + t} * m.outputs + row + r] = totals[r][t] + bias_value;
    }
  }
}

// Without AVX-512, four tokens leave registers for one row.
template <typename T>
BATON_HOT void multiply(const Fp8Weight& m, const float* wide, const T* bias, T* out, int tokens,
                        int task) {
  const int end = m.task_end(task);
  int row = task * kRowsInTask;
  for (; row + kRows <= end; row += kRows) {
    int token = 0;
    for (; kIsAvx512 && token + 4 <= tokens; token += 4) {
      tile<kRows, 4>(m, wide, bias, out, row, token);
    }
    for (; token + 4 <= tokens; token += 4) {
      for (int r = 0; r < kRows; ++r) tile<1, 4>(m, wide, bias, out, row + r, token);
    }
    for (; token < tokens; ++token) tile<kRows, 1>(m, wide, bias, out, row, token);
  }
  for (; row < end; ++row) {
    for (int token = 0; token < tokens; ++token) tile<1, 1>(m, wide, bias, out, row, token);
  }
}

void fp8_linear(const Buffer& out, const Buffer& x, const Buffer& data, const Buffer& scales,
                int group_size, const std::optional<Buffer>& bias) {
  const Fp8Weight m(data, scales, group_size);
  require(x.ndim() == 2 && x.shape(1) == m.inputs, "shapes differ");
  const int tokens = x.shape(0);
  require(out.size() == int64_t{tokens} * m.outputs && (!bias || bias->size() == m.outputs),
          "the result or the bias has another shape");
  with_type_of(x, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    std::vector<float> space(x.size() + kLanes);
    float* wide = space.data() + -(reinterpret_cast<uintptr_t>(space.data()) / 4) % kLanes;
    for (int64_t at = 0; at < x.size(); at += m.inputs)
      prepare_input(m, x.elements<T>() + at, wide + at);
    const T* biases = elements_or_null<T>(bias);
    T* result = out.elements<T>();
    parallel_for(m.tasks(), [&](int task) { multiply(m, wide, biases, result, tokens, task); });
  });
}

template <typename T>
BATON_HOT void dequantize_rows(const Fp8Weight& m, T* out, int task) {
  for (int row = task * kRowsInTask; row < m.task_end(task); ++row) {
    const uint8_t* __restrict from = m.row(row);
    T* __restrict to = out + int64_t{row} * m.inputs;
    for (int start = 0; start < m.inputs; start += m.group_size) {
      const float scale = m.scale(row, start) * kExponentScale;
      const int end = m.group_end(start);
      for (int input = start; input < end; ++input)
        to[input] = unpack_e4m3(from[input]) * kExponentScale * scale;
    }
  }
}

void dequantize(const Buffer& out, const Buffer& data, const Buffer& scales, int group_size) {
  const Fp8Weight m(data, scales, group_size);
  require(out.size() == data.size(), "the result has another shape");
  with_type_of(out, [&](auto* type) {
    auto* result = out.elements<std::remove_pointer_t<decltype(type)>>();
    parallel_for(m.tasks(), [&](int task) { dequantize_rows(m, result, task); });
  });
}

}  // namespace fp8
}  // namespace
}  // namespace baton
