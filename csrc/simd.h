// SIMD helpers for vectors of sixteen floats, in the compiler's portable vector syntax.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

// A hot function is compiled once for each x86 level, and the dynamic loader picks one.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define BATON_CLONED 1
#define BATON_HOT \
  __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define BATON_HOT __attribute__((flatten))
#endif

namespace baton {

constexpr int kLanes = 16;
using Floats = float __attribute__((vector_size(4 * kLanes), aligned(4)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes), aligned(4)));

template <typename To, typename From>
inline To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Whether one register holds a whole `Floats`.
inline bool has_wide_vectors() {
#if BATON_CLONED
  return __builtin_cpu_supports("x86-64-v4");
#else
  return false;
#endif
}

inline Floats load_floats(const float* from) {
  Floats floats;
  std::memcpy(&floats, from, sizeof floats);
  return floats;
}

inline void store_floats(float* to, Floats floats) { std::memcpy(to, &floats, sizeof floats); }

inline float sum(Floats x) {
  using Four = float __attribute__((vector_size(16)));
  using Eight = float __attribute__((vector_size(32)));
  struct Eights { Eight low, high; };
  struct Fours { Four low, high; };
  const Eights eights = bits_as<Eights>(x);
  const Fours fours = bits_as<Fours>(eights.low + eights.high);
  const Four four = fours.low + fours.high;
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// Interleaves the lanes of the first halves of `a` and `b`, or of their second halves.
template <bool kSecond, typename Vector>
__attribute__((always_inline)) inline Vector zip(Vector a, Vector b) {
  constexpr int n = kSecond ? kLanes / 2 : 0, m = n + kLanes;
#if defined(__clang__)
  return __builtin_shufflevector(a, b, n, m, n + 1, m + 1, n + 2, m + 2, n + 3, m + 3, n + 4, m + 4,
                                 n + 5, m + 5, n + 6, m + 6, n + 7, m + 7);
#else
  return __builtin_shuffle(a, b, Ints{n, m, n + 1, m + 1, n + 2, m + 2, n + 3, m + 3, n + 4, m + 4,
                                      n + 5, m + 5, n + 6, m + 6, n + 7, m + 7});
#endif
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

// Returns each row's sum in its own lane. It overwrites the rows.
inline Floats row_sums(Floats (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round <= 4; ++round) {
    const int half = kLanes >> round;
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      rows[i] = zip<false>(rows[i], rows[i + half]) + zip<true>(rows[i], rows[i + half]);
    }
  }
  return rows[0];
}

inline Floats splat(float value) { return value - Floats{}; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }

// Returns the largest lane's value in every lane.
inline Floats broadcast_max(Floats x) {
  for (int round = 0; round < 4; ++round) x = max(zip<false>(x, x), zip<true>(x, x));
  return x;
}

// e^x for x <= 0, to float32's precision. Exactly 0 from -87 down. NaN stays NaN.
inline Floats exp_nonpositive(Floats x) {
  const Floats clamped = max(x, splat(-87.0f));
  const Ints n = __builtin_convertvector(clamped * 1.44269504f - 0.5f, Ints);
  const Floats whole = __builtin_convertvector(n, Floats);
  const Floats r = clamped - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * r + term;
  }
  return x > -87.0f ? series * bits_as<Floats>((n + 127) << 23) : max(Floats{}, x);
}

}  // namespace baton
