#include "engine/host_device.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "engine/memory/limit.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#endif

namespace dlm {

std::shared_ptr<void> HostDevice::allocate(int64_t bytes) {
  constexpr int64_t kHugePage = int64_t{2} << 20;
  // Linux grants memory past a container's limit, and kills the process that uses it.
  static const int64_t limit = container_memory_limit();
  static std::atomic<int64_t> held = 0;
  if (held + bytes > limit) {
    throw OutOfMemory(concat("out of memory: ", (held + bytes) >> 20,
                             " MiB are needed, and the container's limit is ", limit >> 20, " MiB"));
  }
  void* memory = nullptr;
  if (posix_memalign(&memory, kHugePage, bytes) != 0)
    throw OutOfMemory(concat("out of memory: the system refused ", bytes >> 20, " MiB"));
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  held += bytes;
  return {memory, [bytes](void* block) {
            held -= bytes;
            std::free(block);
          }};
}

void HostDevice::upload(void* target, const void* host, int64_t bytes) { std::memcpy(target, host, bytes); }

void HostDevice::download(void* host, const void* source, int64_t bytes) { std::memcpy(host, source, bytes); }

void HostDevice::zero(const View& view) {
  const int64_t row_bytes = view.cols * size_of(view.dtype);
  if (view.stride == view.cols) {
    std::memset(view.data, 0, view.rows * row_bytes);
    return;
  }
  for (int64_t r = 0; r < view.rows; ++r) std::memset(view.row_range(r, 1).data, 0, row_bytes);
}

// Lets AddressSanitizer see tensors, not just the arena around them.
void HostDevice::mark_block(void* block, int64_t bytes, bool live) {
  if (live) {
    ASAN_UNPOISON_MEMORY_REGION(block, bytes);
  } else {
    ASAN_POISON_MEMORY_REGION(block, bytes);
  }
}

}  // namespace dlm
