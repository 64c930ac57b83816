#include "models/clock/clock.h"

#include <algorithm>
#include <numeric>

#include "engine/tape.h"
#include "models/additions/guess_loss.h"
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

// For clock.stop_gradient: moves the self-conditioned rows to the end, and stops their latents.
StoppedRows stop_self_conditioned(Device& device, std::vector<Noised>& rows) {
  std::ranges::stable_partition(rows, [](const Noised& row) { return !row.self_conditioned; });
  int32_t plain = 0, all = 0;
  for (const Noised& row : rows) {
    all += row.size();
    if (!row.self_conditioned) plain = all;
  }
  return {device, plain, all};
}

}  // namespace

struct ClockModel::Forward {
  Tensor table;
  Stream noise;
  Pass pass;
  float prior_weight = 1;
  bool next_token = false;
  StoppedRows stopped;  // of the latents
  const GuessLoss* guess = nullptr;
};

struct ClockModel::Denoised {
  NoiseLevels levels;
  Tensor e;
  Prediction prediction;
  Tensor next_token_hidden;
};

struct ClockModel::LossWeights {
  std::vector<float> diffusion, reconstruction, prior;  // for each latent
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

std::optional<SoftInput> ClockModel::soft_input(const Tensor& table) const {
  if (log_unigram_ == nullptr) return std::nullopt;
  return SoftInput(network_.embeddings(), table, *log_unigram_, config_.soft_feedback);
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
  Tensor noisy = latent_in_(inputs.scaled, {.residual = latents.soft_input, .fp32 = true});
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
Noised ClockModel::lay_out(const NumberedExample& example, const Stream& shifts) const {
  const int shift = clock_.slides() ? shifts.below(clock_.window(), example.number) : 0;
  return {&example, shift, std::vector<float>(clock_.noisy_rows(example.shape, shift))};
}

// Each text twice, clean and then noisy, under the mask of Figure 2.
Batch ClockModel::batch_of(std::span<const Noised> rows, bool next_token) const {
  std::vector<Segment> segments;
  for (const Noised& row : rows) {
    Segment& segment = segments.emplace_back(teacher_forced(*row.example));
    if (!next_token) {
      segment.predictions = 0;
      segment.clean = segment.clean.first(clock_.clean_rows(row.example->shape, row.shift));
    }
    segment.noisy = row.shown.empty() ? row.size() : static_cast<int32_t>(row.shown.size());
    segment.shown = row.shown;
    segment.has_levels = true;
    segment.noisy_start = row.example->shape.prompt;
    segment.shift = row.shift;
  }
  return network_.batch_of(mask_rule(), segments);
}

// Self-conditioning: the rows that want it get an estimate from the same latents, with no dropout and no
// gradient. The others get zeros.
Tensor ClockModel::first_estimates(std::span<const Noised> rows, const Latents& latents,
                                   const std::optional<SoftInput>& soft, const Forward& forward) const {
  std::vector<Noised> chosen;
  std::vector<int32_t> picked, place;
  for (const Noised& row : rows) {
    if (row.self_conditioned) chosen.push_back(row);
    for (int i = 0; i < row.size(); ++i) {
      place.push_back(row.self_conditioned ? static_cast<int32_t>(picked.size()) : -1);
      if (row.self_conditioned) picked.push_back(static_cast<int32_t>(place.size()) - 1);
    }
  }
  const auto blank = [&](const auto& list) { return zeros(device_, std::ssize(list), config_.latent); };
  if (chosen.empty()) return blank(place);
  const Tape pause(Tape::kPause);
  const RowIndex index(device_, picked);
  const auto pick = [&](const Tensor& x) { return x ? take_rows(x, index) : x; };
  Latents own{pick(latents.z), pick(latents.gamma), blank(picked), pick(latents.soft_input)};
  if (soft && !own.soft_input) own.soft_input = (*soft)(own.z, own.gamma, {}, forward.prior_weight);
  const Output first = denoise(batch_of(chosen, false), own, forward.table, {}, forward.prior_weight);
  return take_rows(vocabulary_head(first.logits).estimate, RowIndex(device_, place));
}

// e = Eᵀx and z ~ N(α·e, σ²I), and then e_θ = Eᵀx_θ (Section 3.5).
ClockModel::Denoised ClockModel::run(std::span<const Noised> rows, const Forward& forward) const {
  std::vector<Token> targets;
  std::vector<float> times;
  for (const Noised& row : rows) {
    for (int i = 0; i < row.size(); ++i) targets.push_back(filled_token(*row.example, row.place(i)));
    times.insert(times.end(), row.times.begin(), row.times.end());
  }
  const Batch batch = batch_of(rows, forward.next_token);
  const RowIndex tokens(device_, targets);
  NoiseLevels levels = noise_schedule(upload(device_, times), ends_, shape_);
  levels.gamma = forward.stopped(levels.gamma);
  levels.snr_slope = forward.stopped(levels.snr_slope);
  if (forward.guess != nullptr) levels.gamma = forward.guess->shielded(levels.gamma);
  const Tensor e = forward.stopped(embedding(forward.table, tokens));
  Latents latents{add_noise(e, levels.gamma, forward.noise, batch.latent_ids), levels.gamma};
  const auto soft = soft_input(forward.table);
  if (soft && !soft->feeds_back())
    latents.soft_input = (*soft)(latents.z, latents.gamma, {}, forward.prior_weight);
  latents.previous = first_estimates(rows, latents, soft, forward);
  if (soft && soft->feeds_back())
    latents.soft_input = (*soft)(latents.z, latents.gamma, latents.previous, forward.prior_weight);
  const Output output = denoise(batch, latents, forward.table, forward.pass, forward.prior_weight);
  return {levels, e, forward.stopped.head(output.logits, tokens.index),
          output.hidden.row_range(0, batch.prediction_ids.rows())};
}

std::vector<std::string> ClockModel::loss_terms() const {
  std::vector<std::string> terms{"diffusion", "reconstruction", "prior"};
  if (predicts_next_token()) terms.emplace_back("next_token");
  if (config_.guess_weight > 0) terms.emplace_back("guess");
  return terms;
}

// The times of Appendix C.2. An even share of the examples reconstructs, with every latent at u = 0. In the
// others a block has one time, and a sliding group has S independent ones, sorted.
Noised ClockModel::draw_times(const NumberedExample& example, const Step& step) const {
  const auto stream = [&step](Purpose purpose) { return random_stream(step.seed, purpose, step.number); };
  Noised row = lay_out(example, stream(Purpose::kGroupShift));
  row.self_conditioned =
      stream(Purpose::kSelfConditioning).uniform(example.number) < config_.self_conditioning;
  // How many of the step's examples before this number do not reconstruct.
  const auto moving_before = [&](int64_t number) {
    const auto first = static_cast<double>(step.number * step.examples);
    const double share = config_.reconstruction_share;
    return number - std::floor((first + number) * share) + std::floor(first * share);
  };
  row.reconstructs = moving_before(example.number + 1) == moving_before(example.number);
  if (row.reconstructs) return row;

  // As in Plaid, the examples may share each draw, and turn it by even steps round the unit interval.
  const Stream times = stream(Purpose::kTime);
  const int32_t owner = config_.as_plaid ? 0 : example.number;
  const double turn = config_.as_plaid ? moving_before(example.number) / moving_before(step.examples) : 0;
  const int window = clock_.window();
  std::vector<float> group(clock_.slides() ? window : 1);
  for (int i = 0; i < row.size(); ++i) {
    const int index = (i + row.shift) / window, rank = (i + row.shift) % window;
    if (i == 0 || rank == 0) {
      // Ours: a share of the groups has one time for all, which is how early commits leave a window.
      const bool has_one = times.uniform(example.number, index, window) < config_.shared_time;
      for (size_t j = 0; j < group.size(); ++j)
        group[j] = static_cast<float>(std::fmod(times.uniform(owner, index, has_one ? 0 : j) + turn, 1));
      std::ranges::sort(group);
    }
    row.times[i] = group[rank % group.size()];
  }
  if (config_.scatter && config_.guess_weight > 0) scatter(row, clock_, step);
  return row;
}

// Plaid takes a thousandth of γ0 and γ1 in a step, at its rate of 0.01.
void ClockModel::decay_schedule(double rate) const {
  if (config_.as_plaid) overwrite(ends_, cast(ends_, DType::kF32, static_cast<float>(1 - 0.1 * rate)));
}

// A term is divided by the share of the examples that pay it.
ClockModel::LossWeights ClockModel::loss_weights(std::span<const Noised> rows, const Step& step) const {
  const double share = config_.reconstruction_share;
  LossWeights weights;
  for (const Noised& row : rows) {
    for (int i = 0; i < row.size(); ++i) {
      weights.diffusion.push_back(row.reconstructs ? 0 : 1 / ((1 - share) * step.tokens));
      weights.reconstruction.push_back(row.reconstructs ? row.scored(i, step) / share : 0);
      weights.prior.push_back(row.scored(i, step));
    }
  }
  return weights;
}

// Algorithms 2 and 3. Under a sliding clock the sum is not a bound.
void ClockModel::add_losses(Examples examples, const Step& step, const Tensor& totals) const {
  std::vector<Noised> rows;
  for (const NumberedExample& example : examples) rows.push_back(draw_times(example, step));
  const StoppedRows stopped = config_.stop_gradient ? stop_self_conditioned(device_, rows) : StoppedRows();
  const GuessLoss guess(device_, config_, rows, step);
  const float fade = std::min(1.0, static_cast<double>(step.number + 1) / std::max(1, config_.prior_warmup));
  const Denoised result = run(rows, {table(),
                                     random_stream(step.seed, Purpose::kLatentNoise, step.number),
                                     {true, step.seed, step.number},
                                     fade,
                                     predicts_next_token(),
                                     stopped,
                                     &guess});

  const BoundTerms terms = bound_terms(result.e, result.prediction.estimate, result.levels.snr_slope, ends_);
  result.levels.lower_variance_of(stopped.zeroed(terms.diffusion));
  const LossWeights weights = loss_weights(rows, step);
  add_loss(totals.col_range(kDiffusion, 1), terms.diffusion, upload(device_, weights.diffusion));
  add_loss(totals.col_range(kReconstruction, 1), result.prediction.cross_entropy,
           upload(device_, weights.reconstruction));
  add_loss(totals.col_range(kPrior, 1), stopped(terms.prior), upload(device_, weights.prior));
  if (predicts_next_token()) {
    std::vector<NumberedExample> ordered;
    ordered.reserve(rows.size());
    for (const Noised& row : rows) ordered.push_back(*row.example);
    add_mean_loss(totals.col_range(kNextToken, 1), next_token_losses(result.next_token_hidden, ordered),
                  config_.joint_weight, step);
  }
  guess.add(totals.col_range(totals.cols() - 1, 1), result.prediction.cross_entropy);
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
  const Forward forward{table(), random_stream(seed, Purpose::kLatentNoise)};
  const std::vector<float> cross_entropy = read<float>(run(completing, forward).prediction.cross_entropy);
  const Denoised moved = run(moving, forward);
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
