#pragma once

#include "engine/memory/parameters.h"
#include "ops/adamw/adamw.h"

namespace dlm {

struct AdamWOptions {
  float beta1 = 0.9f, beta2 = 0.999f, eps = 1e-8f;
  float weight_decay = 0;  // on Group::kMatrices
  float clip = 0;          // the largest norm of the gradient; 0 for none
  float muon = 0;          // above 0, Muon trains the blocks' matrices, at this multiple of the learning rate
  float ema = 0;           // the decay of the weights' moving average; 0 keeps none
};

// AdamW over a model's flat buffers, with the weights' moving average. The parameters must outlive it.
class AdamW {
 public:
  explicit AdamW(const Parameters& parameters, const AdamWOptions& options = {});

  // Starts the moments at zero, and the average at the current weights.
  void start();
  // Applies all the gradients, and zeroes them for the next step.
  void step(float learning_rate);
  // Step `number`, counted from 0, of the groups from `first` to `last`. They are clipped together, by the
  // squared norm that it leaves in `norm` [1, 1].
  void update(int64_t number, Group first, Group last, float learning_rate, const Tensor& norm) const;

  const Tensor& first() const { return first_; }
  const Tensor& second() const { return second_; }
  const Tensor& average() const { return average_ ? average_ : parameters_.values(); }

 private:
  void update_group(Group group, const Tensor& norm, const AdamSettings& settings) const;

  const Parameters& parameters_;
  AdamWOptions options_;
  Tensor first_, second_, average_;
  int64_t steps_ = 0;
};

}  // namespace dlm
