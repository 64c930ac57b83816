// Kernel launches, and the limits that the runtime puts on them.

#include <map>

#include "tests/emulator/memory.h"
#include "tests/emulator/pages.h"
#include "tests/emulator/stream.h"

using namespace dlm;
using namespace dlm::emulator;

namespace {

constexpr size_t kDefaultSharedLimit = 48 << 10, kArgumentLimit = 4096;

auto& dynamic_shared_limits = *new std::map<const void*, size_t>;  // outlives the devices

bool within(dim3 size, dim3 most) {
  return size.x >= 1 && size.y >= 1 && size.z >= 1 && size.x <= most.x && size.y <= most.y &&
         size.z <= most.z;
}

cudaError_t require_code() {
  if (current_gpu().capability >= 75) return cudaSuccess;
  return refuse(cudaErrorNoKernelImageForDevice, "the program has no code for sm_", current_gpu().capability);
}

// Keeps the words that point to the runtime's memory. Here a kernel could follow one to the host's, and on a
// GPU it could not: a word is taken for such a pointer if it is too large to be a size, and its page exists.
void keep_pointers(std::vector<const void*>& words) {
  std::erase_if(words, [](const void* word) {
    if (is_device_memory(word, 0) || is_pinned_memory(word, 0) || is_freed_memory(word)) return false;
    const auto address = reinterpret_cast<uintptr_t>(word);
    char* page = static_cast<char*>(const_cast<void*>(word));
    if (address >> 46 != 0 && msync(page - address % page_bytes(), 1, MS_ASYNC) == 0)
      fault("a kernel's argument holds a pointer to the host's memory");
    return true;
  });
}

}  // namespace

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->binaryVersion = current_gpu().capability;
  return require_code();
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int value) {
  if (value < 0 || static_cast<size_t>(value) > current_gpu().shared_limit) {
    return refuse(cudaErrorInvalidValue, value, " bytes of shared memory are past the limit of ",
                  current_gpu().shared_limit, " on sm_", current_gpu().capability);
  }
  dynamic_shared_limits[kernel] = value;
  return require_code();
}

cudaError_t dlm::emulator::launch(const cudaLaunchConfig_t& config, KernelCall call) {
  if (const cudaError_t error = require_code()) return error;
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (!within(grid, {0x7FFFFFFF, 65535, 65535})) {
    return refuse(cudaErrorInvalidConfiguration, "a grid of ", grid.x, " x ", grid.y, " x ", grid.z,
                  " blocks is past the limits");
  }
  if (!within(block, {1024, 1024, 64}) || block.x * block.y * block.z > 1024) {
    return refuse(cudaErrorInvalidConfiguration, "a block of ", block.x, " x ", block.y, " x ", block.z,
                  " threads is past the limits");
  }
  const auto granted = dynamic_shared_limits.find(call.kernel);
  const bool opted_in = granted != dynamic_shared_limits.end();
  const size_t dynamic = config.dynamicSmemBytes;
  if (dynamic > (opted_in ? granted->second : kDefaultSharedLimit))
    return refuse(cudaErrorInvalidValue, dynamic, " bytes of shared memory are past the limit");
  if (call.argument_bytes > kArgumentLimit)
    return refuse(cudaErrorInvalidValue, call.argument_bytes,
                  " bytes of kernel arguments are past the limit");
  keep_pointers(call.words);
  // Static shared memory must fit beside all that was granted, used or not.
  const size_t limit =
      opted_in ? current_gpu().shared_limit - granted->second + dynamic : kDefaultSharedLimit;
  const Launch work{grid, block, dynamic, limit, std::move(call.run)};
  return enqueue(config.stream, Kind::kKernel, [call, work] {
    for (const void* pointer : call.words) check_kernel_pointer(pointer);
    if (watcher != nullptr) watcher->begin_kernel(call.kernel, work);
    run_grid(work);
    if (watcher != nullptr) watcher->end_kernel();
  });
}
