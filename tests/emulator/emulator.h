#pragma once

// A CUDA emulator: kernels compiled by the host compiler run one fiber a thread, behind stand-ins for the
// runtime and cuBLAS that take the least forgiving reading of their manuals. docs/emulator.md is the guide.

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

#include "engine/error.h"

namespace dlm::emulator {

struct EmulatedGpu {
  int number;           // on the machine, whatever this process is shown
  int capability;       // 75 for sm_75
  size_t shared_limit;  // the most shared memory that a block may ask for
};

// Read once from the environment.
struct Settings {
  std::vector<EmulatedGpu> gpus;  // DLM_EMULATE_GPUS and DLM_EMULATE_SM, less what CUDA_VISIBLE_DEVICES hides
  bool reverse;          // DLM_EMULATE_ORDER=reverse: blocks, warps and lanes run from the last to the first
  size_t memory;         // DLM_EMULATE_MEMORY_MIB
  bool launch_blocking;  // CUDA_LAUNCH_BLOCKING=1: work runs as soon as it is queued
  bool statistics;       // DLM_EMULATE_STATISTICS=1: print the counts of calls at exit
};
const Settings& settings();

// As cudaSetDevice chose it. Every new thread starts on the first.
inline thread_local int current_device = 0;
inline const EmulatedGpu& current_gpu() { return settings().gpus.at(current_device); }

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
