#include "models/autoregressive.h"

#include <numeric>

namespace dlm {

Tensor AutoregressiveModel::token_losses(Examples examples, const Pass& pass) const {
  std::vector<Segment> segments;
  for (const NumberedExample& example : examples) segments.push_back(teacher_forced(example));
  const Batch batch = batch_of({}, segments);
  return next_token_losses(network_(network_.embed(batch), {}, batch, pass), examples);
}

void AutoregressiveModel::add_losses(Examples examples, const Step& step, const Tensor& totals) const {
  add_mean_loss(totals.col_range(0, 1), token_losses(examples, {true, step.seed, step.number}), 1, step);
}

std::vector<Likelihood> AutoregressiveModel::likelihoods(Examples examples, uint64_t /*seed*/) const {
  const std::vector<float> losses = read<float>(token_losses(examples, {}));
  std::vector<Likelihood> results;
  auto next = losses.begin();
  for (const Example& example : examples) {
    results.push_back({.reconstruction = std::accumulate(next, next + example.shape.target, 0.0)});
    next += example.shape.target;
  }
  return results;
}

}  // namespace dlm
