#pragma once

#include "ops/adamw/optimizer.h"
#include "train/recipe/recipe.h"

namespace dlm {

// Rises linearly over the warm-up, and falls linearly over the last share of the steps. At most 1, and 0
// past the last step, where a profile may run.
double learning_rate_factor(const TrainConfig& config, int64_t step);

// AdamW as a recipe sets it. The network, the table and the schedule each have their own learning rate and
// are each clipped by their own norm: the schedule descends a squared loss, on another scale.
class Optimizer : public AdamW {
 public:
  static constexpr int kNorms = 3;

  Optimizer(const Parameters& parameters, const TrainConfig& config);

  // Applies the parameters' gradients, and leaves their squared norms in `squared_norms` [1, kNorms].
  void update(int64_t number, const Tensor& squared_norms) const;

 private:
  TrainConfig config_;
};

}  // namespace dlm
