#pragma once

#include "ops/check/estimate.h"
#include "train/workload.h"

// The real host code of a step or of a sampler, run on shapes alone. See docs/cost-model.md.
namespace dlm {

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
