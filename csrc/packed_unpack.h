// Dequantizes rows of a packed weight: a few at a time for the GEMMs, or all of them.
#pragma once

#include "packed_matrix.h"

namespace baton {
namespace {
namespace packed {

// Fills `values` [columns] with the slice's `kLanes` rows from `row` on.
template <typename Codes>
__attribute__((noinline, flatten)) void unpack_columns(const Slice& slice, int row, float* values) {
  const int32_t* codes = slice.codes(row);
  const int columns = slice.columns, group_size = slice.group_size;
  for (int column = 0, group = 0; column < columns; ++group) {
    const Floats scales = load_floats(&slice.scales[group][row]);
    const Floats zero_points = load_floats(&slice.zero_points[group][row]);
    for (const int end = std::min(column + group_size, columns); column < end;) {
      __builtin_prefetch(codes + slice.words_to_next);
      const Words words = load_words(codes);
#pragma GCC unroll 8
      for (int i = 0; i < Codes::kInWord; ++i, ++column) {
        const int field = i / Codes::kParts;
        const Floats code = Codes::field(Codes::part(words, i % Codes::kParts), field);
        store_floats(values + column * kLanes,
                     (code * (1 / Codes::factor(field)) - zero_points) * scales);
      }
      codes += kBlockRows;
    }
  }
}

// Writes each lane of `values` [columns] to a row of `to`.
template <typename T>
__attribute__((noinline, flatten)) void store_lanes(const float* values, int columns, T* to,
                                                    int64_t stride) {
  constexpr int kInWord = std::is_same_v<T, BFloat16> ? 2 : 1;  // pairs halve the transposes
  for (int column = 0; column < columns; column += kInWord * kLanes) {
    Floats square[kLanes];
    for (int i = 0; i < kLanes; ++i, values += kInWord * kLanes) {
      square[i] = load_floats(values);
      if constexpr (kInWord == 2) square[i] = pair_up(square[i], load_floats(values + kLanes));
    }
    transpose_square(square);
    for (int lane = 0; lane < kLanes; ++lane) {
      using Stored = std::conditional_t<kInWord == 2, float, T>;
      store_rounded(reinterpret_cast<Stored*>(to + lane * stride + column), square[lane]);
    }
  }
}

// The rows that it returns are in the order of the columns.
template <typename T>
struct Unpacker final : WeightReader<T> {
  const Matrix& m;

  explicit Unpacker(const Matrix& m) : m(m) {}

  const T* read(int first_row, int end_row) const override {
    const int64_t start = first_row / kBlockRows * kBlockRows, stride = m.columns;
    T* rows = thread_scratch<T>((end_row - start + kLanes) * stride);
    for (int first = start; first < end_row; first += kTaskRows) {
      m.for_each_slice(first, [&](const Slice& slice) {
        for (int row = 0; row < std::min(kTaskRows, end_row - first); row += kLanes) {
          alignas(64) float values[kSliceColumns * kLanes];
          with_codes(m.weight.code_type,
                     [&](auto codes) { unpack_columns<decltype(codes)>(slice, row, values); });
          store_lanes(values, slice.columns,
                      rows + (first + row - start) * stride + slice.first_column, stride);
        }
      });
    }
    return rows + (first_row - start) * stride;
  }
};

void packed_dequantize(const Buffer& out, const PackedWeight& weight) {
  require(weight.experts == 1, "not a matrix");
  require(out.ndim() == 2 && out.shape(0) == weight.outputs && out.shape(1) == weight.inputs,
          "the result has another shape");
  const Matrix m(weight, 0);
  with_type_of(out, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    T* result = out.elements<T>();
    parallel_for(m.tasks(), [&](int task) {
      const int first = task * kTaskRows, end = std::min(first + kTaskRows, weight.outputs);
      const T* from = Unpacker<T>(m).read(first, end);
      for (int64_t row = first; row < end; ++row, from += m.columns) {
        m.to_inputs(from, result + row * weight.inputs);
      }
    });
  });
}

}  // namespace packed
}  // namespace
}  // namespace baton
