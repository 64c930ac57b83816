#pragma once

#include "engine/device.h"
#include "engine/tools/profiler.h"

// The roofline (Williams et al., 2009): an op takes at least its FLOPs over the peak rate, and at least its
// bytes over the bandwidth of the nearest memory that can hold them.
namespace dlm {

// A rate is 0 where the device has no kernel with which to measure it.
struct Peaks {
  struct Bandwidth {
    int64_t bytes;  // read and written by one copy
    double bytes_per_second;
  };

  double fp32 = 0, bf16 = 0;          // FLOP/s; bf16 only where the device multiplies it directly
  std::vector<Bandwidth> bandwidths;  // from the caches out to main memory

  bool known() const { return fp32 > 0 && !bandwidths.empty(); }
  double flops_per_second(DType arithmetic) const {
    return arithmetic == DType::kBf16 && bf16 > 0 ? bf16 : fp32;
  }
  double bytes_per_second(double bytes) const;
};

// It takes a second, so a process measures each device once, unless it asks `again`.
Peaks measure_peaks(Device& device, bool again = false);

// Returns a function that pushes everything out of the device's caches.
std::function<void()> cache_evictor(Device& device);

// A line of a profile. Without peaks, or for an op that has no description, `roof_seconds` is 0.
struct OpRow {
  std::string op, shapes;
  double calls = 0, seconds = 0, flops = 0, bytes = 0;
  double roof_seconds = 0;
  double compute_seconds = 0;  // the part of that in which FLOPs, not bytes, were the limit

  const char* limit() const { return compute_seconds > roof_seconds / 2 ? "FLOPs" : "bytes"; }
};

// The slowest first, each divided by `steps`.
std::vector<OpRow> op_rows(const Profiler& profiler, const Peaks& peaks, int64_t steps, bool by_shape);

// Two optional kernels, which do nothing but reach a peak. On a device without them, a large matmul and the
// copy op stand in.
struct MultiplyAdds {
  static constexpr const char* kName = "peak_multiply_adds";
  DType arithmetic;
  int64_t rounds;
  double* flops;  // on the host: receives how many that was
};

struct StreamCopy {
  static constexpr const char* kName = "peak_copy";
  In x;  // dense fp32
  Out y;
  int64_t rounds;
};

}  // namespace dlm
