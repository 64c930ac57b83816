#pragma once

// All of the engine's inline PTX, and its two ways to shared memory. The emulator replaces this one header
// with a twin. Below, lane l of a warp has g = l / 4 and t = l % 4, and a register holds two bf16, the first
// in its low half. Whatever is marked sm_80 traps on an older GPU: ask Cuda::has_fast_bf16 before launching.
// What is marked sm_90a runs on Hopper alone: ask Cuda::has_warpgroups.

#include <cuda_runtime.h>

#include <cstdint>

#include "engine/view.h"

#if __CUDA_ARCH__ >= 800
#define DLM_SM80_ASM(...) asm volatile(__VA_ARGS__)
#else
#define DLM_SM80_ASM(...) __trap()
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define DLM_SM90A_ASM(...) asm volatile(__VA_ARGS__)
#else
#define DLM_SM90A_ASM(...) __trap()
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
  extern __shared__ __align__(1024) unsigned char dynamic_shared_bytes[];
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

// All 32 lanes. Given M[g][2t] and the next column of an 8×8 bf16 matrix, gives M[2t][g] and the next row.
__device__ __forceinline__ uint32_t transpose_8x8(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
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

// Asks for the line at this address of global memory to be brought into the L2 cache, and does not wait.
__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.L2 [%0];" ::"l"(global));
}

// sm_80. Closes a group of the copies that this thread has started.
__device__ __forceinline__ void cp_async_commit() { DLM_SM80_ASM("cp.async.commit_group;" ::: "memory"); }

// sm_80. Waits for all but this thread's kPending newest groups. Other threads need a barrier after it.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  DLM_SM80_ASM("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The rest is sm_90a, and for all the threads of a warpgroup: four warps, the first a multiple of four. Its
// products (wgmma) run in the background, and read operands straight from shared memory. Such an operand lies
// in a panel: rows of 64 bf16 from a multiple of 1,024 bytes on, where the 16-byte piece p of row r is stored
// in place p ^ (r % 8). Its first row is a multiple of 8.

// Lets wgmma see what this thread has written to shared memory. Other threads need a barrier after it.
__device__ __forceinline__ void show_to_wgmma() {
  DLM_SM90A_ASM("fence.proxy.async.shared::cta;" ::: "memory");
}

// Where an operand starts, in elements from a panel's start. They are apart so that a constant offset is
// free.
struct PanelPlace {
  const uint16_t* panel;
  int offset;

  // The address, 1,024 bytes from eight rows to the next eight, and the 128-byte swizzle.
  __device__ __forceinline__ uint64_t descriptor() const {
    return uint64_t{1024 >> 4 | 1 << 30} << 32 |
           ((shared_address(panel) >> 4 & 0x3FFF | 1 << 16) + offset / 8);
  }
};

#define DLM_WGMMA(rest)                                                                             \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, "  \
  "%10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, " \
  "%29, %30, %31}, " rest
#define DLM_FOUR(use, c) use(c[0]), use(c[1]), use(c[2]), use(c[3])
#define DLM_SUMS(use, c)                                                                                   \
  DLM_FOUR(use, c[0]), DLM_FOUR(use, c[1]), DLM_FOUR(use, c[2]), DLM_FOUR(use, c[3]), DLM_FOUR(use, c[4]), \
      DLM_FOUR(use, c[5]), DLM_FOUR(use, c[6]), DLM_FOUR(use, c[7])

// Starts C [64, 64] = A [64, 16] · Bᵀ, or += if `adds`, for B [64, 16]. Warp w has rows 16w to 16w + 15 of C,
// and c[n] is laid out as mma's for columns 8n to 8n + 7.
__device__ __forceinline__ void wgmma_transposed(float (*c)[4], PanelPlace a, PanelPlace b, bool adds) {
  if (adds) {
    DLM_SM90A_ASM(DLM_WGMMA("%32, %33, 1, 1, 1, 0, 0;")
                  : DLM_SUMS("+f", c)
                  : "l"(a.descriptor()), "l"(b.descriptor()));
  } else {
    DLM_SM90A_ASM(DLM_WGMMA("%32, %33, 0, 1, 1, 0, 0;")
                  : DLM_SUMS("=f", c)
                  : "l"(a.descriptor()), "l"(b.descriptor()));
  }
}

// Starts C += A · B, for B [16, 64]. Each warp has its rows of A in registers, laid out as mma's.
__device__ __forceinline__ void wgmma_add(float (*c)[4], const uint32_t (&a)[4], PanelPlace b) {
  DLM_SM90A_ASM(DLM_WGMMA("{%32, %33, %34, %35}, %36, 1, 1, 1, 1;")
                : DLM_SUMS("+f", c)
                : DLM_FOUR("r", a), "l"(b.descriptor()));
}

// Products come in groups, between these two. Their registers must be ready before the first.
__device__ __forceinline__ void wgmma_begin() { DLM_SM90A_ASM("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() {
  DLM_SM90A_ASM("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the kPending newest groups.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  DLM_SM90A_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that a wait changes registers. This keeps it from moving their use past here.
__device__ __forceinline__ void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

}  // namespace dlm
