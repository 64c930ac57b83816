#include "models/clock/clock.h"

#include <algorithm>
#include <numeric>

#include "engine/tape.h"
#include "models/clock/stopped_rows.h"
#include "ops/copy/copy.h"
#include "ops/latent/latent.h"
#include "ops/loss/loss.h"
#include "ops/noise/noise.h"
#include "ops/norm/norm.h"

namespace dlm {
namespace {

enum Term { kDiffusion, kReconstruction, kPrior, kNextToken };

int condition_width(const NetworkConfig& config) { return config.is_dit() ? config.condition : 0; }

// Units as wide as the gaps between them, which sum to a nearly straight line.
std::vector<float> straight_schedule() {
  constexpr int kUnits = ScheduleCurve::kUnits;
  std::vector<float> shape(ScheduleCurve::kShapeCount);
  std::fill_n(shape.begin() + kUnits, kUnits, std::log(2.f * kUnits));
  return shape;
}

}  // namespace

// An example with its groups shifted and a time for each latent. Latent i has rank j = (i + shift) mod S.
struct ClockModel::Noised {
  const NumberedExample* example;
  int shift;
  std::vector<float> times;
  bool self_conditioned = true;

  int size() const { return static_cast<int>(times.size()); }
};

struct ClockModel::Forward {
  Tensor table;
  std::optional<SoftInput> soft_input;
  Stream noise;
  Pass pass;
  float prior_weight = 1;
  bool next_token = false;
  StoppedRows stopped;  // of the latents
};

struct ClockModel::Denoised {
  NoiseLevels levels;
  Tensor e;
  Prediction prediction;
  Tensor next_token_hidden;
};

ClockModel::ClockModel(Device& device, const ModelConfig& config, const TextShape& text)
    : DecoderModel(device, config.network, text, config.own.of<ClockConfig>().window,
                   condition_width(config.network)),
      config_(config.own.of<ClockConfig>()),
      clock_(Clock::kind_named(config_.kind), config_.window, text),
      raw_table_(parameters_.declare("table", text.vocabulary, config_.latent, Group::kTable,
                                     {0, std::sqrt(3.f / config_.latent)})),
      ends_(parameters_.declare(
          "schedule.ends", 1, 2, Group::kSchedule,
          {.values = {static_cast<float>(config_.gamma0), static_cast<float>(config_.gamma1)}})),
      shape_(parameters_.declare("schedule.shape", 3, ScheduleCurve::kUnits, Group::kSchedule,
                                 {.values = straight_schedule()})) {
  const int width = config.network.width, condition = condition_width(config.network),
            features = config_.level_features;
  // Beside a soft input, whatever else a noisy row reads starts at zero.
  const auto spread = [&](int in) { return config_.soft_input ? 0 : Linear::usual_spread(in); };
  latent_in_ = {parameters_, "latent_in", config_.latent, width, spread(config_.latent), true};
  previous_in_ = {parameters_, "previous_in", config_.latent, width, 0, false};
  if (condition > 0) {
    level_in_ = {parameters_, "level_in", features, condition, Linear::usual_spread(features), true};
    level_out_ = {parameters_, "level_out", condition, condition, Linear::usual_spread(condition), true};
  } else {
    level_in_ = {parameters_, "level_in", features, width, spread(features), false};
  }
  if (config_.soft_input)
    log_unigram_ = &parameters_.declare("unigram.bias", 1, text.vocabulary, Group::kVectors, {});
}

std::optional<SoftInput> ClockModel::soft_input() const {
  if (log_unigram_ == nullptr) return std::nullopt;
  return SoftInput(network_.embeddings(), *log_unigram_);
}

Tensor ClockModel::table() const { return normalize_rows(raw_table_); }

ScheduleCurve ClockModel::curve() const { return {read<float>(ends_).data(), read<float>(shape_).data()}; }

// The clean tokens' condition, which reads zeros, and then each latent's.
Tensor ClockModel::conditions(const Tensor& level) const {
  if (level_out_.weight == nullptr) return {};
  std::vector<int32_t> rows(1 + level.rows());
  std::iota(rows.begin(), rows.end(), -1);
  const Tensor features = level ? take_rows(level, RowIndex(device_, rows))
                                : zeros(device_, 1, config_.level_features, parameters_.compute_type());
  return level_out_(level_in_(features, {.activation = Activation::kSilu}),
                    {.activation = Activation::kSilu});
}

Modulations ClockModel::modulations_at(const std::vector<float>& gammas) const {
  const Tensor level =
      latent_inputs(zeros(device_, std::ssize(gammas), config_.latent), upload(device_, gammas),
                    config_.level_features, 1, parameters_.compute_type())
          .level;
  return network_.modulations(conditions(level));
}

// x_θ: the network's logits, plus the analytic prior of Eqs. 31 and 32.
ClockModel::Output ClockModel::denoise(const Batch& batch, const Latents& latents, const Tensor& table,
                                       const Pass& pass, float prior_weight) const {
  const auto adaln = [&](const Tensor& level) {
    return pass.modulations != nullptr ? Tensor() : conditions(level);
  };
  if (!latents.z) return {network_(network_.embed(batch), adaln({}), batch, pass), network_.logits({})};
  const DType compute = parameters_.compute_type();
  const LatentInputs inputs =
      latent_inputs(latents.z, latents.gamma, config_.level_features, prior_weight, compute);
  Tensor noisy = latents.known_soft_input;
  if (!noisy && latents.soft_input) noisy = (*latents.soft_input)(inputs.query, table);
  noisy = latent_in_(inputs.scaled, {.residual = noisy, .fp32 = true});
  noisy = previous_in_(cast(latents.previous, compute, std::sqrt(static_cast<float>(config_.latent))),
                       {.residual = noisy});
  if (level_out_.weight == nullptr) noisy = level_in_(inputs.level, {.residual = noisy});
  Tensor x = add_rows(network_.embed(batch), noisy, batch.latents);
  noisy = {};
  const Tensor hidden = network_(std::move(x), adaln(inputs.level), batch, pass);

  Output output{hidden, network_.logits(hidden.row_range(batch.prediction_ids.rows(), latents.z.rows()))};
  output.logits.query = inputs.query;
  output.logits.table = table;
  return output;
}

// A sliding window may start anywhere, and blocks start after the prompt.
ClockModel::Noised ClockModel::lay_out(const NumberedExample& example, const Stream& shifts) const {
  const int shift = clock_.slides() ? shifts.below(clock_.window(), example.number) : 0;
  return {&example, shift, std::vector<float>(clock_.noisy_rows(example.shape, shift))};
}

// e = Eᵀx and z ~ N(α·e, σ²I), and then e_θ = Eᵀx_θ (Section 3.5), under the mask of Figure 2.
ClockModel::Denoised ClockModel::run(const std::vector<Noised>& rows, const Forward& forward,
                                     const Tensor& previous) const {
  std::vector<Segment> segments;
  std::vector<Token> targets;
  std::vector<float> times;
  for (const Noised& row : rows) {
    const Example& example = *row.example;
    Segment segment = teacher_forced(*row.example);
    if (!forward.next_token) {
      segment.predictions = 0;
      segment.clean = segment.clean.first(clock_.clean_rows(example.shape, row.shift));
    }
    segment.noisy = row.size();
    segment.noisy_start = example.shape.prompt;
    segment.shift = row.shift;
    segments.push_back(segment);
    for (int i = 0; i < row.size(); ++i) targets.push_back(filled_token(example, i));
    times.insert(times.end(), row.times.begin(), row.times.end());
  }
  const Batch batch = batch_of(mask_rule(), segments);
  const RowIndex tokens(device_, targets);
  NoiseLevels levels = noise_schedule(upload(device_, times), ends_, shape_);
  levels.gamma = forward.stopped(levels.gamma);
  levels.snr_slope = forward.stopped(levels.snr_slope);
  const Tensor e = forward.stopped(embedding(forward.table, tokens));
  const Tensor z = add_noise(e, levels.gamma, forward.noise, batch.latent_ids);
  const Output output = denoise(
      batch, {z, levels.gamma, previous ? previous : zeros(device_, z.rows(), z.cols()), forward.soft_input},
      forward.table, forward.pass, forward.prior_weight);
  return {levels, e, forward.stopped.head(output.logits, tokens.index),
          output.hidden.row_range(0, batch.prediction_ids.rows())};
}

// The rows that want it first get an estimate from the same latents, with no dropout and no gradient.
ClockModel::Denoised ClockModel::run_self_conditioned(const std::vector<Noised>& rows,
                                                      const Forward& forward) const {
  std::vector<Noised> chosen;
  std::vector<int32_t> estimate_of;
  int32_t estimates = 0;
  for (const Noised& row : rows) {
    if (row.self_conditioned) chosen.push_back(row);
    for (int i = 0; i < row.size(); ++i) estimate_of.push_back(row.self_conditioned ? estimates++ : -1);
  }
  Tensor previous;
  if (!chosen.empty()) {
    const Tape pause(Tape::kPause);
    const Tensor first =
        run(chosen, {forward.table, forward.soft_input, forward.noise, {}, forward.prior_weight}, {})
            .prediction.estimate;
    previous = take_rows(first, RowIndex(device_, estimate_of));
  }
  return run(rows, forward, previous);
}

// The paper draws a group's times independently, and sorts them. Ours: a share of the groups has one time for
// all, which is how early commits leave a window.
void ClockModel::draw_times(std::span<float> group, const Stream& times, int32_t example, int index) const {
  const bool shares = times.uniform(example, index, clock_.window()) < config_.shared_time;
  for (size_t j = 0; j < group.size(); ++j) group[j] = times.uniform(example, index, shares ? 0 : j);
  std::ranges::sort(group);
}

std::vector<std::string> ClockModel::loss_terms() const {
  std::vector<std::string> terms{"diffusion", "reconstruction", "prior"};
  if (predicts_next_token()) terms.emplace_back("next_token");
  if (config_.guess_weight > 0) terms.emplace_back("guess");
  return terms;
}

// Training, as in Appendix C.2 (Algorithms 2 and 3). An even share of the examples pays the reconstruction
// proxy, with every latent at u = 0. The others pay the diffusion term: a block has one time, and a sliding
// group has S independent ones, sorted. Under a sliding clock this is not a bound.
void ClockModel::add_losses(Examples examples, const Step& step, const Tensor& totals) const {
  const auto stream = [&step](Purpose purpose) { return random_stream(step.seed, purpose, step.number); };
  const Stream times = stream(Purpose::kTime);
  const int window = clock_.window();
  const double share = config_.reconstruction_share;
  const auto is_plain = [&](const NumberedExample& example) {
    return stream(Purpose::kSelfConditioning).uniform(example.number) >= config_.self_conditioning;
  };
  // Those that stop the gradient come last.
  std::vector<NumberedExample> ordered(examples.begin(), examples.end());
  if (config_.stop_gradient) std::ranges::stable_partition(ordered, is_plain);
  int32_t plain_latents = 0;
  std::vector<Noised> rows;
  std::vector<float> diffusion, reconstruction, prior, guess, group(clock_.slides() ? window : 1);
  for (const NumberedExample& example : ordered) {
    Noised row = lay_out(example, stream(Purpose::kGroupShift));
    row.self_conditioned = !is_plain(example);
    if (!row.self_conditioned) plain_latents += row.size();
    const auto seen = static_cast<double>(step.number * step.examples + example.number);
    const bool reconstructs = std::floor((seen + 1) * share) > std::floor(seen * share);
    for (int i = 0; i < row.size(); ++i) {
      const int rank = (i + row.shift) % window;
      if (!reconstructs && (i == 0 || rank == 0))
        draw_times(group, times, example.number, (i + row.shift) / window);
      row.times[i] = reconstructs ? 0 : group[rank % group.size()];
      const double scored = i < example.shape.target ? 1.0 / step.tokens : 0;
      diffusion.push_back(reconstructs ? 0 : 1 / ((1 - share) * step.tokens));
      reconstruction.push_back(reconstructs ? scored / share : 0);
      prior.push_back(scored);
      guess.push_back(reconstructs ? 0 : config_.guess_weight * scored / (1 - share));
    }
    rows.push_back(std::move(row));
  }

  const float fade = std::min(1.0, static_cast<double>(step.number + 1) / std::max(1, config_.prior_warmup));
  const StoppedRows stopped =
      config_.stop_gradient ? StoppedRows(device_, plain_latents, std::ssize(prior)) : StoppedRows();
  const Denoised result = run_self_conditioned(rows, {table(),
                                                      soft_input(),
                                                      stream(Purpose::kLatentNoise),
                                                      {true, step.seed, step.number},
                                                      fade,
                                                      predicts_next_token(),
                                                      stopped});
  const BoundTerms terms = bound_terms(result.e, result.prediction.estimate, result.levels.snr_slope, ends_);
  result.levels.lower_variance_of(stopped.zeroed(terms.diffusion));
  add_loss(totals.col_range(kDiffusion, 1), terms.diffusion, upload(device_, diffusion));
  add_loss(totals.col_range(kReconstruction, 1), result.prediction.cross_entropy,
           upload(device_, reconstruction));
  add_loss(totals.col_range(kPrior, 1), stopped(terms.prior), upload(device_, prior));
  if (predicts_next_token()) {
    add_mean_loss(totals.col_range(kNextToken, 1), next_token_losses(result.next_token_hidden, ordered),
                  config_.joint_weight, step);
  }
  // Ours. The diffusion term has almost no weight at heavy noise, where Cache Grab's guesses are made.
  if (config_.guess_weight > 0)
    add_loss(totals.col_range(totals.cols() - 1, 1), result.prediction.cross_entropy, upload(device_, guess));
}

// The bound of Eq. 10, estimated as in Eqs. 50 to 52. Blocks complete at u = 0, and move through u = U, with
// one uniform U to a group. Under a sliding clock a random shift shows each token at one rank j of the
// sampler's window, with probability 1/S:
//   reconstruction   u = j/S, and S times the cross-entropy at j = 0
//   diffusion        u = (j + U)/S
// The prior term counts every latent that the sampler would draw, those behind an end token included.
std::vector<Likelihood> ClockModel::likelihoods(Examples examples, uint64_t seed) const {
  const int window = clock_.window();
  const int ranks = clock_.slides() ? window : 1;
  const Stream offsets = random_stream(seed, Purpose::kTime);
  std::vector<Noised> completing, moving;
  for (const NumberedExample& example : examples) {
    completing.push_back(lay_out(example, random_stream(seed, Purpose::kGroupShift)));
    completing.back().self_conditioned = config_.self_conditioning > 0;
    moving.push_back(completing.back());
    for (int i = 0; i < moving.back().size(); ++i) {
      const int place = i + moving.back().shift;
      completing.back().times[i] = static_cast<float>(place % ranks) / ranks;
      moving.back().times[i] = (place % ranks + offsets.uniform(example.number, place / window)) / ranks;
    }
  }
  const Forward forward{table(), soft_input(), random_stream(seed, Purpose::kLatentNoise)};
  const std::vector<float> cross_entropy =
      read<float>(run_self_conditioned(completing, forward).prediction.cross_entropy);
  const Denoised moved = run_self_conditioned(moving, forward);
  const BoundTerms terms = bound_terms(moved.e, moved.prediction.estimate, moved.levels.snr_slope, ends_);
  const std::vector<float> diffusion = read<float>(terms.diffusion), prior = read<float>(terms.prior);

  std::vector<Likelihood> results;
  size_t n = 0;
  for (const Noised& row : moving) {
    const RowShape& shape = row.example->shape;
    Likelihood& result = results.emplace_back();
    result.prior =
        double{prior[n]} * (clock_.slides() && shape.closed ? shape.target + window - 1 : row.size());
    for (int i = 0; i < row.size(); ++i, ++n) {
      result.diffusion += diffusion[n];
      if ((i + row.shift) % ranks == 0 && i < shape.target)
        result.reconstruction += double{cross_entropy[n]} * ranks;
    }
  }
  return results;
}

}  // namespace dlm
