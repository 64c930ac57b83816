#pragma once

// What nvcc gives device code: qualifiers, barriers, warp instructions, atomics and intrinsics.
// Left out on purpose: floating-point atomics, whose sums depend on timing, and __shared__, which could be
// neither poisoned nor bounded here (see static_shared in engine/cuda/ptx.cuh).

#include <math.h>  // NOLINT: device code calls the unqualified overloads

#include <bit>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "tests/emulator/grid.h"
#include "vector_types.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

inline void __syncthreads(int line = __builtin_LINE()) { dlm::emulator::block_barrier(false, line); }
inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return dlm::emulator::block_barrier(vote != 0, line);
}
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return __syncthreads_count(vote, line) != 0;
}
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) {
  return __syncthreads_count(vote == 0, line) == 0;
}
[[noreturn]] void __trap();

void __syncwarp(unsigned mask = ~0U);
unsigned __ballot_sync(unsigned mask, int vote);
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote == 0) == 0; }

namespace dlm::emulator {

enum class Shuffle { kIndex, kUp, kDown, kXor };
uint64_t shuffle_bits(unsigned mask, uint64_t bits, Shuffle kind, int operand, int width);

template <class T>
T shuffle(unsigned mask, T value, Shuffle kind, int operand, int width) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) >= 4, "CUDA shuffles 32- and 64-bit numbers");
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  return std::bit_cast<T>(
      static_cast<Bits>(shuffle_bits(mask, std::bit_cast<Bits>(value), kind, operand, width)));
}

template <class T>
concept AtomicInteger =
    std::same_as<T, int> || std::same_as<T, unsigned> || std::same_as<T, unsigned long long>;

// Each faults unless the address is aligned, and in the memory that the instruction is for.
void require_global(const char* instruction, const void* address, size_t bytes);
void require_global_or_shared(const char* instruction, const void* address, size_t bytes);

long long to_nearest_integer(double x);

// One thread runs at a time, so a plain update is atomic.
template <class T>
T replace(T* address, T value) {
  require_global_or_shared("an atomic", address, sizeof(T));
  const T old = *address;
  *address = value;
  return old;
}

}  // namespace dlm::emulator

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return dlm::emulator::shuffle(mask, value, dlm::emulator::Shuffle::kIndex, lane, width);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
  return dlm::emulator::shuffle(mask, value, dlm::emulator::Shuffle::kUp, distance, width);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
  return dlm::emulator::shuffle(mask, value, dlm::emulator::Shuffle::kDown, distance, width);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  return dlm::emulator::shuffle(mask, value, dlm::emulator::Shuffle::kXor, bits, width);
}

template <dlm::emulator::AtomicInteger T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  using Wrapping = std::make_unsigned_t<T>;
  return dlm::emulator::replace(address, static_cast<T>(Wrapping(*address) + Wrapping(value)));
}
template <dlm::emulator::AtomicInteger T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  return dlm::emulator::replace(address, *address < value ? value : *address);
}
template <dlm::emulator::AtomicInteger T>
T atomicMin(T* address, std::type_identity_t<T> value) {
  return dlm::emulator::replace(address, value < *address ? value : *address);
}
template <dlm::emulator::AtomicInteger T>
T atomicOr(T* address, std::type_identity_t<T> value) {
  return dlm::emulator::replace(address, *address | value);
}
template <dlm::emulator::AtomicInteger T>
T atomicExch(T* address, std::type_identity_t<T> value) {
  return dlm::emulator::replace(address, value);
}
template <dlm::emulator::AtomicInteger T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return dlm::emulator::replace(address, *address == expected ? value : *address);
}

template <std::integral A, std::integral B>
constexpr std::common_type_t<A, B> min(A a, B b) {
  using Common = std::common_type_t<A, B>;
  return Common(b) < Common(a) ? b : a;
}
template <std::integral A, std::integral B>
constexpr std::common_type_t<A, B> max(A a, B b) {
  using Common = std::common_type_t<A, B>;
  return Common(a) < Common(b) ? b : a;
}

template <class T>
T __ldg(const T* address) {
  dlm::emulator::require_global("__ldg", address, sizeof(T));
  dlm::emulator::promise_unchanged(address, sizeof(T));
  return *address;
}
template <class T>
void __stwb(T* address, const T& value) {
  dlm::emulator::require_global("__stwb", address, sizeof(T));
  *address = value;
}
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline long long __float2ll_rn(float x) { return dlm::emulator::to_nearest_integer(x); }
inline long long __double2ll_rn(double x) { return dlm::emulator::to_nearest_integer(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned>(uint64_t{a} * b >> 32); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(int bits) { return std::countl_zero(static_cast<unsigned>(bits)); }
inline int __ffs(int bits) { return bits == 0 ? 0 : std::countr_zero(static_cast<unsigned>(bits)) + 1; }
inline void sincospif(float half_turns, float* sine, float* cosine) {
  *sine = static_cast<float>(sin(M_PI * half_turns));
  *cosine = static_cast<float>(cos(M_PI * half_turns));
}

// The fast forms go through a reciprocal or base 2, and lose range and digits there as a GPU's do.
inline float __fdividef(float x, float y) { return x * (fabsf(y) > 0x1p126F ? copysignf(0, y) : 1 / y); }

// Macros, because some C libraries declare these names themselves.
#define rsqrtf(x) (1 / sqrtf(x))
#define __expf(x) exp2f(float(x) * float(M_LOG2E))
#define __logf(x) (log2f(x) * float(M_LN2))
#define __log2f(x) log2f(x)
#define __frcp_rn(x) (1 / float(x))
#define __fadd_rn(x, y) (float(x) + float(y))
#define __fmul_rn(x, y) (float(x) * float(y))
