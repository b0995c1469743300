// A bfloat16 GEMM on AVX-512's dot-product instruction.
//
// Each lane holds a token, and a pair of weights is broadcast to all of them. So the weights are
// read as they lie in a checkpoint, and only the input, which is far smaller, is rearranged.
#pragma once

#include "gemm.h"

#define BATON_AVX512_BF16 __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512bf16")))

namespace baton {
namespace {
namespace avx512_bf16 {

constexpr int kRows = kOutputMultiple;  // of the weights, in one tile
constexpr int kMaxVectors = 3;          // vectors of tokens in one tile: 24 sums fit the registers
constexpr int kPackedBytes = 1 << 19;   // of input at a time, so that it stays in the L2 cache

// Two neighbouring inputs of each of sixteen tokens.
struct alignas(64) Pairs {
  Words words;
};

// Fills `packed` [inputs / 2] from the sixteen tokens at `first`. Spare lanes repeat the last one.
BATON_AVX512_BF16 void pack(const Gemm<BFloat16>& p, int first, Pairs* packed) {
  for (int input = 0; input < p.inputs; input += 2 * kLanes) {
    Words square[kLanes];
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t token = std::min(first + lane, p.tokens - 1);
      square[lane] = load_words(p.x + token * p.inputs + input);
    }
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) packed[input / 2 + i].words = square[i];
  }
}

// Writes the sums of `kRows` rows for the sixteen tokens at `first`.
BATON_AVX512_BF16 inline void store(const Gemm<BFloat16>& p, const __m512* sums, int row,
                                    int first) {
  __m512i words[kRows];  // each value in the lower half of its word
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    const __m512 biased = p.bias ? sums[r] + float(p.bias[row + r]) : sums[r];
    words[r] = _mm512_maskz_cvtepu16_epi32(0xffff, __m256i(_mm512_cvtneps_pbh(biased)));
  }
  Words rows[kRows / 2];
#pragma GCC unroll 4
  for (int r = 0; r < kRows / 2; ++r) rows[r] = Words(words[2 * r]) | Words(words[2 * r + 1]) << 16;
  transpose(rows);
  const auto* tokens = reinterpret_cast<const uint16_t(*)[kRows]>(rows);
  for (int lane = 0; lane < std::min(kLanes, p.tokens - first); ++lane) {
    std::memcpy(static_cast<void*>(p.out + int64_t{first + lane} * p.outputs + row), tokens[lane],
                sizeof *tokens);
  }
}

// `ahead` moves through the weights that come next, by `stride` bytes for each four inputs.
template <int kVectors>
BATON_AVX512_BF16 void tile(const Gemm<BFloat16>& p, const BFloat16* weight, const Pairs* packed,
                            int row, int first, const char* ahead, int stride) {
  // With one vector, eight sums would wait for each other: even and odd pairs get their own.
  constexpr int kSets = kVectors == 1 ? 2 : 1;
  const int64_t inputs = p.inputs, pairs = inputs / 2;
  __m512 sums[kSets * kVectors][kRows] = {};
  for (int64_t even = 0; even < pairs; even += 2, ahead += stride) {
    __builtin_prefetch(ahead);
#pragma GCC unroll 2
    for (int odd = 0; odd < 2; ++odd) {
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        int32_t two;
        std::memcpy(&two, weight + r * inputs + 2 * (even + odd), sizeof two);
#pragma GCC unroll 3
        for (int v = 0; v < kVectors; ++v) {
          __m512& sum = sums[v + odd % kSets][r];
          sum = _mm512_dpbf16_ps(sum, __m512bh(packed[v * pairs + even + odd].words),
                                 __m512bh(_mm512_set1_epi32(two)));
        }
      }
    }
  }
#pragma GCC unroll 3
  for (int v = 0; v < kVectors; ++v) {
    __m512 totals[kRows];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r)
      totals[r] = kSets == 2 ? sums[0][r] + sums[kSets - 1][r] : sums[v][r];
    store(p, totals, row, first + v * kLanes);
  }
}

// Multiplies `kRows` rows at `weight` with all the packed tokens, and meanwhile fetches the next.
void multiply_rows(const Gemm<BFloat16>& p, const BFloat16* weight, const Pairs* packed,
                   int vectors, int row, int first) {
  const int tiles = (vectors + kMaxVectors - 1) / kMaxVectors;
  const int stride = (4 * kRows * sizeof(BFloat16) + tiles - 1) / tiles;
  const char* ahead = reinterpret_cast<const char*>(weight + int64_t{kRows} * p.inputs);
  for (int left = tiles, done = 0; left; --left, ahead += stride * (p.inputs / 4)) {
    const int width = (vectors - done) / left;
    const auto multiply = width == 1 ? tile<1> : width == 2 ? tile<2> : tile<3>;
    multiply(p, weight, packed + done * (p.inputs / 2), row, first + done * kLanes, ahead, stride);
    done += width;
  }
}

void gemm(const Gemm<BFloat16>& p) {
  const int pairs = p.inputs / 2, vectors = (p.tokens + kLanes - 1) / kLanes;
  const int fitting = std::max<int>(kPackedBytes / (pairs * sizeof(Pairs)), kMaxVectors);
  const int passes = (vectors + fitting - 1) / fitting;
  const std::unique_ptr<Pairs[]> packed(new Pairs[std::min(vectors, fitting) * pairs]);
  for (int left = passes, done = 0; left; --left) {
    const int count = (vectors - done) / left;
    parallel_for(count, [&](int v) { pack(p, (done + v) * kLanes, &packed[v * pairs]); });
    parallel_for(p.tasks(), [&](int task) {
      const int first_row = task * kRowsInTask, end = std::min(first_row + kRowsInTask, p.outputs);
      const BFloat16* weight = p.rows(first_row, end);
      for (int row = first_row; row < end; row += kRows, weight += int64_t{kRows} * p.inputs) {
        multiply_rows(p, weight, packed.get(), count, row, done * kLanes);
      }
    });
    done += count;
  }
}

}  // namespace avx512_bf16
}  // namespace
}  // namespace baton
