#include "engine/cuda/discovery.h"

#include <algorithm>

#include "engine/cuda/cuda.h"

namespace dlm {
namespace {

// The runtime finds this kernel exactly when the program holds code that the GPU can run.
__global__ void probe() {}

GpuFacts facts_of(int ordinal) {
  cudaDeviceProp gpu;
  check_cuda(cudaGetDeviceProperties(&gpu, ordinal), "cudaGetDeviceProperties");
  const int capability = 10 * gpu.major + gpu.minor;
  // Code for sm_90 is always built as sm_90a. What the driver compiles from PTX lacks those instructions.
  constexpr int kBuilt[] = {__CUDA_ARCH_LIST__};
  const bool has_warpgroups = capability == 90 && std::ranges::count(kBuilt, 900) > 0;
  return {concat(gpu.name, " (sm_", capability, ", ", gpu.totalGlobalMem >> 20, " MiB)",
                 capability == 90 && !has_warpgroups ? ", slower until rebuilt with make CUDA_ARCHS=90" : ""),
          gpu.name,
          capability,
          gpu.multiProcessorCount,
          gpu.sharedMemPerBlockOptin,
          static_cast<int64_t>(gpu.totalGlobalMem >> 30),
          has_warpgroups};
}

// From sm_80 on a build holds PTX too, which later GPUs compile. Code for sm_75 lacks their instructions.
bool build_has_code_for(int capability) {
  for (const int built : {__CUDA_ARCH_LIST__}) {
    if (built / 10 <= capability && (built / 10 >= 80 || capability < 80)) return true;
  }
  return false;
}

std::string remedy_for(int capability) {
  return capability < 75 ? "sm_75 is the oldest that is supported"
                         : concat("rebuild with make CUDA_ARCHS=", capability);
}

std::string why_no_gpu(cudaError_t status) {
  if (status == cudaErrorInsufficientDriver)
    return concat("no NVIDIA driver was found, or it is too old for CUDA ", CUDART_VERSION / 1000);
  if (status == cudaSuccess || status == cudaErrorNoDevice) return "no NVIDIA GPU was found";
  return concat("the NVIDIA driver failed: ", cudaGetErrorString(status));
}

}  // namespace

std::vector<DeviceListing> list_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    cudaGetLastError();
    return {{"cuda", why_no_gpu(status), false}};
  }
  std::vector<DeviceListing> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    const GpuFacts gpu = facts_of(ordinal);
    const bool usable = build_has_code_for(gpu.capability);
    const std::string fault = usable ? "" : concat(" cannot run this build: ", remedy_for(gpu.capability));
    gpus.push_back({concat("cuda:", ordinal), gpu.description + fault, usable});
  }
  return gpus;
}

GpuFacts choose_gpu(const std::string& variant, bool shape_only) {
  const std::vector<DeviceListing> gpus = list_gpus();
  const std::string name = variant.empty() ? "cuda" : "cuda:" + variant;
  if (shape_only && std::ranges::none_of(gpus, &DeviceListing::usable)) return {};
  auto chosen = variant.empty() ? std::ranges::find_if(gpus, &DeviceListing::usable)
                                : std::ranges::find(gpus, name, &DeviceListing::name);
  if (chosen == gpus.end()) {
    if (!variant.empty() && gpus.back().name != "cuda")
      throw InputError(concat("--device ", name, ": no such GPU (the last is ", gpus.back().name, ")"));
    chosen = gpus.begin();
  }
  if (!chosen->usable)
    throw InputError(concat("--device ", name, ": ", chosen->description, "; use --device cpu"));

  const int ordinal = static_cast<int>(chosen - gpus.begin());
  GpuFacts gpu = facts_of(ordinal);
  if (shape_only) return gpu;
  // Another process may hold the GPU, or the driver may be too old for this build's PTX.
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(ordinal);
  if (status != cudaSuccess)
    throw InputError(concat("--device ", name, ": ", gpu.description, ": ", cudaGetErrorString(status)));
  status = cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(probe));
  if (status != cudaSuccess) {
    throw InputError(concat("--device ", name, ": ", gpu.description, " cannot run this build (",
                            cudaGetErrorString(status), "): ", remedy_for(gpu.capability),
                            ", or use --device cpu"));
  }
  return gpu;
}

}  // namespace dlm
