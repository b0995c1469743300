// One layer of a KV pool, plain or in fp8, as baton/kernels/kv_layout.py lays it out.
#pragma once

#include "simd.h"

namespace baton {
namespace {

// An e4m3 number. Neither conversion goes through float32's own subnormals, which are slow.
struct Float8 {
  static constexpr float kMax = 448;
  uint8_t bits;

  explicit Float8(float value) {  // to nearest, ties to even
    const float size = std::min(kMax, std::fabs(value));
    const uint32_t wide = bits_as<uint32_t>(size);
    const uint32_t normal = ((wide + 0x7ffff + (wide >> 20 & 1)) >> 20) - (120 << 3);
    const uint32_t subnormal = bits_as<uint32_t>(size + 0x1p14f) & 0xf;
    bits = (size < 0x1p-6f ? subnormal : normal) | (value < 0 ? 0x80 : 0);
  }
  operator float() const {
    const int32_t size = bits & 0x7f;
    const int32_t normal = (size + (120 << 3)) << 20, subnormal = bits_as<int32_t>(size * 0x1p-9f);
    const uint32_t is_small = -(size < 8), sign = uint32_t{bits} >> 7 << 31;
    return bits_as<float>((subnormal & is_small) | (normal & ~is_small) | sign);
  }
};

// Where a token's key and value are, for one head.
struct Slot {
  uint8_t* head;
  int offset;
};

enum KeyOrValue { kKey, kValue };

// Reads and writes one layer's keys and values.
class KVCache {
 public:
  KVCache(const StridedBuffer& layer, const HeadsBuffer& queries, int value_dim)
      : head_dim(queries.shape(2)), value_dim(value_dim), is_fp8_(layer.type() == Type::kUInt8) {
    require(layer.ndim() == (is_fp8_ ? 3 : 5), "shapes differ");
    require(head_dim <= kMaxHeadDim && value_dim <= kMaxHeadDim, "unsupported head size");
    blocks = layer.shape(0), kv_heads = layer.shape(1);
    if (is_fp8_) {
      data_ = layer.elements<uint8_t>();
      element_bytes_ = 1, head_bytes_ = layer.shape(2), block_bytes_ = layer.first_stride();
      block_size = head_bytes_ / (head_dim + value_dim + 2 * sizeof(BFloat16));
      require(block_size > 0, "shapes differ");
      return;
    }
    require(layer.shape(2) == 2 && 2 * layer.shape(4) == head_dim + value_dim, "shapes differ");
    with_type_of(queries, [&](auto* type) {
      data_ = reinterpret_cast<uint8_t*>(layer.elements<std::remove_pointer_t<decltype(type)>>());
      block_size = layer.shape(3), element_bytes_ = sizeof *type;
      head_bytes_ = block_size * (head_dim + value_dim) * element_bytes_;
      block_bytes_ = layer.first_stride() * element_bytes_;
    });
  }

  Slot slot(int64_t block, int kv_head, int offset) const {
    return {data_ + block * block_bytes_ + kv_head * head_bytes_, offset};
  }

  template <typename T>
  void write(Slot slot, KeyOrValue which, const T* from) const {
    if (!is_fp8_) {
      std::memcpy(row(slot, which), from, row_bytes(which));
      return;
    }
    const int dim = dim_of(which);
    // Magnitudes compare like their bits, and NaN's are the highest. So the scale keeps a NaN.
    int32_t amax_bits = bits_as<int32_t>(0x1p-100f);
    for (int d = 0; d < dim; ++d) {
      amax_bits = std::max(amax_bits, bits_as<int32_t>(float(from[d])) & 0x7fffffff);
    }
    // Truncated to bfloat16. What then exceeds kMax is near enough to round to it.
    const float amax = scale(slot, which) = bits_as<float>(amax_bits >> 16 << 16);
    const float up = Float8::kMax / amax;
    Float8* to = reinterpret_cast<Float8*>(row(slot, which));
    for (int d = 0; d < dim; ++d) to[d] = Float8(float(from[d]) * up);
  }

  // Returns a key or a value as floats: in place if it is stored so, and otherwise in `scratch`.
  template <typename T>
  const float* read(Slot slot, KeyOrValue which, float* __restrict scratch) const {
    const int dim = dim_of(which);
    if (is_fp8_) {
      const Float8* from = reinterpret_cast<const Float8*>(row(slot, which));
      const float down = float(scale(slot, which)) / Float8::kMax;
      for (int d = 0; d < dim; ++d) scratch[d] = float(from[d]) * down;
      return scratch;
    }
    const T* from = stored<T>(slot, which);
    if constexpr (std::is_same_v<T, float>) {
      return from;
    } else {
      for_each_vector(dim,
                      [&](int d, auto load, auto store) { store(scratch + d, load(from + d)); });
      return scratch;
    }
  }

  bool is_fp8() const { return is_fp8_; }

  // Returns a key or a value where it is stored. The cache must not be in FP8.
  template <typename T>
  const T* stored(Slot slot, KeyOrValue which) const {
    return reinterpret_cast<const T*>(row(slot, which));
  }

  void prefetch(Slot slot, KeyOrValue which) const {
    for (int at = 0; at < row_bytes(which); at += 64) prefetch_line(row(slot, which) + at);
  }

  int64_t blocks;
  int kv_heads, block_size, head_dim, value_dim;

 private:
  int dim_of(KeyOrValue which) const { return which == kKey ? head_dim : value_dim; }
  int row_bytes(KeyOrValue which) const { return dim_of(which) * element_bytes_; }

  uint8_t* row(Slot slot, KeyOrValue which) const {
    return slot.head + which * block_size * row_bytes(kKey) + slot.offset * row_bytes(which);
  }

  BFloat16& scale(Slot slot, KeyOrValue which) const {
    auto* scales = reinterpret_cast<BFloat16*>(slot.head + block_size * (head_dim + value_dim));
    return scales[2 * slot.offset + which];
  }

  bool is_fp8_;
  uint8_t* data_;
  int64_t block_bytes_;  // from one block to the next
  int element_bytes_, head_bytes_;
};

}  // namespace
}  // namespace baton
