#pragma once

// All of the engine's inline PTX, and its two ways to shared memory. The emulator replaces this one header
// with a twin. Below, lane l of a warp has g = l / 4 and t = l % 4, and a register holds two bf16, the first
// in its low half. Whatever is marked sm_80 traps on an older GPU: ask Cuda::has_fast_bf16 before launching.

#include <cuda_runtime.h>

#include <cstdint>

#include "engine/view.h"

#if __CUDA_ARCH__ >= 800
#define DLM_SM80_ASM(...) asm volatile(__VA_ARGS__)
#else
#define DLM_SM80_ASM(...) __trap()
#endif

namespace dlm {

// The block's one T, uninitialised. Give each use a struct of its own.
template <class T>
__device__ __forceinline__ T& static_shared() {
  __shared__ T storage;
  return storage;
}

// The launch's SharedBytes, uninitialised.
template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ __align__(128) unsigned char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Rounds to nearest, ties to even.
__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return to_bf16(low) | uint32_t{to_bf16(high)} << 16;
#endif
}

// 2^x in one instruction, good to 2 units in the last place. Subnormal results become 0.
__device__ __forceinline__ float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// 1 / x in one instruction, good to 1 unit in the last place. Subnormal operands and results become 0.
__device__ __forceinline__ float fast_reciprocal(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

// sm_80, all 32 lanes. C [16, 8] += A [16, 16] · B [16, 8] on the tensor cores.
//   a[r] = A[g + 8·(r % 2)][2t + 8·(r / 2)] and the next column
//   b0   = B[2t][g] and the next row; b1 is 8 rows further down
//   c[i] = C[g + 8·(i / 2)][2t + i % 2]
__device__ __forceinline__ void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  DLM_SM80_ASM(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// All 32 lanes. Loads four 8×8 bf16 matrices from shared memory: lane 8j + y points at row y of matrix Mj,
// 16 aligned bytes, and m[j] = Mj[g][2t] and the next column.
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, but m[j] = Mj[2t][g] and the next row.
__device__ __forceinline__ void ldmatrix_x4_trans(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// sm_80. Starts to fill 16 bytes of shared memory: `source_bytes` from global memory, then zeros. Both
// addresses are 16-byte aligned.
__device__ __forceinline__ void cp_async_16(void* shared, const void* global, int source_bytes = 16) {
  DLM_SM80_ASM("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global)), "r"(source_bytes)
               : "memory");
}

// sm_80. The same for 8 bytes, which only the variant that goes through the L1 cache can move.
__device__ __forceinline__ void cp_async_8(void* shared, const void* global, int source_bytes = 8) {
  DLM_SM80_ASM("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global)), "r"(source_bytes)
               : "memory");
}

// sm_80. Closes a group of the copies that this thread has started.
__device__ __forceinline__ void cp_async_commit() { DLM_SM80_ASM("cp.async.commit_group;" ::: "memory"); }

// sm_80. Waits for all but this thread's kPending newest groups. Other threads need a barrier after it.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  DLM_SM80_ASM("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace dlm
