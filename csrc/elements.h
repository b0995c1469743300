// The element types of a tensor (float32, float16 and bfloat16), and their conversions to float.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "buffer.h"
#include "simd.h"

namespace baton {

constexpr int kMaxHeadDim = 256;

using Words = uint32_t __attribute__((vector_size(4 * kLanes), aligned(2)));

struct BFloat16 {
  uint16_t bits;

  BFloat16(float value) {  // to nearest, ties to even
    const uint32_t wide = bits_as<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return bits_as<float>(uint32_t{bits} << 16); }

  // Converts values that are in the upper halves of their words.
  static Floats widen(Words upper) { return bits_as<Floats>(upper); }
};

// Moving the exponent's bias by a product gets subnormals right too.
struct Float16 {
  // What has the highest exponent, as infinity and NaN do, would come out as 2^16 or more.
  static constexpr float kBeyond = 0x1p16f;
  static constexpr uint32_t kHighestExponent = 0x7f800000;
  uint16_t bits;

  Float16(float value) {
    const uint32_t wide = bits_as<uint32_t>(std::fabs(value) * 0x1p-112f);
    const uint32_t size = std::min((wide + 0xfff + (wide >> 13 & 1)) >> 13, 0x7c00u);
    bits = size | (bits_as<uint32_t>(value) >> 16 & 0x8000) | (value != value ? 0x200 : 0);
  }
  operator float() const {
    const float size = bits_as<float>(uint32_t{bits & 0x7fffu} << 13) * 0x1p112f;
    const uint32_t exponent = size >= kBeyond ? kHighestExponent : 0;
    return bits_as<float>(bits_as<uint32_t>(size) | exponent | uint32_t{bits & 0x8000u} << 16);
  }

  // Only infinity and NaN overflow in the second product, and both then come out as NaN.
  static Floats widen(Words upper) {
    const Words placed = bits_as<Words>(bits_as<Ints>(upper) >> 3) & 0x8fffe000u;
    const Floats value = bits_as<Floats>(placed) * 0x1p112f;
    return value + value * 0x1p112f * 0.0f;
  }
};

// Loads sixteen elements as floats.
template <typename T>
inline Floats load_widened(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return load_floats(from);
  } else {
    using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
    Halves halves;
    std::memcpy(&halves, from, sizeof halves);
    return T::widen(__builtin_convertvector(halves, Words) << 16);
  }
}

// Calls `work` with a null pointer to the buffer's element type.
template <typename Work>
void with_type_of(const Buffer& buffer, Work work) {
  switch (buffer.type()) {
    case Type::kFloat32:
      return work(static_cast<float*>(nullptr));
    case Type::kFloat16:
      return work(static_cast<Float16*>(nullptr));
    case Type::kBFloat16:
      return work(static_cast<BFloat16*>(nullptr));
    default:
      require(false, "unsupported dtype");
  }
}

}  // namespace baton
