#include "models/baselines/autoregressive.h"

namespace dlm {

void AutoregressiveModel::add_losses(Examples examples, const Step& step, const Tensor& totals) const {
  add_mean_loss(totals.col_range(0, 1), causal_losses(examples, {true, step.seed, step.number}), 1, step);
}

std::vector<Likelihood> AutoregressiveModel::likelihoods(Examples examples, uint64_t /*seed*/) const {
  return next_token_likelihoods(examples);
}

}  // namespace dlm
