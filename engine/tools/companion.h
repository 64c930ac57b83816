#pragma once

#include <functional>
#include <map>

#include "engine/kernel_table.h"

namespace dlm {

// For a port in the making. While one lives, the CPU stands in for the kernels that a device lacks, or runs
// beside those that it has. Either way every operand is copied to the host, which is slow.
class CpuCompanion {
 public:
  struct Options {
    // If given, a missing kernel runs on the CPU, and this hears of each such call.
    std::function<void(const Device& device, const char* op)> on_fallback;
    bool compare = false;  // throw at the first op whose results are not the CPU's
    double tolerance = 0;  // 0: by the op's precision
  };

  explicit CpuCompanion(Options options);
  CpuCompanion(const CpuCompanion&) = delete;
  CpuCompanion& operator=(const CpuCompanion&) = delete;
  ~CpuCompanion();

  // The calls of each op that were compared, and found to agree.
  const std::map<std::string, int64_t>& agreed() const { return agreed_; }
  double worst_error() const { return worst_error_; }

  // For the engine. `kernel` is the device's own, or null.
  static CpuCompanion* of(const Device& device);
  // Fills a new block with NaNs: it will be copied whole, and a kernel must not depend on what it held.
  static void poison(Device& device, void* block, int64_t bytes);
  void run(const KernelTable& table, KernelTable::Kernel kernel, Device& device, const char* name,
           const void* op);

 private:
  Options options_;
  std::unique_ptr<Device> cpu_;
  std::map<std::string, int64_t> agreed_;
  double worst_error_ = 0;
};

[[noreturn]] void throw_missing_kernel(const Device& device, const char* op);

}  // namespace dlm
