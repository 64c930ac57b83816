#pragma once

// Device and pinned memory. Device pages are closed to the host except while a stream runs.

#include <cstddef>

namespace dlm::emulator {

// Null if the device is full. The whole allocation is usable, and poisoned.
void* allocate_device_memory(size_t bytes);
void* allocate_pinned_memory(size_t bytes);
// False if `start` is not the start of an allocation of that kind.
bool free_device_memory(void* start);
bool free_pinned_memory(void* start);
size_t device_bytes_in_use();

// Whether the range lies within one allocation.
bool is_device_memory(const void* start, size_t bytes);
bool is_pinned_memory(const void* start, size_t bytes);
// Addresses are never used twice.
bool is_freed_memory(const void* address);

// The host may touch device memory while one of these exists.
struct DeviceRunning {
  DeviceRunning();
  DeviceRunning(const DeviceRunning&) = delete;
  ~DeviceRunning();
};

// Counts the copies in flight into the pinned allocation that holds `start`. It is closed while there are
// any.
void count_pinned_writers(const void* start, int change);

// The rest is called in stream order.

// An allocator that carves tensors out of an allocation says so here, and only they are usable from then on.
// It leaves kGuardBytes after each, which must be intact when the tensor goes. A graph's replay begins and
// ends its tensors again, and any other that lies there by then is dropped.
constexpr size_t kGuardBytes = 256;
void begin_tensor(void* start, size_t bytes);
void end_tensor(void* start);  // does nothing if none begins there

// Faults unless the range is usable device memory.
void check_device_range(const char* who, const void* start, size_t bytes);
// The same for a pointer whose range is not known. It may also be the end of a tensor, or pinned memory.
void check_kernel_pointer(const void* pointer);

}  // namespace dlm::emulator
