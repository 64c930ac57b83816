#pragma once

#include <algorithm>
#include <cstddef>

#include "engine/cpu/team_size.h"
#include "engine/host_device.h"
#include "engine/kernel_table.h"

namespace dlm {

// The CPU at one SIMD level. A task computes the same bits on whichever thread runs it, and sums across
// tasks are taken in a fixed order, so no result depends on the thread count.
class Cpu : public HostDevice {
 public:
  static constexpr int64_t kScratchBytes = int64_t{2} << 20;
  enum Sharing {
    kEvenly,    // each thread takes one run of neighbouring tasks, and finds its rows still in its cache
    kOnDemand,  // for tasks of unequal cost
  };

  Cpu(const char* kernels, const DeviceOptions& options);
  std::string description() const override;
  std::string identity() const override;
  bool has_fast_bf16() const override;
  bool takes_packed_weights() const override { return true; }
  // Only fp32 is kept, since rounding to bf16 would make a result depend on whether there was room.
  int64_t spare_bytes(DType kept) const override { return kept == DType::kF32 ? int64_t{256} << 20 : 0; }
  int threads() const { return team_.size(); }  // it may change after any parallel loop
  int most_threads() const { return team_.most(); }

  // Runs body(task) for each task from 0 to count - 1. Does nothing on a shape-only device.
  template <class Body>
  void parallel_for(int64_t count, const Body& body, Sharing sharing = kEvenly) {
    run_tasks(count, sharing, &body, run_task<Body>);
  }

  // Runs body(row) for each row, on several threads if there is enough work to pay for waking them.
  template <class Body>
  void for_rows(int64_t rows, int64_t work_per_row, const Body& body) {
    const int64_t parts = std::min({rows, ceil_div(rows * work_per_row, kWorkPerThread), int64_t{threads()}});
    parallel_for(parts, [&](int64_t part) {
      const int64_t end = rows * (part + 1) / parts;
      for (int64_t row = rows * part / parts; row < end; ++row) body(row);
    });
  }

  // The bytes of one core's data caches, as the system reports them.
  struct Caches {
    int64_t l1, l2;
  };
  static Caches caches();

  // Inside a task: the running thread's number, and kScratchBytes that are its own.
  static int thread();
  std::byte* scratch() const { return static_cast<std::byte*>(scratch_.get()) + thread() * kScratchBytes; }

 private:
  static constexpr int64_t kWorkPerThread = 16384;  // elements
  // Flattened, so that a kernel's lambdas become one loop nest with its operands in registers.
  template <class Body>
  [[gnu::flatten]] static void run_task(const void* body, int64_t task) {
    (*static_cast<const Body*>(body))(task);
  }
  void run_tasks(int64_t count, Sharing sharing, const void* closure, void (*run)(const void*, int64_t));

  TeamSize team_;
  std::shared_ptr<void> scratch_;
};

}  // namespace dlm
