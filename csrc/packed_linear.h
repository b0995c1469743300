// Multiplies tokens with a packed weight. The activations are not quantized.
#pragma once

#include "fused.h"
#include "linear.h"
#include "packed_unpack.h"

namespace baton {
namespace {
namespace packed {

// With more tokens, unpacking the rows for a GEMM pays. A token and its drafts must stay below it.
constexpr int kMaxTiledTokens = kIsAvx512 ? 16 : 30;
constexpr int kTileTokens = kIsAvx512 ? 8 : 5;
constexpr int kPassTokens = 6 * kTileTokens;  // for which a task reads its rows once

// Returns how many vectors of rows a tile has: as many as leave registers for the operands.
constexpr int tile_vectors(int tokens) {
  return kIsAvx512 ? 3 : tokens == 1 ? 6 : tokens < 4 ? 3 : 2;
}

// One token's inputs for the columns of a slice.
struct alignas(64) Inputs {
  float values[kSliceColumns];            // each divided by its code's `factor`
  float negated_sums[Slice::kMaxGroups];  // of each group
};

// Completes `inputs`, whose values are still the plain ones.
template <typename Codes>
BATON_HOT void prepare(Inputs& inputs, int columns, int group_size) {
  constexpr int kPeriod = std::max(kLanes, 8);
  float inverses[kPeriod];
  for (int i = 0; i < kPeriod; ++i) {
    inverses[i] = 1 / Codes::factor(i % Codes::kInWord / Codes::kParts);
  }
  for (int column = 0, group = 0; column < columns; ++group) {
    Floats total{};
    for (const int end = std::min(column + group_size, columns); column < end; column += kLanes) {
      const Floats values = load_floats(inputs.values + column);
      total += values;
      store_floats(inputs.values + column, values * load_floats(inverses + column % kPeriod));
    }
    inputs.negated_sums[group] = -sum(total);
  }
}

// Adds the products of a slice's rows from `row` on to `totals` [kTokens, kTaskRows]. Each group
// gives scale * (sum(code * x) - zero_point * sum(x)). A lane does the same operations in the same
// order in every tile, so a token's result does not depend on the other tokens.
template <typename Codes, int kTokens>
__attribute__((noinline, flatten)) void tile(const Slice& slice, int row, const Inputs* tokens,
                                             float* totals) {
  constexpr int kVectors = tile_vectors(kTokens), kInBlock = kBlockRows / kLanes;
  constexpr int kStride = sizeof(Inputs) / sizeof(float);
  const int32_t* codes[kVectors];
  for (int v = 0; v < kVectors; ++v) codes[v] = slice.codes(row + v * kLanes);
  int64_t at = 0;
  const int64_t ahead = slice.words_to_next;
  const float *x = tokens->values, *const last = x + slice.columns;
  const float *scales = slice.scales[0] + row, *zero_points = slice.zero_points[0] + row;
  totals += row;
  for (int group = 0; x < last; ++group, scales += kTaskRows, zero_points += kTaskRows) {
    Floats sums[kVectors * kTokens];
#pragma GCC unroll 24
    for (int i = 0; i < kVectors * kTokens; ++i) {
      sums[i] = load_floats(zero_points + i % kVectors * kLanes) *
                tokens[i / kVectors].negated_sums[group];
    }
    const float* const end = std::min(x + slice.group_size, last);
    do {
#pragma GCC unroll 2
      for (int part = 0; part < Codes::kParts; ++part) {
        Words words[kVectors];
#pragma GCC unroll 6
        for (int v = 0; v < kVectors; ++v) words[v] = Codes::part(load_words(codes[v] + at), part);
        const auto add_field = [&](int field) {
          const float* column = x + Codes::column(part, field);
#pragma GCC unroll 24
          for (int i = 0; i < kVectors * kTokens; ++i) {
            sums[i] += Codes::field(words[i % kVectors], field) * column[i / kVectors * kStride];
          }
        };
#pragma GCC unroll 1  // unrolled, GCC runs out of registers
        for (int field = 0; field < Codes::kMasked; ++field) add_field(field);
        if (Codes::kMasked < Codes::kFields) add_field(Codes::kMasked);
      }
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; v += kInBlock) __builtin_prefetch(codes[v] + at + ahead);
      at += kBlockRows;
    } while ((x += Codes::kInWord) < end);
#pragma GCC unroll 24
    for (int i = 0; i < kVectors * kTokens; ++i) {
      float* to = totals + i / kVectors * kTaskRows + i % kVectors * kLanes;
      store_floats(to, load_floats(to) + sums[i] * load_floats(scales + i % kVectors * kLanes));
    }
  }
}

using Tile = void (*)(const Slice&, int, const Inputs*, float*);

template <int... kIndex>
Tile tile_for(CodeType type, int tokens, std::integer_sequence<int, kIndex...>) {
  return with_codes(type, [&](auto codes) {
    static constexpr Tile kTiles[] = {tile<decltype(codes), kIndex + 1>...};
    return kTiles[tokens - 1];
  });
}

// Computes `totals` [tokens, kTaskRows] for the `rows` rows from `first_row` on.
// inputs: [slices, tokens]
__attribute__((noinline)) void multiply_rows(const Matrix& m, const Inputs* inputs, int tokens,
                                             int first_row, int rows, float* totals) {
  std::fill_n(totals, tokens * kTaskRows, 0.0f);
  m.for_each_slice(first_row, [&](const Slice& slice) {
    for (int left = (tokens + kTileTokens - 1) / kTileTokens, done = 0; left; --left) {
      const int count = (tokens - done) / left;
      const Tile multiply =
          tile_for(m.weight.code_type, count, std::make_integer_sequence<int, kTileTokens>{});
      for (int row = 0; row < rows; row += tile_vectors(count) * kLanes) {
        multiply(slice, row, inputs + done, totals + done * kTaskRows);
      }
      done += count;
    }
    inputs += tokens;
  });
}

// `x` is in the order of the columns.
template <typename T>
void multiply_in_tiles(const Matrix& m, T* out, const T* x, const T* bias, int tokens) {
  const int outputs = m.weight.outputs, slices = (m.columns + kSliceColumns - 1) / kSliceColumns;
  const Scratch<Inputs> inputs(slices * std::min(tokens, kPassTokens));
  for (int left = (tokens + kPassTokens - 1) / kPassTokens; left; --left) {
    const int count = tokens / left;
    for_each_token(count, [&](int64_t token) {
      for (int first = 0; first < m.columns; first += kSliceColumns) {
        Inputs& to = inputs[first / kSliceColumns * count + token];
        const int columns = std::min(kSliceColumns, m.columns - first);
        for (int i = 0; i < columns; i += kLanes) {
          store_floats(to.values + i, load_widened(x + token * m.columns + first + i));
        }
        with_codes(m.weight.code_type, [&](auto codes) {
          prepare<decltype(codes)>(to, columns, m.weight.group_size);
        });
      }
    });
    parallel_for(m.tasks(), [&](int task) {
      const int first_row = task * kTaskRows, rows = std::min(kTaskRows, outputs - first_row);
      alignas(64) float totals[kPassTokens * kTaskRows];
      multiply_rows(m, inputs, count, first_row, rows, totals);
      for (int64_t token = 0; token < count; ++token) {
        for_each_vector(rows, [&](int i, auto load, auto store) {
          Floats total = load_floats(totals + token * kTaskRows + i);
          if (bias) total += load(bias + first_row + i);
          store(out + token * outputs + first_row + i, total);
        });
      }
    });
    tokens -= count, x += int64_t{count} * m.columns, out += int64_t{count} * outputs;
  }
}

// out [tokens, outputs] = x [tokens, inputs] @ m.T + bias
template <typename T>
void multiply(const Matrix& m, T* out, const T* x, const T* bias, int tokens) {
  const int inputs = m.weight.inputs, outputs = m.weight.outputs;
  std::optional<Scratch<T>> arranged;
  if (!m.columns_are_inputs()) {
    T* to = arranged.emplace(int64_t{tokens} * m.columns);
    for_each_token(tokens, [&](int64_t i) { m.to_columns(x + i * inputs, to + i * m.columns); });
    x = to;
  }
  const Unpacker<T> reader(m);
  const Gemm<T> p{out, x, nullptr, bias, tokens, m.columns, outputs, &reader};
  if (tokens > kMaxTiledTokens && outputs % kOutputMultiple == 0 && dense::try_gemm(p)) return;
  multiply_in_tiles(m, out, x, bias, tokens);
}

void packed_linear(const Buffer& out, const Buffer& x, const PackedWeight& weight,
                   const std::optional<Buffer>& bias) {
  require(weight.experts == 1, "not a matrix");
  require(x.ndim() == 2 && x.shape(1) == weight.inputs, "shapes differ");
  require(out.size() == x.shape(0) * weight.outputs && (!bias || bias->size() == weight.outputs),
          "the result or the bias has another shape");
  with_type_of(x, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    multiply(Matrix(weight, 0), out.elements<T>(), x.elements<T>(), elements_or_null<T>(bias),
             x.shape(0));
  });
}

}  // namespace packed
}  // namespace
}  // namespace baton
