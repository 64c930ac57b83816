#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "engine/view.h"

// The thin layer that CPU kernels are written over. A kernel file is compiled once for each level, into the
// namespace DLM_SIMD. Arithmetic, comparison and `mask ? a : b` are the compiler's vector extensions; only
// what they lack is spelt in intrinsics.
#if defined(DLM_SIMD_PORTABLE)
#define DLM_SIMD portable
#define DLM_SIMD_BITS 128
#elif defined(__AVX512BF16__)
#define DLM_SIMD avx512_bf16
#define DLM_SIMD_BITS 512
#define DLM_SIMD_BF16
#elif defined(__AVX512F__)
#define DLM_SIMD avx512
#define DLM_SIMD_BITS 512
#elif defined(__AVX2__)
#define DLM_SIMD avx2
#define DLM_SIMD_BITS 256
#elif defined(__aarch64__)
#define DLM_SIMD neon
#define DLM_SIMD_BITS 128
#define DLM_SIMD_NEON
#include <arm_neon.h>
#else
#error "no SIMD level is selected: see SIMD_LEVELS in the Makefile"
#endif

#if DLM_SIMD_BITS > 128
#include <immintrin.h>
#endif

#define DLM_INLINE [[gnu::always_inline]] inline
#define DLM_SPELL(level) #level
#define DLM_KERNELS_OF(level) "cpu:" DLM_SPELL(level)

namespace dlm::DLM_SIMD {

constexpr const char* kKernels = DLM_KERNELS_OF(DLM_SIMD);
constexpr int kLanes = DLM_SIMD_BITS / 32;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class To, class From>
DLM_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

DLM_INLINE Floats splat(float value) { return value - Floats{}; }

template <int... kLane>
DLM_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
DLM_INLINE Ints lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kLanes>()); }

// ---- Memory. `count` lanes are touched; the others load as zero.

template <class Vector>
DLM_INLINE Vector load_lanes(const void* source, int count) {
  Vector lanes{};
  if (count == kLanes) {
    std::memcpy(&lanes, source, sizeof lanes);
    return lanes;
  }
#if DLM_SIMD_BITS == 512
  if constexpr (sizeof lanes == 64) {
    return bits_as<Vector>(_mm512_maskz_loadu_epi32((1U << count) - 1, source));
  } else {
    return bits_as<Vector>(_mm256_maskz_loadu_epi16((1U << count) - 1, source));
  }
#else
  Vector partial{};
  std::memcpy(&partial, source, count * (sizeof lanes / kLanes));
  return partial;
#endif
}

template <class Vector>
DLM_INLINE void store_lanes(void* target, int count, Vector lanes) {
  if (count == kLanes) {
    std::memcpy(target, &lanes, sizeof lanes);
    return;
  }
#if DLM_SIMD_BITS == 512
  if constexpr (sizeof lanes == 64) {
    _mm512_mask_storeu_epi32(target, (1U << count) - 1, bits_as<__m512i>(lanes));
  } else {
    _mm256_mask_storeu_epi16(target, (1U << count) - 1, bits_as<__m256i>(lanes));
  }
#else
  const Vector partial = lanes;
  std::memcpy(target, &partial, count * (sizeof lanes / kLanes));
#endif
}

DLM_INLINE Floats load(const float* source, int count = kLanes) { return load_lanes<Floats>(source, count); }
DLM_INLINE void store(float* target, Floats lanes, int count = kLanes) { store_lanes(target, count, lanes); }

// ---- bfloat16

DLM_INLINE Floats widen(Halves halves) {
#if DLM_SIMD_BITS == 512
  const auto words = bits_as<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, bits_as<__m256i>(halves)));
#elif DLM_SIMD_BITS == 256
  const auto words = bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(halves)));
#else
  const auto words = __builtin_convertvector(halves, Words);
#endif
  return bits_as<Floats>(words << 16);
}

DLM_INLINE Halves narrow(Floats values) {
#ifdef DLM_SIMD_BF16
  return bits_as<Halves>(_mm512_cvtneps_pbh(values));
#else
  const auto bits = bits_as<Words>(values);
  const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector((bits & 0x7fffffff) > 0x7f800000 ? Words{} + 0x7fc0 : rounded, Halves);
#endif
}

// ---- Arithmetic

// a·b + c, fused on every level but the portable one.
DLM_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if DLM_SIMD_BITS == 512
  return _mm512_fmadd_ps(a, b, c);
#elif DLM_SIMD_BITS == 256
  return _mm256_fmadd_ps(a, b, c);
#elif defined(DLM_SIMD_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

DLM_INLINE Floats sqrt(Floats x) {
#if DLM_SIMD_BITS == 512
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif DLM_SIMD_BITS == 256
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// If either is NaN, these give b.
DLM_INLINE Floats max(Floats a, Floats b) {
#if DLM_SIMD_BITS == 512
  return _mm512_maskz_max_ps(0xffff, a, b);
#else
  return a > b ? a : b;
#endif
}
DLM_INLINE Floats min(Floats a, Floats b) {
#if DLM_SIMD_BITS == 512
  return _mm512_maskz_min_ps(0xffff, a, b);
#else
  return a < b ? a : b;
#endif
}

// The even lanes of a, and the odd ones of b.
template <int... kLane>
DLM_INLINE Words alternate(Words a, Words b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (kLane + kLane % 2 * kLanes)...);
}

// The upper and lower halves of each 64-bit product.
DLM_INLINE void multiply_wide(Words a, uint32_t factor, Words& high, Words& low) {
#if DLM_SIMD_BITS > 128
  using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));
  const auto times_factor = [factor](Longs x) {
#if DLM_SIMD_BITS == 512
    return bits_as<Longs>(_mm512_maskz_mul_epu32(0xff, bits_as<__m512i>(x), _mm512_set1_epi64(factor)));
#else
    return bits_as<Longs>(_mm256_mul_epu32(bits_as<__m256i>(x), _mm256_set1_epi64x(factor)));
#endif
  };
  const Longs even = times_factor(bits_as<Longs>(a)), odd = times_factor(bits_as<Longs>(a) >> 32);
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>();
  high = alternate(bits_as<Words>(even >> 32), bits_as<Words>(odd), kAll);
#else
  for (int lane = 0; lane < kLanes; ++lane)
    high[lane] = static_cast<uint32_t>(uint64_t{a[lane]} * factor >> 32);
#endif
  low = a * factor;
}

// ---- Across lanes

template <int kFirst, class Vector, int... kLane>
DLM_INLINE Vector interleave_from(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
}

// Interleaves the first half of the vectors with the second, lane by lane. Doing so log2(kCount) times puts
// lane i of every vector side by side, which for kLanes vectors is a transpose.
template <int kCount, class Vector>
DLM_INLINE void interleave(Vector (&vectors)[kCount]) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>();
#pragma GCC unroll 4
  for (int done = 1; done < kCount; done *= 2) {
    Vector mixed[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) {
      mixed[2 * i] = interleave_from<0>(vectors[i], vectors[i + kCount / 2], kAll);
      mixed[2 * i + 1] = interleave_from<kLanes / 2>(vectors[i], vectors[i + kCount / 2], kAll);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) vectors[i] = mixed[i];
  }
}

template <int kDistance, class Combine, int... kLane>
DLM_INLINE float by_halves(Floats x, const Combine& combine, std::integer_sequence<int, kLane...> all) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    return by_halves<kDistance / 2>(combine(x, __builtin_shufflevector(x, x, (kLane ^ kDistance)...)),
                                    combine, all);
  }
}
DLM_INLINE float sum(Floats x) {
  return by_halves<kLanes / 2>(
      x, [](Floats a, Floats b) { return a + b; }, std::make_integer_sequence<int, kLanes>());
}
DLM_INLINE float max(Floats x) {
  return by_halves<kLanes / 2>(
      x, [](Floats a, Floats b) { return max(a, b); }, std::make_integer_sequence<int, kLanes>());
}

DLM_INLINE Floats first_lanes(Floats x, int count) {
  return count == kLanes ? x : lane_numbers() < count ? x : Floats{};
}

}  // namespace dlm::DLM_SIMD
