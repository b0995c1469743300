// The three types that a tensor may hold, and how to get floats out of them and back in.
#pragma once

#include <algorithm>
#include <cmath>

#include "module.h"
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

  // Of values in the upper halves of their words.
  static Floats widen(Words upper) { return bits_as<Floats>(upper); }
};

// Moving the exponent's bias by a product gets subnormals right too.
struct Float16 {
  uint16_t bits;

  Float16(float value) {
    const uint32_t wide = bits_as<uint32_t>(std::fabs(value) * 0x1p-112f);
    const uint32_t size = std::min((wide + 0xfff + (wide >> 13 & 1)) >> 13, 0x7c00u);
    bits = size | (bits_as<uint32_t>(value) >> 16 & 0x8000);
  }
  operator float() const {
    const float size = bits_as<float>(uint32_t{bits & 0x7fffu} << 13) * 0x1p112f;
    return bits_as<float>(bits_as<uint32_t>(size) | uint32_t{bits & 0x8000u} << 16);
  }

  static Floats widen(Words upper) {
    const Floats size = bits_as<Floats>((upper & 0x7fff0000u) >> 3) * 0x1p112f;
    return bits_as<Floats>(bits_as<Words>(size) | (upper & 0x80000000u));
  }
};

// An array's data, once it is known to be contiguous and of the same type as `like`.
template <typename T>
T* elements(const py::array& array, const py::array& like) {
  require(array.flags() & py::array::c_style, "a tensor is not contiguous");
  require(array.dtype().char_() == like.dtype().char_(), "the tensors differ in type");
  return static_cast<T*>(const_cast<void*>(array.data()));
}

// Calls `work` with a null pointer to the array's element type.
template <typename Work>
void with_type_of(const py::array& array, Work work) {
  switch (array.dtype().char_()) {
    case 'f':
      return work(static_cast<float*>(nullptr));
    case 'e':
      return work(static_cast<Float16*>(nullptr));
    case 'h':  // NumPy has no bfloat16: it comes as int16
      return work(static_cast<BFloat16*>(nullptr));
  }
  require(false, "unsupported dtype");
}

}  // namespace baton
