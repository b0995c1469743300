// Reads one matrix of a `PackedWeight`. Each lane of a vector holds another row.
#pragma once

#include "gemm.h"

namespace baton {
namespace {
namespace packed {

constexpr int kBlockRows = PackedWeight::kBlockRows;
constexpr int kTaskRows = 3 * kBlockRows;
constexpr int kSliceColumns = 512;  // a task reads at a time, so that they stay in the L1 cache

// Twice an FP4 value is a whole number from -12 to 12. So FP4 is read as integer codes that have
// this zero point, and half the scale.
constexpr int kFp4ZeroPoint = 12;

// Replaces the FP4 code in the lower half of each byte with its integer code.
inline Words fp4_to_integers(Words words) {
  words &= 0x0f0f0f0f;
#if BATON_LANES >= 8
  const __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
#endif
#if BATON_LANES == 16
  return Words(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, table), __m512i(words)));
#elif BATON_LANES == 8
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), __m256i(words)));
#else
  using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));
  const Bytes index = Bytes(words) & 7, sign = Bytes(words) > 7;  // all ones where it holds
  const Bytes size = index + ((index - 4) & (index > 4)) + (2 & (index == 7));
  return Words((size ^ sign) - sign + kFp4ZeroPoint);
#endif
}

// How the codes of a word become floats. A word gives `kParts` words of `kFields` integer codes.
template <CodeType kType>
struct Codes {
  static constexpr int kInWord = codes_in_word(kType);
  static constexpr int kParts = kType == CodeType::kFp4 ? 2 : 1;
  static constexpr int kFields = kInWord / kParts, kBits = 32 / kFields;

  static Words part(Words words, int part) {
    return kType == CodeType::kFp4 ? fp4_to_integers(words >> 4 * part) : words;
  }

  static constexpr int column(int part, int field) { return field * kParts + part; }

  // Masking a code where it lies saves a shift. It is then too large by `factor`. A code that may
  // set the word's sign bit is shifted all the same.
  static constexpr int kMasked = kType == CodeType::kFp4 ? kFields : kFields - 1;
  static constexpr float factor(int field) { return field < kMasked ? 1 << kBits * field : 1; }

  // Returns a code times `factor(field)`.
  static Floats field(Words words, int field) {
    static constexpr uint32_t kNibbles[] = {0xf, 0xf0, 0xf00, 0xf000, 0xf0000, 0xf00000, 0xf000000};
    static constexpr uint32_t kBytes[] = {0xff, 0xff00, 0xff0000, 0xff000000};
    const uint32_t* masks = kBits == 4 ? kNibbles : kBytes;
    const Words code = field < kMasked ? words & masks[field] : words >> (32 - kBits);
    return __builtin_convertvector(Ints(code), Floats);
  }
};

// Calls `work` with the `Codes` of a type.
template <typename Work>
auto with_codes(CodeType type, Work work) {
  if (type == CodeType::kInt4) return work(Codes<CodeType::kInt4>{});
  if (type == CodeType::kInt8) return work(Codes<CodeType::kInt8>{});
  return work(Codes<CodeType::kFp4>{});
}

// Up to `kSliceColumns` columns of a task's rows, with their scales and zero points as floats.
struct Slice {
  static constexpr int kMaxGroups = kSliceColumns / PackedWeight::kMinGroupSize;

  alignas(64) float scales[kMaxGroups][kTaskRows];
  alignas(64) float zero_points[kMaxGroups][kTaskRows];
  const int32_t* blocks[kTaskRows / kBlockRows];  // their codes, from the first column on
  int64_t words_to_next;                          // from these codes to those of the next slice
  int first_column, columns, group_size;

  const int32_t* codes(int row) const { return blocks[row / kBlockRows] + row % kBlockRows; }
};

class Matrix {
 public:
  Matrix(const PackedWeight& weight, int expert) : weight(weight) {
    const int64_t first_row = int64_t{expert} * weight.rows;
    block_words_ = weight.columns / codes_in_word(weight.code_type) * kBlockRows;
    codes_ = weight.codes.elements<int32_t>() + first_row / kBlockRows * block_words_;
    first_scale_ = first_row * weight.entries;
    if (weight.row_scales) row_scales_ = weight.row_scales->elements<float>() + first_row;
    int used = weight.first_column + weight.inputs;
    if (weight.order) {
      // An update may write another order between two replays, so it is checked for each product.
      order = weight.order->elements<int32_t>() + int64_t{expert} * weight.columns;
      int lowest = -1, highest = -1;
      for (int i = 0; i < weight.columns; ++i) {
        lowest = std::min(lowest, order[i]), highest = std::max(highest, order[i]);
      }
      require(lowest == -1 && 0 <= highest && highest < weight.inputs,
              "the order names an input that the weight does not have");
      for (used = weight.columns; order[used - 1] < 0;) --used;
    }
    columns = (used + kInputMultiple - 1) / kInputMultiple * kInputMultiple;
  }

  const PackedWeight& weight;
  const int32_t* order = nullptr;
  int columns;  // without most of the padding at the end

  int tasks() const { return (weight.outputs + kTaskRows - 1) / kTaskRows; }
  bool columns_are_inputs() const { return !order && columns == weight.inputs; }

  // Puts a token's inputs in the order of the columns. Padding has any codes, so it gets zeros.
  template <typename T>
  void to_columns(const T* x, T* to) const {
    if (order) {
      for (int i = 0; i < columns; ++i) to[i] = order[i] < 0 ? T(0.0f) : x[order[i]];
    } else {
      std::memset(static_cast<void*>(to), 0, columns * sizeof(T));
      std::memcpy(to + weight.first_column, x, weight.inputs * sizeof(T));
    }
  }

  // The inverse of `to_columns`, for a row of the weight.
  template <typename T>
  void to_inputs(const T* row, T* to) const {
    if (order) {
      for (int i = 0; i < columns; ++i) {
        if (order[i] >= 0) to[order[i]] = row[i];
      }
    } else {
      std::copy_n(row + weight.first_column, weight.inputs, to);
    }
  }

  // Calls `work(slice)` for each slice of the `kTaskRows` rows from `first_row` on, which is the
  // first of a block. Where the matrix has no more blocks, its last one is repeated.
  template <typename Work>
  void for_each_slice(int first_row, Work work) const {
    Slice slice;
    slice.group_size = weight.group_size;
    for (int first = 0; first < columns; first += kSliceColumns) {
      slice.first_column = first;
      read(first_row, slice);
      work(slice);
    }
  }

 private:
  __attribute__((noinline, flatten)) void read(int first_row, Slice& slice) const {
    const int in_word = codes_in_word(weight.code_type);
    const int first_word = slice.first_column / in_word * kBlockRows;
    slice.columns = std::min(kSliceColumns, columns - slice.first_column);
    slice.words_to_next = slice.first_column + kSliceColumns < columns
                              ? kSliceColumns / in_word * kBlockRows
                              : kTaskRows / kBlockRows * block_words_ - first_word;
    const int first_group = slice.first_column / weight.group_size;
    const int groups = (slice.columns + weight.group_size - 1) / weight.group_size;
    const int entries = 1 + weight.has_zero_points;  // for each group
    const float middle = weight.code_type == CodeType::kInt4 ? 8 : 128;
    for (int row = 0; row < kTaskRows; row += kLanes) {
      const int64_t block = std::min(first_row + row, weight.rows - 1) / kBlockRows;
      const int lane = row % kBlockRows;
      slice.blocks[row / kBlockRows] = codes_ + block * block_words_ + first_word;
      const int64_t first =
          first_scale_ + (block * weight.entries + first_group * entries) * kBlockRows + lane;
      const int64_t to_next_task = int64_t{kTaskRows} * weight.entries;
      if (row_scales_) {
        const Floats row_scales = load_floats(row_scales_ + block * kBlockRows + lane) * 0.5f;
        const uint8_t* from = weight.scales.elements<uint8_t>() + first;
        for (int group = 0; group < groups; ++group, from += kBlockRows) {
          __builtin_prefetch(from + to_next_task);
          const Floats scales = Floats((load_bytes(from) + ((127 - 29) << 3)) << 20);
          store_floats(&slice.scales[group][row], scales * row_scales);
          store_floats(&slice.zero_points[group][row], splat(kFp4ZeroPoint));
        }
        continue;
      }
      with_type_of(weight.scales, [&](auto* type) {
        const auto* from = weight.scales.elements<std::remove_pointer_t<decltype(type)>>() + first;
        for (int group = 0; group < groups; ++group, from += entries * kBlockRows) {
          __builtin_prefetch(from + to_next_task);
          store_floats(&slice.scales[group][row], load_widened(from));
          store_floats(&slice.zero_points[group][row],
                       weight.has_zero_points ? load_widened(from + kBlockRows) : splat(middle));
        }
      });
    }
  }

  const int32_t* codes_;
  const float* row_scales_ = nullptr;
  int64_t block_words_, first_scale_;
};

}  // namespace packed
}  // namespace
}  // namespace baton
