#pragma once

// Small programs, each with one mistake that a GPU would punish, or without it. ../planted_checks.py says
// what the emulator must say of each.

#include <map>

#include "engine/cuda/kernel.cuh"
#include "engine/tensor.h"

namespace dlm::planted {

constexpr int kCount = 64;  // 256 bytes, so that nothing but the guard parts two tensors

struct alignas(16) Tile {
  float values[kCount];
};

__global__ void copy_with_offsets(View x, View y, int64_t read_offset, int64_t write_offset);

// Each program must leave in y the ones that are in x.
struct Program {
  Cuda& gpu;
  bool faulty;
  Tensor x = upload(gpu, std::vector<float>(kCount, 1)), y{gpu, kCount, 1};
  std::shared_ptr<float> pinned = pinned_ones();

  static std::shared_ptr<float> pinned_ones();

  template <class Kernel, class... Arguments>
  void run(Kernel kernel, Arguments... arguments) {
    gpu.launch(kernel, Blocks{1}, Threads{kCount}, x, y, arguments...);
  }
  void copy_rows(const View& from, const View& to) {
    gpu.launch(copy_with_offsets, Blocks{1}, Threads{kCount}, from, to, 0, 0);
  }
  void copy(void* to, const void* from, cudaMemcpyKind kind);
  void fill_y_with(float value);
};

using Programs = std::map<std::string, void (*)(Program&)>;
bool add_programs(const Programs& programs);

inline void check(cudaError_t status) { check_cuda(status, "a call"); }
cudaStream_t new_stream();
cudaEvent_t new_event(unsigned flags = cudaEventDefault);

}  // namespace dlm::planted
