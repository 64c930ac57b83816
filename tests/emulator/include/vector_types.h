#pragma once

// CUDA's vector types. A GPU copies one in a single access, which must be aligned to its size, so here every
// copy checks that.

#include <cstddef>
#include <cstdint>

namespace dlm::emulator {

[[noreturn]] void misaligned_vector(size_t bytes);

// Where accesses are counted, a vector's copy is one, and not one for each member.
#ifdef DLM_COUNT_ACCESSES
void count_access(const void* site, const void* address, size_t bytes, bool is_store);
#define DLM_VECTOR_COPY [[gnu::noinline, gnu::no_sanitize_address]]
#define DLM_COUNT(vector, is_store) \
  count_access(__builtin_return_address(0), &(vector), sizeof(vector), is_store)
#else
#define DLM_VECTOR_COPY
#define DLM_COUNT(vector, is_store) (void)0
#endif

template <class Vector>
const Vector& aligned(const Vector& vector) {
  auto address = reinterpret_cast<uintptr_t>(&vector);
  asm("" : "+r"(address));  // or the compiler would take the alignment for granted
  if (address % sizeof(Vector) != 0) misaligned_vector(sizeof(Vector));
  return vector;  // NOLINT(bugprone-return-const-ref-from-parameter): no caller keeps it
}

template <class T>
struct alignas(2 * sizeof(T)) Vector2 {
  T x, y;

  Vector2() = default;
  Vector2(T first, T second) : x(first), y(second) {}
  DLM_VECTOR_COPY Vector2(const Vector2& other) : Vector2(aligned(other).x, other.y) {
    DLM_COUNT(other, false);
  }
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the copy is the checked load
  DLM_VECTOR_COPY Vector2& operator=(Vector2 other) {
    DLM_COUNT(*this, true);
    aligned(*this);
    x = other.x, y = other.y;
    return *this;
  }
};

template <class T>
struct alignas(4 * sizeof(T)) Vector4 {
  T x, y, z, w;

  Vector4() = default;
  Vector4(T first, T second, T third, T fourth) : x(first), y(second), z(third), w(fourth) {}
  DLM_VECTOR_COPY Vector4(const Vector4& other) : Vector4(aligned(other).x, other.y, other.z, other.w) {
    DLM_COUNT(other, false);
  }
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the copy is the checked load
  DLM_VECTOR_COPY Vector4& operator=(Vector4 other) {
    DLM_COUNT(*this, true);
    aligned(*this);
    x = other.x, y = other.y, z = other.z, w = other.w;
    return *this;
  }
};

}  // namespace dlm::emulator

using float2 = dlm::emulator::Vector2<float>;
using float4 = dlm::emulator::Vector4<float>;
using int2 = dlm::emulator::Vector2<int>;
using int4 = dlm::emulator::Vector4<int>;
using uint2 = dlm::emulator::Vector2<unsigned>;
using uint4 = dlm::emulator::Vector4<unsigned>;

inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
