// Matrix multiplication for a few tokens, which is bound by reading the weights. More tokens go to
// gemm_avx2.h, or in bfloat16 to gemm_bf16.h.
#pragma once

#include "gemm.h"

#if BATON_LANES == 8
#include "gemm_avx2.h"
#elif BATON_LANES == 16
#include "gemm_bf16.h"
#endif

namespace baton {
namespace {
namespace dense {

constexpr int kStep = 2 * kLanes;  // inputs that one load of 16-bit weights covers
constexpr int kRows = 4;           // of the weights, read side by side
// With fewer tokens, a GEMM leaves too many lanes empty. It also sums in another order, so below
// this a token's result is the same whether or not its drafts are in the step.
constexpr int kMinGemmTokens = kIsAvx512 ? 5 : 7;

// A tile's rows are neighbours, or else each is from another quarter of its task's rows. That gives
// the hardware prefetcher four long streams, which a Zen 3 core reads 40% faster than one.
constexpr bool kSpreadsRows = !kIsAvx512;
constexpr int kPrefetchBytes = 512;  // ahead in each stream

// A word holds two 16-bit weights. It is cheapest to split them into even and odd ones, so the
// inputs are put in that order too. AVX2 converts float16 with an instruction of its own.
template <typename T>
void load(const T* weights, Floats& first, Floats& second) {
  if constexpr (std::is_same_v<T, float> || (std::is_same_v<T, Float16> && kLanes == 8)) {
    first = load_widened(weights), second = load_widened(weights + kLanes);
  } else {
    const Words words = load_words(weights);
    first = widen_upper<T>(words << 16), second = widen_upper<T>(words & 0xffff0000u);
  }
}

// A non-temporal prefetch of the weights keeps the server's other code and data in the caches. That
// helps on AMD's cores; on Intel's, that hint also bypasses the L2 cache and its prefetcher.
bool prefers_non_temporal() {
#if BATON_X86_PATHS
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

__attribute__((always_inline)) inline void prefetch(const void* address, bool non_temporal) {
  non_temporal ? __builtin_prefetch(address, 0, 0) : __builtin_prefetch(address);
}

// `wide` is the input as floats, in the order of `load`. The tile's rows are `gap` apart.
template <typename T, int kTokens>
void tile(const Gemm<T>& p, const float* wide, int row, int gap, int token) {
  const T* weight = p.weight + int64_t{row} * p.inputs;
  const int64_t stride = int64_t{gap} * p.inputs;
  const float* x = wide + token * p.inputs;
  const bool non_temporal = prefers_non_temporal();
  Floats sums[kRows][kTokens] = {};
  for (int input = 0; input < p.inputs; input += kInputMultiple) {
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      // Further on in the row's stream, or else the next tile in the order that it lies in memory.
      const T* ahead = kSpreadsRows ? weight + r * stride + input + kPrefetchBytes / sizeof(T)
                                    : weight + kRows * (p.inputs + input) + r * kInputMultiple;
      prefetch(ahead, non_temporal);
      if constexpr (std::is_same_v<T, float>) prefetch(ahead + kInputMultiple / 2, non_temporal);
    }
#pragma GCC unroll 4
    for (int step = 0; step < kInputMultiple; step += kStep) {
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        Floats first, second;
        load(weight + r * stride + input + step, first, second);
#pragma GCC unroll 4
        for (int t = 0; t < kTokens; ++t) {
          sums[r][t] += first * load_floats(x + t * p.inputs + input + step);
          sums[r][t] += second * load_floats(x + t * p.inputs + input + step + kLanes);
        }
      }
    }
  }
#pragma GCC unroll 4
  for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const float bias = p.bias ? float(p.bias[row + r * gap]) : 0.0f;
      p.out[int64_t{token + t} * p.outputs + row + r * gap] = sum(sums[r][t]) + bias;
    }
  }
}

template <typename T>
BATON_HOT void multiply(const Gemm<T>& p, const float* wide, int first_row, int rows) {
  const int gap = kSpreadsRows ? rows / kRows : 1;
  for (int index = 0; index < rows / kRows; ++index) {
    const int row = first_row + (kSpreadsRows ? index : index * kRows);
    int token = 0;
    if constexpr (kIsAvx512) {  // elsewhere, sixteen sums would not fit the registers
      for (; token + 4 <= p.tokens; token += 4) tile<T, 4>(p, wide, row, gap, token);
    }
    for (; token + 2 <= p.tokens; token += 2) tile<T, 2>(p, wide, row, gap, token);
    for (; token < p.tokens; ++token) tile<T, 1>(p, wide, row, gap, token);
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
  // Longer streams are faster, but a small weight must still give every thread a task.
  const int task_rows = !kSpreadsRows ? kRowsInTask : p.outputs >= 2048 ? 96 : 48;
  parallel_for((p.outputs + task_rows - 1) / task_rows, [&](int task) {
    const int first_row = task * task_rows;
    multiply(p, wide, first_row, std::min(task_rows, p.outputs - first_row));
  });
}

// Multiplies with the instruction set's GEMM. Returns false if it has none for these operands.
template <typename T>
bool try_gemm([[maybe_unused]] const Gemm<T>& p) {
#if BATON_LANES == 8
  if (p.outputs >= avx2::kTaskRows) return avx2::gemm(p), true;
#elif BATON_LANES == 16
  if constexpr (std::is_same_v<T, BFloat16>) {
    const bool has_dot_product = selected_instruction_set() == InstructionSet::kAvx512Bf16;
    if (has_dot_product) return avx512_bf16::gemm(p), true;
  }
#endif
  return false;
}

void linear(const Buffer& out, const Buffer& x, const Buffer& weight,
            const std::optional<Buffer>& bias) {
  require(x.ndim() == 2 && weight.ndim() == 2 && x.shape(1) == weight.shape(1), "shapes differ");
  const int tokens = x.shape(0), inputs = x.shape(1), outputs = weight.shape(0);
  require(out.size() == int64_t{tokens} * outputs && (!bias || bias->size() == outputs),
          "the result or the bias has another shape");
  require(inputs % kInputMultiple == 0 && outputs % kOutputMultiple == 0, "unsupported size");
  with_type_of(weight, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    const Gemm<T> p{out.elements<T>(), x.elements<T>(), weight.elements<T>(),
                    elements_or_null<T>(bias), tokens, inputs, outputs};
    if (tokens < kMinGemmTokens || !try_gemm(p)) multiply_as_floats(p);
  });
}

}  // namespace dense
}  // namespace
}  // namespace baton
