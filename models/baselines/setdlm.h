#pragma once

#include "models/decoder/decoder.h"

namespace dlm {

// The recipe's [setdlm] table.
struct SetConfig {
  int window = 64;
};

// SW-SetDLM (kuleshov-group/setdlms): next-token prediction in a random order σ that is nearly left to right.
//   -log p(x) ≤ E_σ[ Σ_i -log p(x_σ(i) | x_σ(<i)) ]
// Rows are laid out in that order, each with its own position, so the mask is that of blocks of one token: a
// mask sees the clean rows before its turn, and itself.
class SetModel : public DecoderModel {
 public:
  static constexpr MaskRule kMaskRule{1, 1};

  SetModel(Device& device, const ModelConfig& config, const TextShape& text);

  void add_losses(Examples examples, const Step& step, const Tensor& totals) const override;
  std::vector<std::string> loss_terms() const override { return {"masked"}; }
  std::vector<Likelihood> likelihoods(Examples examples, uint64_t seed) const override;
  Measure measure() const override { return Measure::kBound; }
  int64_t training_rows(const RowShape& shape) const override { return shape.prompt + 2 * shape.target; }

  // One forward pass: the logits of the masked rows. A test puts the exact posterior in its place.
  virtual Logits unmask(const Batch& batch, const Pass& pass) const;

  int window() const { return window_; }  // W
  double exponent() const;  // k: at its own time u, a token is masked with probability 1 - (1 - u)^k
  // Tokens are revealed in the order of position + W·U^(1/k). With W up to 2 that is left to right.
  double turn(const Stream& stream, int32_t example, int position) const;

 private:
  // Each example's cross-entropies, one for each token of its order.
  Tensor losses_of(Examples examples, const Stream& stream, const Pass& pass, std::vector<int>& counts) const;
  std::vector<int32_t> order_of(const NumberedExample& example, const Stream& stream) const;

  int window_;
  const Tensor& mask_;
};

}  // namespace dlm
