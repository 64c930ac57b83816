// `make cuda-report` must find the wrong address space in each faulty_ kernel's PTX, and none in the others'.
// It must also find that ptxas has serialised the products of the kernel that is so named.

#include "engine/cuda/kernel.cuh"

using namespace dlm;

struct alignas(16) Tile {
  float values[1024];
};

__device__ __forceinline__ void store_then_read(float* place, const float* x, float* y) {
  store8(place + 8 * threadIdx.x, 8, load8(x, 8, 0));
  __syncthreads();
  y[threadIdx.x] = place[threadIdx.x];
}

__device__ __forceinline__ void load_matrices(const float* place, uint32_t* y) {
  uint32_t matrices[4];
  ldmatrix_x4(matrices, place + 4 * threadIdx.x);
  y[threadIdx.x] = matrices[0];
}

__device__ __forceinline__ void multiply_twice(float* y, bool reads_between) {
  const PanelPlace panel{dynamic_shared<uint16_t>(), 0};
  float sums[8][4];
  wgmma_begin();
  wgmma_transposed(sums, panel, panel, false);
  if (reads_between) sums[0][0] *= y[0];
  wgmma_transposed(sums, panel, panel, true);
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums[0][0]);
  y[threadIdx.x] = sums[0][0];
}

extern "C" {

__global__ void sound_products(float* y) { multiply_twice(y, false); }
__global__ void serialised_products(float* y) { multiply_twice(y, true); }

__global__ void sound_store(const float* x, float* y) { store_then_read(y, x, y); }
__global__ void faulty_store(const float* x, float* y) {
  store_then_read(static_shared<Tile>().values, x, y);
}
__global__ void faulty_store_on_one_path(const float* x, float* y, bool shared) {
  store_then_read(shared ? dynamic_shared<float>() : y, x, y);
}

__global__ void faulty_store_to_local(const float* x, float* y) {
  Tile local;
  store_then_read(local.values, x, y);
}

__global__ void faulty_load_in_loop(float* y, int count) {
  for (const float* place = dynamic_shared<float>(); count > 0; count--, place += threadIdx.x)
    *y += __ldg(place);
}

__global__ void sound_generic_load(float* y, bool shared) {
  *y = (shared ? dynamic_shared<float>() : y)[threadIdx.x];
}

__global__ void sound_matrices(uint32_t* y, int64_t offset) {
  load_matrices(dynamic_shared<float>() + offset, y);
}
__global__ void faulty_matrices(const float* x, uint32_t* y) { load_matrices(x, y); }

__global__ void sound_copy(const float* x) { cp_async_16(dynamic_shared<float>(), x); }
__global__ void faulty_copy_to_global(const float* x, float* y) { cp_async_16(y, x); }
}
