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
  bool stop_gradient = false, as_plaid = false;

  // Ours, and off by default.
  double shared_time = 0, guess_weight = 0, soft_feedback = 0;
  bool soft_input = false, scatter = false;
};

// An example with its groups shifted and a time for each latent. Latent i has rank j = (i + shift) mod S.
struct Noised {
  const NumberedExample* example;
  int shift;
  std::vector<float> times;
  bool self_conditioned = false;
  bool reconstructs = false;  // in training, it pays the reconstruction proxy and not the diffusion term

  // Ours, and often empty: each noisy row's token if it is shown, and the rows that are still latents.
  std::vector<Token> shown;
  std::vector<int> places;

  int size() const { return static_cast<int>(times.size()); }
  int place(int i) const { return places.empty() ? i : places[i]; }
  // Latent i's share of a step's mean. The end tokens that fill a last group are not scored.
  double scored(int i, const Step& step) const {
    return place(i) < example->shape.target ? 1.0 / step.tokens : 0;
  }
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
  void decay_schedule(double rate) const override;
  Measure measure() const override { return Measure::kBound; }
  bool predicts_next_token() const override { return config_.joint_weight > 0; }
  int64_t training_rows(const RowShape& shape) const override {
    return shape.prompt + shape.target + clock_.noisy_rows(shape);
  }
  Tensor clean_conditions() const override { return conditions({}); }

  // All fp32, a row for each latent. `previous` is its last estimate, or zero.
  struct Latents {
    Tensor z, gamma, previous;
    Tensor soft_input;  // ours, and optional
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
  std::optional<SoftInput> soft_input(const Tensor& table) const;
  ScheduleCurve curve() const;  // on the host
  const ClockConfig& config() const { return config_; }
  const Clock& clock() const { return clock_; }
  MaskRule mask_rule() const { return clock_.mask_rule(predicts_next_token()); }

 private:
  struct Forward;
  struct Denoised;
  struct LossWeights;

  Noised lay_out(const NumberedExample& example, const Stream& shifts) const;
  Noised draw_times(const NumberedExample& example, const Step& step) const;
  LossWeights loss_weights(std::span<const Noised> rows, const Step& step) const;
  Batch batch_of(std::span<const Noised> rows, bool next_token) const;
  Tensor first_estimates(std::span<const Noised> rows, const Latents& latents,
                         const std::optional<SoftInput>& soft, const Forward& forward) const;
  Denoised run(std::span<const Noised> rows, const Forward& forward) const;
  Tensor conditions(const Tensor& level) const;

  ClockConfig config_;
  Clock clock_;
  const Tensor &raw_table_, &ends_, &shape_;
  const Tensor* log_unigram_ = nullptr;  // nothing trains it
  Linear latent_in_, previous_in_, level_in_, level_out_;
};

}  // namespace dlm
