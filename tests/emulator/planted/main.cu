// planted_faults NAME [fixed] exits with 0 only if that program ran to the end and its result is right.

#include <cstdio>

#include "engine/tools/profiler.h"
#include "tests/emulator/planted/program.h"

namespace dlm::planted {
namespace {

Programs& programs() {
  static Programs by_name;
  return by_name;
}

bool result_is_right(const std::string& name, bool faulty) {
  const std::unique_ptr<Device> device = open_device("cuda");
  bool right = false;
  {
    const OpRange range(*device, name.c_str());
    Program program{static_cast<Cuda&>(*device), faulty};
    programs().at(name)(program);
    right = read<float>(program.y) == std::vector<float>(kCount, 1);
  }
  device->synchronize();
  return right;
}

}  // namespace

__global__ void copy_with_offsets(View x, View y, int64_t read_offset, int64_t write_offset) {
  y.put(threadIdx.x + write_offset, 0, x.get(threadIdx.x + read_offset));
}

std::shared_ptr<float> Program::pinned_ones() {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, sizeof(Tile)));
  std::fill_n(static_cast<float*>(memory), kCount, 1);
  return {static_cast<float*>(memory), cudaFreeHost};
}

void Program::copy(void* to, const void* from, cudaMemcpyKind kind) {
  check(cudaMemcpyAsync(to, from, sizeof(Tile), kind, gpu.stream()));
}

void Program::fill_y_with(float value) { write<float>(y, std::vector<float>(kCount, value)); }

bool add_programs(const Programs& more) {
  programs().insert(more.begin(), more.end());
  return true;
}

cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

cudaEvent_t new_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags));
  return event;
}

}  // namespace dlm::planted

int main(int argc, char** argv) {
  if (argc < 2) {
    for (const auto& [name, program] : dlm::planted::programs()) std::puts(name.c_str());
    return 0;
  }
  try {
    if (dlm::planted::result_is_right(argv[1], argc == 2)) return 0;
    std::fputs("wrong result\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  return 1;
}
