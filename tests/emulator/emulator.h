#pragma once

// A CUDA emulator: kernels compiled by the host compiler run one fiber a thread, behind stand-ins for the
// runtime and cuBLAS that take the least forgiving reading of their manuals. docs/cuda.md is the guide.

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "engine/error.h"

namespace dlm::emulator {

// Read once from the environment.
struct Settings {
  int capability;        // DLM_EMULATE_SM: 75, 80, 86, 89, 90 (the default), 100 or 120
  size_t shared_limit;   // the most shared memory that a block of this capability may ask for
  bool reverse;          // DLM_EMULATE_ORDER=reverse: blocks, warps and lanes run from the last to the first
  size_t memory;         // DLM_EMULATE_MEMORY_MIB
  int gpus;              // DLM_EMULATE_GPUS: 1 to 8. A process uses one of them
  bool launch_blocking;  // CUDA_LAUNCH_BLOCKING=1: work runs as soon as it is queued
  bool statistics;       // DLM_EMULATE_STATISTICS=1: count launches and waits, and print them at exit
};
const Settings& settings();

// The innermost NVTX range that was open when the running work was queued: the op's name.
std::string& running_range();

void report(const std::string& message);

// Something that is undefined on a GPU. Aborts, so that a debugger stops on the spot.
template <class... Parts>
[[noreturn]] void fault(const Parts&... parts) {
  report(concat(parts...));
  std::abort();
}

struct Launch;

// Hears of each kernel's memory accesses. Only the program of `make cuda-counts` has one.
class AccessWatcher {
 public:
  virtual ~AccessWatcher() = default;
  virtual void begin_kernel(const void* kernel, const Launch& launch) = 0;
  virtual void end_kernel() = 0;
  // By the running thread. `site` is a place in its code.
  virtual void access(const void* site, const void* address, size_t bytes, bool is_store) = 0;
  // Every lane of the running warp has gone as far as it can alone.
  virtual void lanes_met() = 0;
};
inline AccessWatcher* watcher = nullptr;

// What undefined memory holds: a NaN as fp32 and as two bf16, and a wild index as an integer.
constexpr uint32_t kPoison = 0x7FE57FE5;
void fill_with_poison(void* start, size_t bytes);

}  // namespace dlm::emulator
