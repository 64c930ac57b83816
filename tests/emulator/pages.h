#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>

namespace dlm::emulator {

inline size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

// Zeroed pages that cost nothing until they are touched, or null. They may replace those at `place`.
inline char* map_pages(size_t bytes, int protection, void* place = nullptr) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place != nullptr ? MAP_FIXED : 0);
  void* start = mmap(place, bytes, protection, flags, -1, 0);
  return start == MAP_FAILED ? nullptr : static_cast<char*>(start);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace dlm::emulator
