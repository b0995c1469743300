// The tensors of a weight with codes of 4 or 8 bits. baton/kernels/packed_types.py says what they
// mean, and baton/kernels/packed_cpu.py how they are arranged.
#pragma once

#include "buffer.h"

namespace baton {

enum class CodeType { kInt4, kInt8, kFp4 };

constexpr int codes_in_word(CodeType type) { return type == CodeType::kInt8 ? 4 : 8; }

// One matrix, or a stack of them. The constructor checks that the tensors fit each other.
struct PackedWeight {
  static constexpr int kBlockRows = 16, kBlockColumns = 128, kMinGroupSize = 16;

  Buffer codes;                      // [(experts,) blocks, words, kBlockRows]
  Buffer scales;                     // [(experts,) blocks, entries, kBlockRows]
  std::optional<Buffer> row_scales;  // [(experts,) rows]; only FP4 has them
  std::optional<Buffer> order;       // [(experts,) columns]
  CodeType code_type;
  int group_size;
  bool has_zero_points;
  int first_column, outputs, inputs;
  int experts, rows, columns, entries;  // the stored sizes; a single matrix is one expert

  PackedWeight(Buffer codes, Buffer scales, std::optional<Buffer> row_scales,
               std::optional<Buffer> order, int bits, int group_size, bool has_zero_points,
               int first_column, int outputs, int inputs)
      : codes(codes),
        scales(scales),
        row_scales(row_scales),
        order(order),
        code_type(row_scales  ? CodeType::kFp4
                  : bits == 4 ? CodeType::kInt4
                              : CodeType::kInt8),
        group_size(group_size),
        has_zero_points(has_zero_points),
        first_column(first_column),
        outputs(outputs),
        inputs(inputs) {
    require(bits * codes_in_word(code_type) == 32 && !(row_scales && has_zero_points),
            "unsupported codes");
    require(group_size >= kMinGroupSize && kBlockColumns % group_size == 0,
            "unsupported group size");
    const int axes = codes.ndim();
    require((axes == 2 || axes == 3) && scales.ndim() == axes, "not a matrix");
    experts = axes == 3 ? codes.shape(0) : 1;
    rows = codes.shape(axes - 2);
    columns = codes.shape(axes - 1) * codes_in_word(code_type);
    entries = scales.shape(axes - 1);
    const int64_t all_rows = int64_t{experts} * rows;
    require(outputs > 0 && rows % kBlockRows == 0 && rows - kBlockRows < outputs && outputs <= rows,
            "the codes have other rows than the weight has outputs");
    require(inputs > 0 && columns % kBlockColumns == 0 && first_column >= 0 &&
                inputs <= columns - first_column,
            "the codes have too few columns for the weight's inputs");
    require(scales.shape(axes - 2) == rows && scales.size() == all_rows * entries &&
                entries >= columns / group_size * (1 + has_zero_points) &&
                (!row_scales || row_scales->size() == all_rows),
            "the scales do not fit the codes");
    require(!order || order->size() == int64_t{experts} * columns,
            "the order does not fit the codes");
    const Type type = scales.type();
    const bool are_floats =
        type == Type::kFloat32 || type == Type::kFloat16 || type == Type::kBFloat16;
    require(codes.type() == Type::kInt32 && (!order || order->type() == Type::kInt32) &&
                (row_scales ? type == Type::kUInt8 && row_scales->type() == Type::kFloat32
                            : are_floats),
            "a tensor has the wrong type");
  }
};

}  // namespace baton
