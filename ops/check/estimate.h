#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "engine/tools/tally.h"

// A roofline estimate from counted work. Its rates are assumed, not measured: see docs/cost-model.md.
namespace dlm {

// The defaults are for an H100 SXM.
struct Rates {
  const char* name = "H100 SXM";
  double bf16 = 989e12, tf32 = 495e12, fp32 = 67e12;  // peaks, in FLOP/s
  double products = 0.65, attention = 0.22;           // shares of the peak
  double bytes = 0.75 * 3.35e12, instructions = 20e12;
  double gap = 2e-6;  // on the device, for each launch
  double host_launch = 4e-6, host_library_call = 6e-6, host_upload = 4e-6, host_read = 10e-6,
         host_replay = 10e-6;
  int gpus_in_node = 8;
  double within_node = 400e9, between_nodes = 200e9;  // bytes a second, round a ring of GPUs
};

struct Estimate {
  // One kind of an op's work. Its seconds leave out the gaps.
  struct Row {
    std::string op;
    Work::Kind kind;
    int64_t launches = 0, memsets = 0;
    double flops = 0, bytes = 0, seconds = 0;
  };

  std::vector<Row> rows;  // the slowest first
  int64_t kernels = 0, library_calls = 0, memsets = 0, uploads = 0, reads = 0, replays = 0;
  double row_bytes = 0, model_flops = 0;
  double gap_seconds = 0, device_seconds = 0, host_seconds = 0;
  double peak = 0;  // FLOP/s, in the products' type

  double seconds() const { return std::max(device_seconds, host_seconds); }
  double utilisation() const { return model_flops / peak / seconds(); }
};

Estimate estimate(const Tally::Counts& counts, bool tf32, const Rates& rates = {});

}  // namespace dlm
