#pragma once

#include "ops/check/estimate.h"
#include "train/run/plan.h"
#include "train/tools/workload.h"

namespace dlm {

// What a whole run will take, from a few steps on shapes alone. See docs/renting.md.

// A figure that cannot be known is NaN.
struct Forecast {
  int64_t ranks = 1, micro_batches = 1;  // the latter of the busiest rank, in one step
  double steps = NAN, tokens = NAN, flops = NAN;
  double step_seconds = NAN;  // by the cost model, which knows only GPUs
  double sum_seconds = 0;     // of those, spent waiting for the ranks' sum of gradients
  int64_t disk_bytes = 0;     // of the finished folder
  int64_t checkpoint_bytes = 0;

  double seconds() const { return steps * step_seconds; }
};

struct ForecastOptions {
  std::string device;
  int ranks = 1;
  std::optional<double> minutes;  // in place of the recipe's steps
  bool stands_in = false;  // for a GPU: each of its ops is taken for one launch that does the formula's work
};

// Throws if that many ranks cannot share a step.
Forecast forecast(const Workload& workload, const MemoryPlan& plan, const ForecastOptions& options);

// The real host code of a step or of a sampler, run on shapes alone. See docs/cost-model.md.

struct DryRun {
  std::string workload, precision;
  int64_t sequences = 0, peak_bytes = 0;
  Estimate estimate;
};

// The run's second step: the first also prepares what later ones keep.
DryRun count_training(const Workload& workload, const std::string& device);
// The call halfway through a batch of texts that never end.
DryRun count_sampling(const Workload& workload, int batch, const std::string& device);

}  // namespace dlm
