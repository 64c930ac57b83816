#pragma once

#include "models/decoder/transformer.h"
#include "models/model.h"

namespace dlm {

// Token i of an example's target, which is filled on the right with its last.
inline Token filled_token(const Example& example, int i) {
  return example.tokens[example.shape.prompt + std::min(i, example.shape.target - 1)];
}

// A method that writes from left to right, on one transformer with a KV cache of the committed tokens.
class DecoderModel : public Model {
 public:
  // The adaLN input of a batch with no noisy rows. Absent without adaLN.
  virtual Tensor clean_conditions() const { return {}; }
  virtual bool predicts_next_token() const { return false; }
  // -log p(target | prompt), exactly, of a model that was trained to predict the next token.
  std::vector<Likelihood> next_token_likelihoods(Examples examples) const;
  const Transformer& network() const { return network_; }

 protected:
  // `overhang` is how far past the context a sequence's positions may reach.
  DecoderModel(Device& device, const NetworkConfig& config, const TextShape& text, int overhang,
               int condition)
      : Model(device, text),
        network_(parameters_, device, config, text.vocabulary, text.context + overhang, condition,
                 text.conditional) {}

  // For a method that has no use for model.shifted.
  static NetworkConfig unshifted(NetworkConfig network) {
    network.shifted = false;
    return network;
  }

  // Next-token prediction on an example's target, given hidden rows from segments made by `teacher_forced`.
  static Segment teacher_forced(const NumberedExample& example);
  Tensor next_token_losses(const Tensor& hidden, Examples examples) const;
  Tensor causal_losses(Examples examples, const Pass& pass) const;  // the same, with a pass of its own
  void add_mean_loss(const Tensor& total, const Tensor& losses, double weight, const Step& step) const;

  Transformer network_;
};

}  // namespace dlm
