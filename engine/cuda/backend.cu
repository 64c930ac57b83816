#include <cublas_v2.h>

#include "engine/cuda/cuda.h"
#include "engine/tools/build_facts.h"

namespace dlm {
namespace {

std::unique_ptr<Device> open_gpu(const std::string& variant, const DeviceOptions& options) {
  return std::make_unique<Cuda>(variant, options);
}

std::string toolkit_version() { return concat(CUDART_VERSION / 1000, ".", CUDART_VERSION / 10 % 100); }

// The newest CUDA that the driver runs, or 0.0 without one.
std::string driver_version() {
  int code = 0;
  cudaDriverGetVersion(&code);
  return concat(code / 1000, ".", code / 10 % 100);
}

std::string blas_version() {
  int major = 0, minor = 0, patch = 0;
  cublasGetProperty(MAJOR_VERSION, &major);
  cublasGetProperty(MINOR_VERSION, &minor);
  cublasGetProperty(PATCH_LEVEL, &patch);
  return concat(major, ".", minor, ".", patch);
}

// The same GPU gives other bits with the code of another generation.
std::string architectures() {
  std::string names;
  for (const int built : {__CUDA_ARCH_LIST__}) names += concat(names.empty() ? "" : " ", built / 10);
  return names;
}

const bool registered =
    add_backend({.kind = "cuda", .preference = 10, .list = list_gpus, .open = open_gpu}) &&
    add_library("cuda", toolkit_version) && add_library("cuda_driver", driver_version) &&
    add_library("cublas", blas_version) && add_library("cuda_archs", architectures);

}  // namespace
}  // namespace dlm
