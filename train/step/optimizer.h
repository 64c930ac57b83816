#pragma once

#include "engine/memory/parameters.h"
#include "ops/adamw/adamw.h"
#include "train/recipe/recipe.h"

namespace dlm {

// Rises linearly over the warm-up, and falls linearly over the last share of the steps. At most 1, and 0
// past the last step, where a profile may run.
double learning_rate_factor(const TrainConfig& config, int64_t step);

// AdamW, or Muon for the blocks' matrices, with the weights' moving average. The network, the table and the
// schedule each have their own learning rate and are each clipped by their own norm: the schedule descends a
// squared loss, on another scale.
class Optimizer {
 public:
  static constexpr int kNorms = 3;

  Optimizer(const Parameters& parameters, const TrainConfig& config);

  // Starts the moments at zero, and the average at the current weights.
  void start();
  // Applies the parameters' gradients, and leaves their squared norms in `squared_norms` [1, kNorms].
  void update(int64_t step, const Tensor& squared_norms);

  const Tensor& first() const { return first_; }
  const Tensor& second() const { return second_; }
  const Tensor& average() const { return average_ ? average_ : parameters_.values(); }

 private:
  void update_group(Group group, const Tensor& squared_norm, const AdamSettings& settings) const;

  const Parameters& parameters_;
  TrainConfig config_;
  Tensor first_, second_;
  Tensor average_;  // absent if train.ema is 0: the weights are then their own average
};

}  // namespace dlm
