#include "tests/emulator/memory.h"

#include <vector_types.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <map>

#include "tests/emulator/emulator.h"
#include "tests/emulator/pages.h"

#ifdef DLM_EMULATOR_ASAN
#include <sanitizer/asan_interface.h>
#endif

namespace dlm::emulator {
namespace {

// Closed address space on both sides of an allocation.
constexpr size_t kMoatBytes = 1 << 20;
// Fresh memory is poisoned only so far, or a large arena would be paid for in full. Tensors always are.
constexpr size_t kPoisonedBytes = 1 << 20;

#ifdef DLM_EMULATOR_ASAN
void forbid(void* start, size_t bytes) { __asan_poison_memory_region(start, bytes); }
void permit(void* start, size_t bytes) { __asan_unpoison_memory_region(start, bytes); }
#else
void forbid(void*, size_t) {}
void permit(void*, size_t) {}
#endif

struct Range {
  size_t bytes;
  int device = current_device;
  bool carved = false;
  int writers = 0;
};
using Ranges = std::map<char*, Range, std::less<>>;

struct Memory {
  Ranges device, pinned, freed, tensors;
  int running = 0;
  struct sigaction previous_handlers[2];
};
Memory& memory = *new Memory;  // outlives the devices, which free memory as the program ends

Ranges::value_type* holding(Ranges& ranges, const void* start, size_t bytes) {
  auto after = ranges.upper_bound(static_cast<const char*>(start));
  if (after == ranges.begin()) return nullptr;
  auto& entry = *--after;
  const size_t offset = reinterpret_cast<uintptr_t>(start) - reinterpret_cast<uintptr_t>(entry.first);
  return offset <= entry.second.bytes && bytes <= entry.second.bytes - offset ? &entry : nullptr;
}

size_t whole_pages(size_t bytes) { return (bytes + page_bytes() - 1) / page_bytes() * page_bytes(); }

void set_open(const Ranges::value_type& allocation, bool open) {
  mprotect(allocation.first, whole_pages(allocation.second.bytes), open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

// Names the fault, then returns to the access, which now meets the handler that was there before.
void explain_signal(int signal, siginfo_t* info, void*) {
  if (is_freed_memory(info->si_addr)) {
    report("access to freed memory");
  } else if (memory.running > 0) {
    report("out-of-range access by a kernel");
  } else if (is_device_memory(info->si_addr, 1)) {
    report("the host touched device memory");
  } else if (is_pinned_memory(info->si_addr, 1)) {
    report("the host touched the result of a copy before its stream was synchronised");
  }
  sigaction(signal, &memory.previous_handlers[signal == SIGBUS], nullptr);
}

bool install_signal_handlers() {
  struct sigaction action {};
  action.sa_sigaction = explain_signal;
  action.sa_flags = SA_SIGINFO;
  for (int signal : {SIGSEGV, SIGBUS})
    sigaction(signal, &action, &memory.previous_handlers[signal == SIGBUS]);
  return true;
}

void* allocate(Ranges& ranges, size_t bytes, bool open) {
  [[maybe_unused]] static const bool installed = install_signal_handlers();
  char* moat = map_pages(whole_pages(bytes) + 2 * kMoatBytes, PROT_NONE);
  if (moat == nullptr) return nullptr;
  char* start = moat + kMoatBytes;
  const auto& allocation = *ranges.emplace(start, Range{bytes}).first;
  set_open(allocation, true);
  fill_with_poison(start, std::min(bytes, kPoisonedBytes));
  forbid(start + bytes, whole_pages(bytes) - bytes);
  set_open(allocation, open);
  return start;
}

bool release(Ranges& ranges, void* pointer) {
  const auto found = ranges.find(static_cast<char*>(pointer));
  if (found == ranges.end()) return false;
  char* start = found->first;
  const size_t bytes = whole_pages(found->second.bytes);
  memory.tensors.erase(memory.tensors.lower_bound(start), memory.tensors.lower_bound(start + bytes));
  permit(start, bytes);
  map_pages(bytes, PROT_NONE, start);
  memory.freed.insert(ranges.extract(found));
  return true;
}

void open_all(bool open) {
  for (const auto& allocation : memory.device) set_open(allocation, open);
  for (const auto& allocation : memory.pinned) {
    if (allocation.second.writers > 0) set_open(allocation, open);
  }
}

}  // namespace

void* allocate_device_memory(size_t bytes) {
  return bytes > settings().memory - device_bytes_in_use() ? nullptr : allocate(memory.device, bytes, false);
}
void* allocate_pinned_memory(size_t bytes) { return allocate(memory.pinned, bytes, true); }
bool free_device_memory(void* start) { return release(memory.device, start); }
bool free_pinned_memory(void* start) { return release(memory.pinned, start); }

size_t device_bytes_in_use() {
  size_t total = 0;
  for (const auto& [start, range] : memory.device) total += range.bytes;
  return total;
}

bool is_device_memory(const void* start, size_t bytes) { return holding(memory.device, start, bytes); }
bool is_pinned_memory(const void* start, size_t bytes) { return holding(memory.pinned, start, bytes); }
bool is_freed_memory(const void* address) { return holding(memory.freed, address, 0); }

DeviceRunning::DeviceRunning() {
  if (memory.running++ == 0) open_all(true);
}

DeviceRunning::~DeviceRunning() {
  if (--memory.running == 0) open_all(false);
}

void count_pinned_writers(const void* start, int change) {
  auto& allocation = *holding(memory.pinned, start, 1);
  allocation.second.writers += change;
  set_open(allocation, memory.running > 0 || allocation.second.writers == 0);
}

void begin_tensor(void* pointer, size_t bytes) {
  char* start = static_cast<char*>(pointer);
  auto* allocation = holding(memory.device, start, bytes + kGuardBytes);
  if (is_freed_memory(start)) fault("a tensor lies in freed memory");
  if (allocation == nullptr) fault("a tensor lies outside device memory");
  if (!allocation->second.carved) forbid(allocation->first, allocation->second.bytes);
  allocation->second.carved = true;
  if (const auto* earlier = holding(memory.tensors, start, 1)) memory.tensors.erase(earlier->first);
  memory.tensors.erase(memory.tensors.lower_bound(start), memory.tensors.lower_bound(start + bytes));
  memory.tensors[start] = {bytes};
  permit(start, bytes + kGuardBytes);
  fill_with_poison(start, bytes);
  fill_with_poison(start + bytes, kGuardBytes);
  forbid(start + bytes, kGuardBytes);
}

void end_tensor(void* pointer) {
  char* start = static_cast<char*>(pointer);
  const auto tensor = memory.tensors.find(start);
  if (tensor == memory.tensors.end()) return;
  const size_t bytes = tensor->second.bytes;
  memory.tensors.erase(tensor);
  char intact[kGuardBytes];
  fill_with_poison(intact, kGuardBytes);
  permit(start, bytes + kGuardBytes);
  if (std::memcmp(start + bytes, intact, kGuardBytes) != 0) {
    fault("out-of-range write past the end of a tensor of ", bytes, " bytes");
  }
  forbid(start, bytes + kGuardBytes);
}

void misaligned_vector(size_t bytes) { fault("misaligned address in an access of ", bytes, " bytes"); }

void check_device_range(const char* who, const void* start, size_t bytes) {
  const auto* allocation = holding(memory.device, start, bytes);
  if (allocation == nullptr && is_freed_memory(start)) fault("access to freed memory by ", who);
  if (allocation == nullptr ||
      (allocation->second.carved && holding(memory.tensors, start, bytes) == nullptr)) {
    fault("out-of-range access by ", who, ": its ", bytes, " bytes are not within one live device tensor");
  }
  if (allocation->second.device != current_device) fault("access to another GPU's memory by ", who);
}

void check_kernel_pointer(const void* pointer) {
  if (is_freed_memory(pointer)) fault("a kernel's argument points to freed memory");
  const auto* allocation = holding(memory.device, pointer, 0);
  if (allocation == nullptr) return;
  if (allocation->second.device != current_device)
    fault("a kernel's argument points to another GPU's memory");
  if (!allocation->second.carved) return;
  auto tensor = memory.tensors.upper_bound(static_cast<const char*>(pointer));
  if (tensor == memory.tensors.begin() ||
      (--tensor, pointer >= tensor->first + tensor->second.bytes + kGuardBytes))
    fault("a kernel's argument points to no live tensor: it was dropped, or a graph's replay took its place");
}

}  // namespace dlm::emulator
