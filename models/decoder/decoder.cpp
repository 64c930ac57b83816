#include "models/decoder/decoder.h"

#include <numeric>

#include "ops/loss/loss.h"

namespace dlm {

// The last token is only ever predicted, never read.
Segment DecoderModel::teacher_forced(const NumberedExample& example) {
  return {.example = example.number,
          .clean = std::span(example.tokens).first(example.tokens.size() - 1),
          .predictions = example.shape.target,
          .prompt = example.shape.prompt};
}

Tensor DecoderModel::next_token_losses(const Tensor& hidden, Examples examples) const {
  std::vector<Token> targets;
  for (const Example& example : examples)
    targets.insert(targets.end(), example.tokens.begin() + example.shape.prompt, example.tokens.end());
  return cross_entropy(network_.logits(hidden), upload(device_, targets));
}

Tensor DecoderModel::causal_losses(Examples examples, const Pass& pass) const {
  std::vector<Segment> segments;
  for (const NumberedExample& example : examples) segments.push_back(teacher_forced(example));
  const Batch batch = network_.batch_of({}, segments);
  return next_token_losses(network_(network_.embed(batch), clean_conditions(), batch, pass), examples);
}

std::vector<Likelihood> DecoderModel::next_token_likelihoods(Examples examples) const {
  const std::vector<float> losses = read<float>(causal_losses(examples, {}));
  std::vector<Likelihood> results;
  auto next = losses.begin();
  for (const Example& example : examples) {
    results.push_back({.reconstruction = std::accumulate(next, next + example.shape.target, 0.0)});
    next += example.shape.target;
  }
  return results;
}

void DecoderModel::add_mean_loss(const Tensor& total, const Tensor& losses, double weight,
                                 const Step& step) const {
  add_loss(total, losses, upload(device_, std::vector<float>(losses.rows(), weight / step.tokens)));
}

}  // namespace dlm
