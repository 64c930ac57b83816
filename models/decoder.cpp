#include "models/decoder.h"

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

void DecoderModel::add_mean_loss(const Tensor& total, const Tensor& losses, double weight,
                                 const Step& step) const {
  add_loss(total, losses, upload(device_, std::vector<float>(losses.rows(), weight / step.tokens)));
}

}  // namespace dlm
