#pragma once

// The emulator's twin of engine/cuda/ptx.cuh, which holds the contracts. It comes first on the include path.

#include <cuda_runtime.h>

#include <cstdint>
#include <limits>

#include "engine/view.h"

namespace dlm {

template <class T>
T& static_shared() {
  static_assert(std::is_trivially_default_constructible_v<T>, "shared memory cannot have an initialiser");
  static char key;
  return *static_cast<T*>(emulator::static_shared_memory(&key, sizeof(T), alignof(T)));
}

template <class T>
T* dynamic_shared() {
  return static_cast<T*>(emulator::dynamic_shared_memory());
}

inline uint32_t pack_bf16(float low, float high) { return to_bf16(low) | uint32_t{to_bf16(high)} << 16; }

inline float flush_subnormal(float x) {
  return fabsf(x) < std::numeric_limits<float>::min() ? copysignf(0, x) : x;
}
inline float fast_exp2(float x) { return flush_subnormal(exp2f(x)); }
inline float fast_reciprocal(float x) { return flush_subnormal(1 / flush_subnormal(x)); }

void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line = __builtin_LINE());
void ldmatrix_x4(uint32_t (&m)[4], const void* row, int line = __builtin_LINE());
void ldmatrix_x4_trans(uint32_t (&m)[4], const void* row, int line = __builtin_LINE());
uint32_t transpose_8x8(uint32_t pair, int line = __builtin_LINE());
void cp_async_16(void* shared, const void* global, int source_bytes = 16);
void cp_async_8(void* shared, const void* global, int source_bytes = 8);
void cp_async_commit();
inline void prefetch(const void* /*global*/) {}

template <int kPending>
void cp_async_wait() {
  emulator::wait_for_async_copies(kPending);
}

struct PanelPlace {
  const uint16_t* panel;
  int offset;
};

inline void show_to_wgmma() { emulator::show_copies_to_products(); }
void wgmma_transposed(float (*c)[4], PanelPlace a, PanelPlace b, bool adds);
void wgmma_add(float (*c)[4], const uint32_t (&a)[4], PanelPlace b);
inline void wgmma_begin() { emulator::begin_products(); }
inline void wgmma_commit() { emulator::commit_products(); }

template <int kPending>
void wgmma_wait() {
  emulator::wait_for_products(kPending);
}

template <class T>
void pin(T& /*unused*/) {}

}  // namespace dlm
