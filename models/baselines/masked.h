#pragma once

#include "models/clock/clocks.h"
#include "models/decoder/decoder.h"

namespace dlm {

// The recipe's [masked] table.
struct MaskedConfig {
  int block = 16;
  double least_rate = 0.001, most_rate = 1;
  bool weighted = true, as_authors = false;

  // Ours, not the papers'.
  bool by_count = false;
  double joint_weight = 0;

  bool is_clipped() const { return least_rate > MaskedConfig().least_rate || most_rate < 1; }
};

// BD3LM (Arriola et al., 2025): block after block, tokens are masked with probability t and predicted from
// the rest of their block and the clean blocks before it. MDLM (Sahoo et al., 2024) is the case of one block.
//   -log p(x) ≤ Σ_blocks E_t[ Σ_masked cross-entropy / t ]
// The network is told no time, and the mask is a vector of its own, so it can never be predicted.
class MaskedModel : public DecoderModel {
 public:
  // A block clock makes it BD3LM, and a full one MDLM.
  MaskedModel(Device& device, const ModelConfig& config, const TextShape& text, Clock::Kind kind);

  void add_losses(Examples examples, const Step& step, const Tensor& totals) const override;
  std::vector<std::string> loss_terms() const override;
  std::vector<Likelihood> likelihoods(Examples examples, uint64_t seed) const override;
  Measure measure() const override { return Measure::kBound; }
  bool predicts_next_token() const override { return config_.joint_weight > 0; }
  int64_t training_rows(const RowShape& shape) const override {
    const int shift = lead(shape.prompt);
    return clock_.clean_rows(shape, shift) + shift + clock_.noisy_rows(shape, shift);
  }

  // One forward pass: the logits of the predicting rows, and then of the masked ones. A test puts the exact
  // posterior in its place.
  virtual Logits unmask(const Batch& batch, const Pass& pass) const;

  // How many of a text's first tokens lie in the block that goes on from them. They are noisy rows that are
  // never masked.
  int lead(int tokens) const {
    return config_.as_authors && !text_.conditional ? tokens % clock_.window() : 0;
  }
  const Clock& clock() const { return clock_; }
  MaskRule mask_rule() const { return clock_.mask_rule(predicts_next_token()); }

 private:
  struct Masked;

  Tensor condition() const;
  Masked lay_out(const NumberedExample& example) const;
  void draw_masks(Masked& row, const Step& step) const;
  // The cross-entropy of every target token from the clean rows, if `next_token`, and then of every mask.
  Tensor losses_of(const std::vector<Masked>& rows, const Pass& pass, bool next_token) const;

  MaskedConfig config_;
  Clock clock_;
  const Tensor& mask_;
  Linear level_in_, level_out_;  // these three only with adaLN
  Tensor time_zero_;
};

}  // namespace dlm
