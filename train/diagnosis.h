#pragma once

#include "train/trainer.h"

namespace dlm {

// Takes step `number` under watch, and names the first op whose result is not finite, on any rank. Empty if
// this time there is none. The trainer is of no use afterwards.
std::string first_non_finite_op(Trainer& trainer, int64_t number);

// The averaged weights' loss for each token of the run's first few rows, always with the same noise.
double loss_on_first_rows(const Trainer& trainer, const TrainConfig& config, const Corpus& corpus);

// Throws if that loss is clearly above both `inherited_loss` and the untrained weights', or if the weights
// have blown up and learned little. It takes the trainer back to the untrained ones.
void expect_no_divergence(Trainer& trainer, const TrainConfig& config, const Corpus& corpus,
                          double inherited_loss);

}  // namespace dlm
