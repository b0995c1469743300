// The element types of a tensor (float32, float16 and bfloat16), and their conversions to float.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace baton {

constexpr int kMaxHeadDim = 512;

template <typename To, typename From>
inline To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16(float value) {  // to nearest, ties to even
    const uint32_t wide = bits_as<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return bits_as<float>(uint32_t{bits} << 16); }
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
};

}  // namespace baton
