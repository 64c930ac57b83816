// Accesses whose cost the CUDA programming guide gives. scripts/gpu/cuda_counts.py holds the counter to them
// before it reports anything, by running `dlm profile known_patterns`.

#include "engine/cuda/kernel.cuh"
#include "ops/check/cases.h"

namespace dlm {
namespace {

struct Words {
  float values[kWarp * kWarp];
};

template <int kStride>
__global__ void strided_words(View x, View y) {
  auto& words = static_shared<Words>();
  words.values[threadIdx.x * kStride] = x.row<float>(0)[threadIdx.x * kStride];
  __syncthreads();
  y.row<float>(0)[threadIdx.x] = words.values[threadIdx.x * kStride];
}

template <int kStride>
__global__ void strided_vectors(View x, View y) {
  y.row<float4>(0)[threadIdx.x * kStride] = x.row<float4>(0)[threadIdx.x];
}

struct KnownPatterns {
  static constexpr const char* kName = "known_patterns";
  View x, y;
};

void launch_all(Cuda& gpu, const KnownPatterns& op) {
  for (auto* kernel :
       {strided_words<1>, strided_words<2>, strided_words<32>, strided_vectors<1>, strided_vectors<2>})
    gpu.launch(kernel, Blocks{1}, Threads{kWarp}, op.x, op.y);
}

Case sized(Sizes&) {
  return {"", [](Trial& t) {
            const Tensor x = t.constant(1, sizeof(Words), DType::kF32), y = empty_like(x);
            dispatch(t.device(), KnownPatterns{x, y});
          }};
}

const bool registered = add_kernels<launch_all>("cuda") &&
                        add_cases({"known_patterns", [] { return std::vector<Case>(); }, false, sized});

}  // namespace
}  // namespace dlm
