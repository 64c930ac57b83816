// The CUDA runtime's devices, memory and copies. What the real one refuses is refused with the same code, and
// a line that says why.

#include <cstring>
#include <utility>
#include <vector>

#include "tests/emulator/capture.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/pages.h"
#include "tests/emulator/stream.h"

using namespace dlm;
using namespace dlm::emulator;

namespace {

// The driver's state does not survive a fork.
cudaError_t initialise() {
  static const pid_t first = getpid();
  if (getpid() == first) return cudaSuccess;
  return refuse(cudaErrorInitializationError, "this process was forked after CUDA had started");
}

cudaError_t require_gpu(int device) {
  if (const cudaError_t error = initialise()) return error;
  if (device >= 0 && std::cmp_less(device, settings().gpus.size())) return cudaSuccess;
  return last_error = cudaErrorInvalidDevice;
}

cudaError_t allocate(const char* call, void* (*from)(size_t), int64_t& count, void** pointer, size_t bytes) {
  if (const cudaError_t error = require_gpu(current_device)) return error;
  if (const cudaError_t error = refuse_while_capturing(call)) return error;
  ++count;
  *pointer = bytes > 0 ? from(bytes) : nullptr;
  return *pointer != nullptr || bytes == 0 ? cudaSuccess : last_error = cudaErrorMemoryAllocation;
}

cudaError_t release(const char* call, bool (*to)(void*), void* pointer) {
  if (const cudaError_t error = refuse_while_capturing(call)) return error;
  synchronise_device();
  if (pointer == nullptr || to(pointer)) return cudaSuccess;
  return refuse(cudaErrorInvalidValue, call, " of memory that is not its to free");
}

// From pinned memory the bytes are read when the copy runs. From pageable memory they are read now, and the
// runtime may wait for the stream first.
cudaError_t copy_to_device(void* to, const char* from, size_t bytes, Stream* stream) {
  const bool pinned = is_pinned_memory(from, bytes);
  const auto prepare = [=]() -> Work {
    if (is_freed_memory(from)) fault("access to freed memory by a copy to the device");
    return [=, promised = std::vector<char>(from, from + bytes)] {
      check_device_range("a copy to the device", to, bytes);
      if (pinned && std::memcmp(from, promised.data(), bytes) != 0) {
        fault("the host changed the source of a copy before its stream was synchronised");
      }
      std::memcpy(to, promised.data(), bytes);
    };
  };
  const cudaError_t error = enqueue(stream, {Kind::kUpload, prepare});
  if (error == cudaSuccess && !pinned) wait_until(*stream, stream->queued());
  return error;
}

void deliver(void* to, const char* from, size_t bytes) {
  check_device_range("a copy to the host", from, bytes);
  for (size_t i = 0; i + sizeof kPoison <= bytes; i += sizeof kPoison) {
    if (std::memcmp(from + i, &kPoison, sizeof kPoison) != 0) continue;
    fault("byte ", i, " of ", bytes,
          " copied to the host is uninitialised memory, or was computed from some");
  }
  std::memcpy(to, from, bytes);
}

cudaError_t copy_to_host(void* to, const char* from, size_t bytes, Stream* stream) {
  const bool pinned = is_pinned_memory(to, bytes);
  const auto prepare = [=]() -> Work {
    if (is_freed_memory(to)) fault("access to freed memory by a copy to the host");
    pinned ? count_pinned_writers(to, 1) : fill_with_poison(to, bytes);
    return [=] {
      deliver(to, from, bytes);
      if (pinned) count_pinned_writers(to, -1);
    };
  };
  return enqueue(stream, {Kind::kRead, prepare});
}

cudaError_t copy_within_device(char* to, const char* from, size_t bytes, Stream* stream) {
  return enqueue(stream, Kind::kCopy, [=] {
    check_device_range("a copy's source", from, bytes);
    check_device_range("a copy's destination", to, bytes);
    if (to < from + bytes && from < to + bytes) fault("a copy's source and destination overlap");
    std::memcpy(to, from, bytes);
  });
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  if (error >= cudaErrorStreamCaptureUnsupported && error <= cudaErrorStreamCaptureWrongThread)
    return "a rule of stream capture was broken";
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInitializationError:
      return "initialization error";
    case cudaErrorInvalidConfiguration:
      return "invalid launch configuration";
    case cudaErrorInvalidDevice:
      return "no such device";
    case cudaErrorNoKernelImageForDevice:
      return "no code for the device";
    case cudaErrorInvalidResourceHandle:
      return "invalid handle";
    case cudaErrorNotReady:
      return "not ready";
    case cudaErrorGraphExecUpdateFailure:
      return "the graph cannot be updated";
    default:
      return "invalid argument";
  }
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaGetDeviceCount(int* count) {
  if (const cudaError_t error = initialise()) return error;
  if (settings().gpus.empty()) return last_error = cudaErrorNoDevice;
  *count = static_cast<int>(settings().gpus.size());
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (const cudaError_t error = require_gpu(device)) return error;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return require_gpu(current_device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (const cudaError_t error = require_gpu(device)) return error;
  const EmulatedGpu& gpu = settings().gpus[device];
  *properties = {.name = "emulator on the CPU, not a GPU",
                 .uuid = {{static_cast<char>(1 + gpu.number)}},
                 .totalGlobalMem = settings().memory,
                 .sharedMemPerBlockOptin = gpu.shared_limit,
                 .major = gpu.capability / 10,
                 .minor = gpu.capability % 10,
                 .multiProcessorCount = 4};  // few, so that small cases go round grid-stride loops
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate("cudaMalloc", allocate_device_memory, statistics().device_allocations, pointer, bytes);
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return allocate("cudaMallocHost", allocate_pinned_memory, statistics().pinned_allocations, pointer, bytes);
}

cudaError_t cudaFree(void* pointer) { return release("cudaFree", free_device_memory, pointer); }
cudaError_t cudaFreeHost(void* pointer) { return release("cudaFreeHost", free_pinned_memory, pointer); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = settings().memory;
  *free = *total - device_bytes_in_use();
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const auto fits = [bytes](const void* start, bool on_device) {
    if (on_device) return is_device_memory(start, bytes);
    return is_pinned_memory(start, bytes) || !(is_device_memory(start, 1) || is_pinned_memory(start, 1));
  };
  if (!fits(to, kind != cudaMemcpyDeviceToHost) || !fits(from, kind != cudaMemcpyHostToDevice))
    return refuse(cudaErrorInvalidValue, "a copy of ", bytes, " bytes is out of range or of the wrong kind");
  const auto* source = static_cast<const char*>(from);
  if (kind == cudaMemcpyDeviceToDevice)
    return copy_within_device(static_cast<char*>(to), source, bytes, stream);
  if (!is_pinned_memory(kind == cudaMemcpyHostToDevice ? from : to, bytes)) {
    if (const cudaError_t error = refuse_if_captured(stream, "a copy of pageable memory")) return error;
  }
  return (kind == cudaMemcpyHostToDevice ? copy_to_device : copy_to_host)(to, source, bytes, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return cudaMemset2DAsync(to, bytes, value, bytes, 1, stream);
}

cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
  if (width > pitch) return refuse(cudaErrorInvalidValue, "a memset's rows are wider than their pitch");
  if (width == 0 || height == 0) return cudaSuccess;
  const size_t span = (height - 1) * pitch + width;
  if (!is_device_memory(to, span)) return refuse(cudaErrorInvalidValue, "a memset outside device memory");
  const auto run = [=] {
    check_device_range("a memset", to, span);
    for (size_t row = 0; row < height; ++row) std::memset(static_cast<char*>(to) + row * pitch, value, width);
  };
  return enqueue(stream, Kind::kMemset, run, concat(pitch, " ", width, " ", height));
}
