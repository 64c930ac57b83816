#pragma once

#include "engine/tools/profiler.h"
#include "ops/check/cases.h"

namespace dlm {

// The element that is furthest from its expected value, as a share of what is allowed.
struct Worst {
  std::string tensor;  // a gradient is "d" and its operand's name
  int64_t row = 0, col = 0;
  double got = 0, expected = 0;
  double error = 0;  // |got - expected| / (|expected| + the expected tensor's RMS)
  double allowed = 0;

  bool passes() const { return error <= allowed; }
};

// Results and gradients against the reference device's. Runs twice: gradients are first overwritten, then
// added to.
Worst compare_with_reference(const Case& test, Device& device, DType compute);

// The reference's gradients against central differences of its forward pass, along random directions.
Worst compare_with_differences(const Case& test);

struct Passes {
  bool forward = true, backward = true;
};

// Runs the case once, with each kernel of these passes repeated as `repeats` says.
Profiler time_case(const Case& test, Device& device, DType compute, const Profiler::Repeats& repeats,
                   Passes timed = {});

}  // namespace dlm
