#pragma once

#include "train/run/plan.h"
#include "train/tools/workload.h"

// Every op of one micro-batch, forward and backward, with its tensors. See docs/step.md.
namespace dlm {

struct TracedTensor {
  std::string role;  // in its op, such as "dy"
  std::string name;  // in a saved trace
  int64_t rows, cols;
  DType dtype;
  double rms;
};

struct TracedOp {
  std::string op, place;
  bool is_backward = false;
  bool is_paused = false;        // it ran with the tape paused, so no gradient passes through it
  int64_t forward = 0;           // of a backward op: the number of the op that recorded it, from 1
  std::string equation, source;  // the latter is the header with its contract
  std::vector<TracedTensor> inputs, outputs;
};

struct Trace {
  std::string device, precision;
  int64_t step = 0;  // from 0
  std::vector<TracedOp> ops;
  std::vector<std::pair<std::string, double>> losses;
  std::vector<std::pair<TracedTensor, TracedTensor>> parameters;  // each with its gradient
  std::string safetensors;                                        // every tensor, if that was asked for
};

// The step that the workload's weights would take next, with its whole batch in one pass.
Trace trace_step(const Workload& workload, const DeviceChoice& choice, bool keeps_tensors);

// Whether these bytes are a trace's `safetensors`.
bool holds_trace(std::string_view bytes);

}  // namespace dlm
