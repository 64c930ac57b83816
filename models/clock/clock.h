#pragma once

#include <optional>

#include "models/additions/next_token_start.h"
#include "models/clock/clocks.h"
#include "models/decoder/decoder.h"
#include "ops/bound/bound.h"
#include "ops/schedule/schedule.h"

namespace dlm {

// The recipe's [clock] table. The defaults are the paper's.
struct ClockConfig {
  std::string kind = "sliding";
  int window = 16, latent = 16, level_features = 256;
  double gamma0 = -3, gamma1 = 6;
  double reconstruction_share = 0.125, self_conditioning = 0.25, joint_weight = 0;
  int prior_warmup = 5000;
  bool stop_gradient = false;

  // Ours, and off by default.
  double shared_time = 0, guess_weight = 0;
  bool soft_input = false;
};

// Clock Diffusion (Schiff et al., arXiv:2610.00894, whose numbers the comments cite): each position has its
// own noise time, and a window of latents is denoised beside the clean prefix. Its clock makes it ClockDLM,
// B-ClockDLM or RePlaid. docs/clock.md has the equations and our choices.
class ClockModel : public DecoderModel {
 public:
  ClockModel(Device& device, const ModelConfig& config, const TextShape& text);

  void add_losses(Examples examples, const Step& step, const Tensor& totals) const override;
  std::vector<std::string> loss_terms() const override;
  std::vector<Likelihood> likelihoods(Examples examples, uint64_t seed) const override;
  Measure measure() const override { return Measure::kBound; }
  bool predicts_next_token() const override { return config_.joint_weight > 0; }
  int64_t training_rows(const RowShape& shape) const override {
    return shape.prompt + shape.target + clock_.noisy_rows(shape);
  }
  Tensor clean_conditions() const override { return conditions({}); }

  // All fp32, a row for each latent. `previous` is its last estimate, or zero.
  struct Latents {
    Tensor z, gamma, previous;
    std::optional<SoftInput> soft_input;  // the model's
    Tensor known_soft_input;              // its result, if the caller has that
  };
  struct Output {
    Tensor hidden;  // of the predicting rows, and then of the latents
    Logits logits;  // of x_θ, with the prior
  };
  // One forward pass, of a batch that may have no latents. `table` is E. A test puts the exact posterior in
  // its place.
  virtual Output denoise(const Batch& batch, const Latents& latents, const Tensor& table, const Pass& pass,
                         float prior_weight) const;

  // For a sampler, whose latents take few noise levels: row 0 is the clean tokens', and row 1 + i is
  // gammas[i]'s.
  Modulations modulations_at(const std::vector<float>& gammas) const;

  Tensor table() const;  // E, with unit rows
  std::optional<SoftInput> soft_input() const;
  ScheduleCurve curve() const;  // on the host
  const ClockConfig& config() const { return config_; }
  const Clock& clock() const { return clock_; }
  MaskRule mask_rule() const { return clock_.mask_rule(predicts_next_token()); }

 private:
  struct Noised;
  struct Forward;
  struct Denoised;

  Noised lay_out(const NumberedExample& example, const Stream& shifts) const;
  Denoised run(const std::vector<Noised>& rows, const Forward& forward, const Tensor& previous) const;
  Denoised run_self_conditioned(const std::vector<Noised>& rows, const Forward& forward) const;
  void draw_times(std::span<float> group, const Stream& times, int32_t example, int index) const;
  Tensor conditions(const Tensor& level) const;

  ClockConfig config_;
  Clock clock_;
  const Tensor &raw_table_, &ends_, &shape_;
  const Tensor* log_unigram_ = nullptr;  // nothing trains it
  Linear latent_in_, previous_in_, level_in_, level_out_;
};

}  // namespace dlm
