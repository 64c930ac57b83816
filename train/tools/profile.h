#pragma once

#include "ops/check/check.h"
#include "ops/check/roofline.h"
#include "train/run/plan.h"
#include "train/tools/workload.h"

// Where the time and the memory of a step, or of one op, go. See docs/profiling.md.
namespace dlm {

struct ProfileOptions {
  int64_t repeats = 0;  // 0: as many as take about `seconds`
  bool peaks = true;
  size_t most_events = 0;
  double seconds = 1;
};

// Every figure is for one step. A sampling step writes one batch of texts.
struct Profile {
  std::string device, precision, workload;
  int64_t repeats = 0;
  double tokens = 0;
  double seconds = 0;          // with no profiler
  double outside_seconds = 0;  // under the profiler, in no op: the host's work, copies and zeroing
  Peaks peaks;
  std::vector<OpRow> ops, shapes;                       // the same calls, by op and by op and shapes
  std::vector<std::pair<std::string, int64_t>> memory;  // bytes by owner at the peak, the largest first
  int64_t peak_bytes = 0;
  std::vector<Profiler::Event> events;  // of every repeat; a step's own is called "step"
};

Profile profile_training(const Workload& workload, const DeviceChoice& choice,
                         const ProfileOptions& options = {});
Profile profile_sampling(const Workload& workload, int batch, const DeviceChoice& choice,
                         const ProfileOptions& options = {});

struct OpTrial {
  Sizes sizes;
  std::string precision = "auto";
  Passes passes;
  bool cold = false;
};

Profile profile_op(const OpCases& op, OpTrial trial, const DeviceChoice& choice,
                   const ProfileOptions& options = {});

}  // namespace dlm
