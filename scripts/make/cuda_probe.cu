// The build compiles and links this to see whether the CUDA Toolkit works. It is never run.

#include <cublas_v2.h>

#include <span>

__global__ void kernel() {}

int main() {
  cublasHandle_t handle;
  kernel<<<1, 1>>>();
  return cublasCreate(&handle);
}
