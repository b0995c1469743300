// SIMD helpers for vectors of `kLanes` floats, in the compiler's portable vector syntax.
#pragma once

#include "kernels.h"

#define BATON_HOT __attribute__((flatten))

namespace baton {
namespace {

constexpr int kLanes = BATON_LANES;
constexpr bool kIsAvx512 = kLanes == 16;  // which also has 32 registers, and not 16

using Floats = float __attribute__((vector_size(4 * kLanes), aligned(4)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes), aligned(4)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes), aligned(2)));
using LaneIndices = std::make_integer_sequence<int, kLanes>;

// GCC would split a `memcpy` of a whole vector into small pieces, and pass them through the stack.
using FloatsInMemory = float __attribute__((vector_size(4 * kLanes), aligned(1), may_alias));
using WordsInMemory = uint32_t __attribute__((vector_size(4 * kLanes), aligned(1), may_alias));
using HalvesInMemory = uint16_t __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));

inline Floats load_floats(const float* from) {
  return *reinterpret_cast<const FloatsInMemory*>(from);
}
inline Words load_words(const void* from) { return *static_cast<const WordsInMemory*>(from); }
inline void store_floats(float* to, Floats floats) {
  *reinterpret_cast<FloatsInMemory*>(to) = floats;
}

// GCC deletes a loop that only prefetches, unless it also has a statement with side effects.
inline void prefetch_line(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");
}

template <int... kLane>
constexpr Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

inline float sum(Floats x) {
#if BATON_LANES == 16
  const auto eight = __builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7) +
                     __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15);
#elif BATON_LANES == 8
  const Floats eight = x;
#endif
#if BATON_LANES >= 8
  const auto four = __builtin_shufflevector(eight, eight, 0, 1, 2, 3) +
                    __builtin_shufflevector(eight, eight, 4, 5, 6, 7);
#else
  const Floats four = x;
#endif
  return (four[0] + four[2]) + (four[1] + four[3]);
}

template <int kFirst, typename Vector, int... kLane>
__attribute__((always_inline)) inline Vector zip_from(Vector a, Vector b,
                                                      std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Interleaves the lanes of the first halves of `a` and `b`, or of their second halves.
template <bool kSecond, typename Vector>
__attribute__((always_inline)) inline Vector zip(Vector a, Vector b) {
  return zip_from<kSecond ? kLanes / 2 : 0>(a, b, LaneIndices{});
}

// Transposes [kCount, kLanes] to [kLanes, kCount], in place.
template <typename Vector, int kCount>
__attribute__((always_inline)) inline void transpose(Vector (&rows)[kCount]) {
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kCount); ++round) {
    Vector zipped[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) {
      zipped[2 * i] = zip<false>(rows[i], rows[i + kCount / 2]);
      zipped[2 * i + 1] = zip<true>(rows[i], rows[i + kCount / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) rows[i] = zipped[i];
  }
}

inline void transpose_square(Floats (&rows)[kLanes]) {
#if BATON_LANES == 8
  __m256 pairs[kLanes], fours[kLanes];
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  for (int i = 0; i < kLanes; i += 2) {
    const int low = i / 4 * 4 + i / 2 % 2;
    fours[i] = _mm256_shuffle_ps(pairs[low], pairs[low + 2], 0x44);
    fours[i + 1] = _mm256_shuffle_ps(pairs[low], pairs[low + 2], 0xee);
  }
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
  }
#else
  transpose(rows);
#endif
}

// Returns each row's sum in its own lane. It overwrites the rows.
inline Floats row_sums(Floats (&rows)[kLanes]) {
#if BATON_LANES == 8  // AVX2 is slow to move lanes between a register's halves, so do that once
  const __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(rows[0], rows[1]),
                                    _mm256_hadd_ps(rows[2], rows[3]));
  const __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(rows[4], rows[5]),
                                     _mm256_hadd_ps(rows[6], rows[7]));
  return _mm256_blend_ps(low, high, 0xf0) + _mm256_permute2f128_ps(low, high, 0x21);
#else
#pragma GCC unroll 4
  for (int round = 1; round <= __builtin_ctz(kLanes); ++round) {
    const int half = kLanes >> round;
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      rows[i] = zip<false>(rows[i], rows[i + half]) + zip<true>(rows[i], rows[i + half]);
    }
  }
  return rows[0];
#endif
}

inline Floats splat(float value) { return value - Floats{}; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }

// Returns the largest lane's value in every lane.
inline Floats broadcast_max(Floats x) {
  for (int left = kLanes; left > 1; left /= 2) x = max(zip<false>(x, x), zip<true>(x, x));
  return x;
}

// Replaces each x <= 0 with e^x, to float32's precision. Exactly 0 from -87 down. NaN stays NaN.
// Each step waits for the one before, so it takes several vectors through them side by side.
template <int kCount>
inline void exp_nonpositive(Floats (&x)[kCount]) {
  Floats r[kCount], series[kCount];
  Ints n[kCount];
  for (int i = 0; i < kCount; ++i) r[i] = max(x[i], splat(-87.0f));
  for (int i = 0; i < kCount; ++i) n[i] = __builtin_convertvector(r[i] * 1.44269504f - 0.5f, Ints);
  for (int i = 0; i < kCount; ++i) {
    const Floats whole = __builtin_convertvector(n[i], Floats);
    r[i] = r[i] - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
    series[i] = splat(1.0f / 5040);
  }
#pragma GCC unroll 7
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    for (int i = 0; i < kCount; ++i) series[i] = series[i] * r[i] + term;
  }
  for (int i = 0; i < kCount; ++i) {
    x[i] = x[i] > -87.0f ? series[i] * Floats((n[i] + 127) << 23) : max(Floats{}, x[i]);
  }
}

inline Floats exp_nonpositive(Floats x) {
  Floats one[1] = {x};
  exp_nonpositive(one);
  return one[0];
}

inline Floats sigmoid(Floats x) {
  const Floats small = exp_nonpositive(-max(x, -x));
  return (x > 0.0f ? splat(1.0f) : small) / (small + 1.0f);
}

// Converts 16-bit values that are in the upper halves of their words.
template <typename T>
inline Floats widen_upper(Words upper) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return Floats(upper);
  } else {
    // Only infinity and NaN overflow in the second product, and both then come out as NaN.
    const Floats value = Floats(Words(Ints(upper) >> 3) & 0x8fffe000u) * 0x1p112f;
    return value + value * 0x1p112f * 0.0f;
  }
}

// Loads `kLanes` elements as floats.
template <typename T>
inline Floats load_widened(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return load_floats(from);
  } else {
#if BATON_LANES == 8
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    if constexpr (std::is_same_v<T, Float16>) return _mm256_cvtph_ps(halves);
    return Floats(Words(_mm256_cvtepu16_epi32(halves)) << 16);
#else
    const HalvesInMemory halves = *reinterpret_cast<const HalvesInMemory*>(from);
    return widen_upper<T>(__builtin_convertvector(halves, Words) << 16);
#endif
  }
}

// Loads `kLanes` bytes, each into a word.
inline Words load_bytes(const uint8_t* from) {
#if BATON_LANES == 16
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return Words(_mm512_maskz_cvtepu8_epi32(0xffff, bytes));
#elif BATON_LANES == 8
  return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#else
  return Words{from[0], from[1], from[2], from[3]};
#endif
}

// Returns words whose upper halves are the values in bfloat16, to nearest with ties to even.
inline Words round_upper(Floats values) {
  return Words(values) + 0x7fff + (Words(values) >> 16 & 1);
}

// Rounds two vectors to bfloat16, and puts each lane's two values in one word. Results of bfloat16
// operands need no check for NaN: a NaN's lower half is zero, so rounding leaves it as it is.
inline Floats pair_up(Floats even, Floats odd) {
  const Words low = round_upper(even) >> 16, high = round_upper(odd);
#if BATON_LANES == 8
  return Floats(_mm256_blend_epi16(__m256i(low), __m256i(high), 0xaa));
#else
  return Floats(low | (high & 0xffff0000u));
#endif
}

// Stores `kLanes` floats as elements, rounded as the element's constructor does.
template <typename T>
inline void store_rounded(T* to, Floats values) {
  if constexpr (std::is_same_v<T, float>) {
    store_floats(to, values);
  } else if constexpr (std::is_same_v<T, Float16>) {
#if BATON_LANES == 8
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
    alignas(64) float lanes[kLanes];
    store_floats(lanes, values);
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = lanes[lane];
#endif
  } else {
    const Words words = values == values ? round_upper(values) >> 16 : Words{} + 0x7fc0;
#if BATON_LANES == 8
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)),
                                      _mm256_extracti128_si256(__m256i(words), 1)));
#else
    *reinterpret_cast<HalvesInMemory*>(to) = __builtin_convertvector(words, HalvesInMemory);
#endif
  }
}

// Calls `work(i, load, store)` for each vector of `size` elements. The last may be partial, so the
// work must load and store through these two, which are like `load_widened` and `store_rounded`.
template <typename Work>
inline void for_each_vector(int size, Work work) {
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    work(
        i, [](const auto* from) { return load_widened(from); },
        [](auto* to, Floats values) { store_rounded(to, values); });
  }
  if (const int rest = size - i) {
    const auto load = [rest](const auto* from) {
      Floats values{};
      for (int lane = 0; lane < rest; ++lane) values[lane] = from[lane];
      return values;
    };
    work(i, load, [rest](auto* to, Floats values) {
      for (int lane = 0; lane < rest; ++lane) to[lane] = values[lane];
    });
  }
}

}  // namespace
}  // namespace baton
