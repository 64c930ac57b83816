// The CUDA runtime's stand-in. What the real one refuses is refused with the same code, and a line that says
// why.

#include <cuda_runtime.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "tests/emulator/emulator.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/pages.h"
#include "tests/emulator/stream.h"

using namespace dlm;
using namespace dlm::emulator;

struct CUevent_st {
  Stream* stream = nullptr;
  int64_t position = 0;
};

namespace {

constexpr size_t kDefaultSharedLimit = 48 << 10, kArgumentLimit = 4096;

struct Runtime {
  std::set<Stream*> streams;
  std::map<const void*, size_t> dynamic_shared_limits;
  cudaError_t last_error = cudaSuccess;
  int device = 0;
};
Runtime& runtime = *new Runtime;  // outlives the devices

template <class... Parts>
cudaError_t refuse(cudaError_t error, const Parts&... why) {
  report(concat(why...));
  return runtime.last_error = error;
}

bool is_gpu(int device) { return device >= 0 && device < settings().gpus; }

void synchronise_device() {
  for (Stream* stream : runtime.streams) wait_until(*stream, stream->queued());
}

cudaError_t allocated(void** pointer, void* memory) {
  ++statistics().allocations;
  *pointer = memory;
  return memory != nullptr ? cudaSuccess : runtime.last_error = cudaErrorMemoryAllocation;
}

// From pinned memory the bytes are read when the copy runs. From pageable memory they are read now, and the
// runtime may wait for the stream first.
void copy_to_device(void* to, const char* from, size_t bytes, Stream* stream) {
  const bool pinned = is_pinned_memory(from, bytes);
  enqueue(stream, [=, promised = std::vector<char>(from, from + bytes)] {
    check_device_range("a copy to the device", to, bytes);
    if (pinned && std::memcmp(from, promised.data(), bytes) != 0) {
      fault("the host changed the source of a copy before its stream was synchronised");
    }
    std::memcpy(to, promised.data(), bytes);
  });
  if (!pinned) wait_until(*stream, stream->queued());
}

void copy_to_host(void* to, const char* from, size_t bytes, Stream* stream) {
  const bool pinned = is_pinned_memory(to, bytes);
  if (pinned) {
    count_pinned_writers(to, 1);
  } else {
    fill_with_poison(to, bytes);
  }
  enqueue(stream, [=] {
    check_device_range("a copy to the host", from, bytes);
    for (size_t i = 0; i + sizeof kPoison <= bytes; i += sizeof kPoison) {
      if (std::memcmp(from + i, &kPoison, sizeof kPoison) != 0) continue;
      fault("byte ", i, " of ", bytes,
            " copied to the host is uninitialised memory, or was computed from some");
    }
    std::memcpy(to, from, bytes);
    if (pinned) count_pinned_writers(to, -1);
  });
}

void copy_within_device(char* to, const char* from, size_t bytes, Stream* stream) {
  enqueue(stream, [=] {
    check_device_range("a copy's source", from, bytes);
    check_device_range("a copy's destination", to, bytes);
    if (to < from + bytes && from < to + bytes) fault("a copy's source and destination overlap");
    std::memcpy(to, from, bytes);
  });
}

bool within(dim3 size, dim3 most) {
  return size.x >= 1 && size.y >= 1 && size.z >= 1 && size.x <= most.x && size.y <= most.y &&
         size.z <= most.z;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid launch configuration";
    case cudaErrorInvalidDevice:
      return "no such device";
    default:
      return "invalid argument";
  }
}

cudaError_t cudaGetLastError() { return replace(&runtime.last_error, cudaSuccess); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = settings().gpus;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!is_gpu(device)) return cudaErrorInvalidDevice;
  runtime.device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = runtime.device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.name = "emulator on the CPU, not a GPU",
                 .totalGlobalMem = settings().memory,
                 .sharedMemPerBlockOptin = settings().shared_limit,
                 .major = settings().capability / 10,
                 .minor = settings().capability % 10,
                 .multiProcessorCount = 4};  // few, so that small cases go round grid-stride loops
  return is_gpu(device) ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocated(pointer, allocate_device_memory(bytes));
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return allocated(pointer, allocate_pinned_memory(bytes));
}

cudaError_t cudaFree(void* pointer) {
  synchronise_device();
  if (pointer == nullptr || free_device_memory(pointer)) return cudaSuccess;
  return refuse(cudaErrorInvalidValue, "cudaFree of memory that cudaMalloc did not return");
}

cudaError_t cudaFreeHost(void* pointer) {
  synchronise_device();
  if (pointer == nullptr || free_pinned_memory(pointer)) return cudaSuccess;
  return refuse(cudaErrorInvalidValue, "cudaFreeHost of memory that cudaMallocHost did not return");
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = settings().memory;
  *free = *total - device_bytes_in_use();
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (is_device_memory(to, bytes) != (kind != cudaMemcpyDeviceToHost) ||
      is_device_memory(from, bytes) != (kind != cudaMemcpyHostToDevice)) {
    return refuse(cudaErrorInvalidValue, "a copy of ", bytes, " bytes is out of range or of the wrong kind");
  }
  const auto* source = static_cast<const char*>(from);
  if (kind == cudaMemcpyHostToDevice) copy_to_device(to, source, bytes, stream);
  if (kind == cudaMemcpyDeviceToHost) copy_to_host(to, source, bytes, stream);
  if (kind == cudaMemcpyDeviceToDevice) copy_within_device(static_cast<char*>(to), source, bytes, stream);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (!is_device_memory(to, bytes)) return refuse(cudaErrorInvalidValue, "a memset outside device memory");
  enqueue(stream, [=] {
    check_device_range("a memset", to, bytes);
    std::memset(to, value, bytes);
  });
  return cudaSuccess;
}

cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
  if (width > pitch) return refuse(cudaErrorInvalidValue, "a memset's rows are wider than their pitch");
  for (size_t row = 0; row < height; ++row) {
    if (const cudaError_t error = cudaMemsetAsync(static_cast<char*>(to) + row * pitch, value, width, stream))
      return error;
  }
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  runtime.streams.insert(*stream = new Stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream != nullptr) wait_until(*stream, stream->queued());
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  enqueue(stream, [recorded = *event] {
    if (runtime.streams.contains(recorded.stream)) run_until(*recorded.stream, recorded.position);
  });
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  cudaStreamSynchronize(stream);
  runtime.streams.erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  enqueue(stream, [] {});
  *event = {stream, stream->queued()};
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (runtime.streams.contains(event->stream)) wait_until(*event->stream, event->position);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->binaryVersion = settings().capability;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int value) {
  if (value < 0 || static_cast<size_t>(value) > settings().shared_limit) {
    return refuse(cudaErrorInvalidValue, value, " bytes of shared memory are past the limit of ",
                  settings().shared_limit, " on sm_", settings().capability);
  }
  runtime.dynamic_shared_limits[kernel] = value;
  return cudaSuccess;
}

// A word is taken for a pointer if it is too large to be a size, and names a page that exists.
void dlm::emulator::reject_host_addresses(const void* words, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    char* pointer = nullptr;
    std::memcpy(static_cast<void*>(&pointer), static_cast<const char*>(words) + i * sizeof pointer,
                sizeof pointer);
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    if (address >> 46 == 0 || is_device_memory(pointer, 0) || is_pinned_memory(pointer, 0)) continue;
    if (msync(pointer - address % page_bytes(), 1, MS_ASYNC) == 0) {
      fault("a kernel's argument holds a pointer to the host's memory, at byte ", i * sizeof pointer);
    }
  }
}

cudaError_t dlm::emulator::launch(const cudaLaunchConfig_t& config, const void* kernel, size_t argument_bytes,
                                  std::function<void()> call) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (!within(grid, {0x7FFFFFFF, 65535, 65535})) {
    return refuse(cudaErrorInvalidConfiguration, "a grid of ", grid.x, " x ", grid.y, " x ", grid.z,
                  " blocks is past the limits");
  }
  if (!within(block, {1024, 1024, 64}) || block.x * block.y * block.z > 1024) {
    return refuse(cudaErrorInvalidConfiguration, "a block of ", block.x, " x ", block.y, " x ", block.z,
                  " threads is past the limits");
  }
  const auto limit = runtime.dynamic_shared_limits.find(kernel);
  const bool opted_in = limit != runtime.dynamic_shared_limits.end();
  if (config.dynamicSmemBytes > (opted_in ? limit->second : kDefaultSharedLimit)) {
    return refuse(cudaErrorInvalidValue, config.dynamicSmemBytes,
                  " bytes of shared memory are past the limit");
  }
  if (argument_bytes > kArgumentLimit) {
    return refuse(cudaErrorInvalidValue, argument_bytes, " bytes of kernel arguments are past the limit");
  }
  ++statistics().launches;
  Launch work{grid, block, config.dynamicSmemBytes, opted_in ? settings().shared_limit : kDefaultSharedLimit,
              std::move(call)};
  enqueue(config.stream, [kernel, work = std::move(work)] {
    if (watcher != nullptr) watcher->begin_kernel(kernel, work);
    run_grid(work);
    if (watcher != nullptr) watcher->end_kernel();
  });
  return cudaSuccess;
}
