#pragma once

#include <cstdint>
#include <map>

namespace dlm::emulator {

// What a stream can hold. A note is the emulator's own, or an event's, and no node of a graph.
enum class Kind { kNote, kKernel, kBlas, kMemset, kUpload, kRead, kCopy, kSum };

// Counts of the runtime's calls, printed at exit under DLM_EMULATE_STATISTICS=1.
struct Statistics {
  std::map<Kind, int64_t> queued;    // by the host, one call each
  std::map<Kind, int64_t> replayed;  // by launches of graphs
  int64_t captures = 0, graph_launches = 0;
  int64_t blocking_reads = 0;  // waits for a copy to the host
  int64_t stalls = 0;          // waits that left the device with nothing to do
  int64_t device_allocations = 0, pinned_allocations = 0;
  int64_t bank_conflicts = 0;  // ldmatrix tiles whose rows share banks
};
Statistics& statistics();

}  // namespace dlm::emulator
