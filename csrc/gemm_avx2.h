// A GEMM on AVX2's float32 FMAs, for weights of any dtype.
//
// Each lane holds a token, and a weight is broadcast to all of them. So the weights are read as
// they lie in a checkpoint, and only the input, which is far smaller, is packed. 16-bit weights are
// widened a few at a time, just ahead of their use, on execution units that the FMAs leave idle.
#pragma once

#include "gemm.h"

namespace baton {
namespace {
namespace avx2 {

constexpr int kSums = 12;            // vectors in a tile, which leave 4 registers for the operands
constexpr int kStep = 2 * kLanes;    // inputs whose weights are widened at a time
constexpr int kTaskRows = 48;        // a whole number of tiles, and of vectors
constexpr int kMaxDepth = 768;       // inputs at a time, which a task's tiles share in the cache
constexpr int kPassBytes = 1 << 18;  // of packed input at a time, so that it stays in the L2 cache
constexpr int kMinPassPanels = 8;    // or a wide weight would be read from memory too often

struct alignas(32) Vector {
  Floats lanes;
};

// Some neighbouring tokens of the input, as [inputs, vectors].
struct Panel {
  Vector* packed;
  int first_token, vectors;  // one or two
};

// Fills a panel. Spare lanes repeat the last token.
template <typename T>
BATON_HOT void pack(const Gemm<T> p, const Panel panel) {
  for (int input = 0; input < p.inputs; input += kLanes) {
    for (int v = 0; v < panel.vectors; ++v) {
      Floats square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t token = std::min(panel.first_token + v * kLanes + lane, p.tokens - 1);
        square[lane] = load_widened(p.x + token * p.inputs + input);
      }
      transpose_square(square);
      for (int i = 0; i < kLanes; ++i) panel.packed[(input + i) * panel.vectors + v] = {square[i]};
    }
  }
}

// Widens `kStep` weights. bfloat16 is cheapest to split into even and odd ones; see `place_of`.
template <typename T>
inline void widen_step(const T* from, float* to) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Words words = load_words(from);
    store_floats(to, Floats(words << 16)), store_floats(to + kLanes, Floats(words & 0xffff0000u));
  } else {
    store_floats(to, load_widened(from)), store_floats(to + kLanes, load_widened(from + kLanes));
  }
}

template <typename T>
constexpr int place_of(int input) {
  return std::is_same_v<T, BFloat16> ? input / 2 + input % 2 * kLanes : input;
}

// Left to itself, GCC moves the sums between registers, and then runs out of them.
inline void add_product(Floats& sum, Floats a, Floats b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

// Adds the products of `depth` inputs to `totals` [rows, kVectors]. The rows of `weight` are
// `stride` apart. Meanwhile it prefetches the next tile's weights, `ahead` elements further on.
template <int kVectors, typename T>
__attribute__((noinline, flatten)) void tile(const T* weight, int64_t stride, const Vector* x,
                                             int depth, Vector* totals, int64_t ahead) {
  constexpr int kRows = kSums / kVectors;
  // Twelve rows of floats are copied too, since they may all fall in one set of the L1 cache.
  constexpr bool kWidens = !std::is_same_v<T, float> || kVectors == 1;
  alignas(64) float buffers[2][kRows * kStep];
  float *current = buffers[0], *next = buffers[1];
  for (int r = 0; kWidens && r < kRows; ++r) widen_step(weight + r * stride, current + r * kStep);
  Floats sums[kSums];
#pragma GCC unroll 12
  for (int i = 0; i < kSums; ++i) sums[i] = totals[i].lanes;
  for (int input = 0; input < depth; input += kStep, x += kStep * kVectors) {
    const T* coming = weight + std::min(input + kStep, depth - kStep);
#pragma GCC unroll 16
    for (int i = 0; i < kStep; ++i) {
      if (i < kRows) {
        if (kWidens) widen_step(coming, next + i * kStep);
        __builtin_prefetch(coming + ahead - kStep);
        coming += stride;
      }
      Floats tokens[kVectors];
      for (int v = 0; v < kVectors; ++v) tokens[v] = x[i * kVectors + v].lanes;
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const float* from = current + r * kStep + place_of<T>(i);
        if constexpr (!kWidens) from = weight + r * stride + input + i;
        const Floats value = _mm256_broadcast_ss(from);
        for (int v = 0; v < kVectors; ++v) add_product(sums[r * kVectors + v], value, tokens[v]);
      }
    }
    std::swap(current, next);
  }
#pragma GCC unroll 12
  for (int i = 0; i < kSums; ++i) totals[i].lanes = sums[i];
}

// Writes `totals` [rows, kVectors] to the output, from `first_row` on.
template <int kVectors, typename T>
BATON_HOT void store(const Gemm<T> p, const Vector* totals, int first_token, int first_row,
                     int rows) {
  for (int v = 0; v < kVectors; ++v) {
    const int64_t token = first_token + v * kLanes;
    const int tokens = std::min<int>(kLanes, p.tokens - token);
    const auto total = [&](int row) { return totals[row * kVectors + v].lanes; };
    T* out = p.out + token * p.outputs + first_row;
    Floats square[kLanes];
    int row = 0;
    for (; std::is_same_v<T, BFloat16> && row + 2 * kLanes <= rows; row += 2 * kLanes) {
      for (int r = 0; r < kLanes; ++r) {
        square[r] = pair_up(total(row + 2 * r), total(row + 2 * r + 1));
      }
      transpose_square(square);
      for (int t = 0; t < kLanes; ++t) {
        float* words = reinterpret_cast<float*>(out + t * p.outputs + row);
        if (t < tokens) store_floats(words, square[t]);
      }
    }
    for (; row < rows; row += kLanes) {
      for (int r = 0; r < kLanes; ++r) square[r] = total(row + r);
      transpose_square(square);
      for (int t = 0; t < kLanes; ++t) {
        if (t < tokens) store_rounded(out + t * p.outputs + row, square[t]);
      }
    }
  }
}

template <typename T>
inline void prefetch_output(const Gemm<T>& p, const Panel& panel, int first_row) {
  const int end = std::min(panel.first_token + panel.vectors * kLanes, p.tokens);
  for (int64_t token = panel.first_token; token < end; ++token) {
    for (int row = 0; row < kTaskRows; row += 64 / sizeof(T)) {
      prefetch_line(p.out + token * p.outputs + first_row + row);
    }
  }
}

// Multiplies a panel with the `kTaskRows` rows from `first_row` on, or as many as are left.
// `last_rows` are the `kTaskRows` rows of the weight that end where those do.
template <int kVectors, typename T>
void multiply(const Gemm<T>& p, const T* last_rows, const Panel& panel, int first_row) {
  constexpr int kRows = kSums / kVectors;
  // If the rows do not fill their tiles, the tiles start early and compute some rows in vain.
  const int rows = std::min(kTaskRows, p.outputs - first_row), spare = (kTaskRows - rows) % kRows;
  const int64_t stride = p.inputs;
  const T* weight = last_rows + (kTaskRows - rows - spare) * stride;
  prefetch_output(p, panel, first_row);
  Vector totals[kTaskRows * kVectors];
  for (int row = 0; row < spare + rows; ++row) {
    const Floats bias = p.bias ? splat(p.bias[first_row - spare + row]) : Floats{};
    for (int v = 0; v < kVectors; ++v) totals[row * kVectors + v].lanes = bias;
  }
  for (int left = (p.inputs + kMaxDepth - 1) / kMaxDepth, input = 0; left; --left) {
    const int depth = (p.inputs - input) / kStep / left * kStep;
    for (int row = 0; row < spare + rows; row += kRows) {
      int64_t ahead = kRows * stride;
      if (row + kRows == spare + rows) ahead = left > 1 ? depth - row * stride : ahead - input;
      tile<kVectors>(weight + row * stride + input, stride, panel.packed + input * kVectors, depth,
                     totals + row * kVectors, ahead);
    }
    input += depth;
  }
  store<kVectors>(p, totals + spare * kVectors, panel.first_token, first_row, rows);
}

// The weight must have at least `kTaskRows` rows.
template <typename T>
void gemm(const Gemm<T>& p) {
  const int vectors = (p.tokens + kLanes - 1) / kLanes, panels = (vectors + 1) / 2;
  const int fitting = std::max<int>(kPassBytes / (2 * p.inputs * sizeof(Vector)), kMinPassPanels);
  const std::unique_ptr<Vector[]> packed(new Vector[std::min(vectors, 2 * fitting) * p.inputs]);
  for (int left = (panels + fitting - 1) / fitting, done = 0; left; --left) {
    const int count = (panels - done) / left;
    const auto panel = [&](int index) {
      const int first = 2 * (done + index);
      return Panel{&packed[2 * index * p.inputs], first * kLanes, std::min(2, vectors - first)};
    };
    parallel_for(count, [&](int index) { pack(p, panel(index)); });
    // Rows that a reader has to unpack are multiplied with all panels in one task.
    const int in_task = p.reader ? count : 1, row_tasks = count / in_task;
    parallel_for((p.outputs + kTaskRows - 1) / kTaskRows * row_tasks, [&](int task) {
      const int first_row = task / row_tasks * kTaskRows;
      const int end_row = std::min(first_row + kTaskRows, p.outputs);
      const T* rows = p.rows(end_row - kTaskRows, end_row);
      for (int index = 0; index < in_task; ++index) {
        const Panel tokens = panel(task % row_tasks + index);
        (tokens.vectors == 2 ? multiply<2, T> : multiply<1, T>)(p, rows, tokens, first_row);
      }
    });
    done += count;
  }
}

}  // namespace avx2
}  // namespace
}  // namespace baton
