#pragma once

#include "models/decoder.h"
#include "ops/bound/bound.h"
#include "ops/schedule/schedule.h"

namespace dlm {

// ClockDLM (Schiff et al., Clock Diffusion): each position has its own noise time, and a sliding window of S
// latents is denoised beside the clean prefix. docs/clock.md has the equations and our choices.
class ClockModel : public DecoderModel {
 public:
  ClockModel(Device& device, const ModelConfig& config, const TextShape& text);

  void add_losses(Examples examples, const Step& step, const Tensor& totals) const override;
  std::vector<std::string> loss_terms() const override;
  std::vector<Likelihood> likelihoods(Examples examples, uint64_t seed) const override;
  Measure measure() const override { return Measure::kBound; }
  bool predicts_next_token() const { return config_.joint_weight > 0; }
  int64_t training_rows(const RowShape& shape) const override { return shape.prompt + 2 * shape.target; }
  Tensor clean_conditions() const override { return conditions({}); }

  // All fp32, a row for each latent. `previous` is its last estimate, or zero.
  struct Latents {
    Tensor z, gamma, previous;
  };
  struct Output {
    Tensor next_token_hidden;
    Logits logits;  // of x_θ, with the prior
  };
  // One forward pass. `table` is E.
  Output denoise(const Batch& batch, const Latents& latents, const Tensor& table, const Pass& pass,
                 float prior_weight = 1) const;

  Tensor table() const;         // E, with unit rows
  ScheduleCurve curve() const;  // on the host
  const ClockConfig& config() const { return config_; }
  MaskRule mask_rule() const { return {1, config_.window}; }

 private:
  struct Noised;
  struct Forward;
  struct Denoised;

  Noised lay_out(const NumberedExample& example, const Stream& shifts) const;
  Denoised run(const std::vector<Noised>& rows, const Forward& forward, const Tensor& previous) const;
  Denoised run_self_conditioned(const std::vector<Noised>& rows, const Forward& forward) const;
  Tensor conditions(const Tensor& level) const;

  ClockConfig config_;
  const Tensor &raw_table_, &ends_, &shape_;
  Linear latent_in_, previous_in_, level_in_, level_out_;
};

}  // namespace dlm
