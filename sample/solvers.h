#pragma once

#include "models/smoothie/smoothie.h"
#include "sample/sampler.h"

namespace dlm {

// The keys of the recipe's [sample] table that Smoothie's solvers read.
struct SolverConfig {
  int steps = 100;
  double delta = -1, ddpm_share = 0.4;
  bool feed_back = true;

  // Ours, and off by default: solver_additions.cpp.
  double end_threshold = 0, end_probability = 0, strength = 0, repulsion = 0;
};

// "rebuild", "ddpm", "ddim" or "hybrid". docs/smoothie.md describes them.
std::unique_ptr<Sampler> solver_sampler(const SmoothieModel& model, const SamplerSetup& setup);

// Ours, for small models, which are often unsure. With the default keys it is `model.estimate`, as in the
// paper. Otherwise the end token is decided apart from the others.
using Estimator = std::function<SmoothieModel::Estimate(const Tensor& output, bool decodes)>;
Estimator adjusted_estimator(const SmoothieModel& model, const SolverConfig& config, Token end);

// Ours too. It turns each row of the estimates away from the row that `rivals` names, if any. With the
// default keys it is empty.
using Repulsion = std::function<void(const Tensor& estimates, const RowIndex& rivals)>;
Repulsion repulsion(const SmoothieModel& model, const SolverConfig& config);

}  // namespace dlm
