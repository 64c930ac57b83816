#pragma once

#include "models/decoder/decoder.h"

namespace dlm {

// The baseline: -log p(x) = Σ -log p(x_ℓ | x_<ℓ), on the same network with no adaLN.
class AutoregressiveModel : public DecoderModel {
 public:
  AutoregressiveModel(Device& device, const ModelConfig& config, const TextShape& text)
      : DecoderModel(device, unshifted(config.network), text, 0, 0) {}

  void add_losses(Examples examples, const Step& step, const Tensor& totals) const override;
  std::vector<std::string> loss_terms() const override { return {"next_token"}; }
  std::vector<Likelihood> likelihoods(Examples examples, uint64_t seed) const override;
  Measure measure() const override { return Measure::kExact; }
  bool predicts_next_token() const override { return true; }
  int64_t training_rows(const RowShape& shape) const override { return shape.prompt + shape.target; }
};

}  // namespace dlm
