#pragma once

namespace dlm {

// The keys of the recipe's [sample] table that Smoothie's solvers read.
struct SolverConfig {
  int steps = 100;
  double delta = -1, ddpm_share = 0.4, end_threshold = 0, end_probability = 0, strength = 0;
  bool feed_back = true;
};

}  // namespace dlm
