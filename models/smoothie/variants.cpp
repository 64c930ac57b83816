#include "models/smoothie/variants.h"

#include "models/additions/copying_start.h"
#include "ops/copy/copy.h"
#include "ops/modulate/modulate.h"
#include "ops/noise/noise.h"

namespace dlm {
namespace {

// x_t = α·E[w] + sqrt(1 - α²)·ε, with α = 1 / sqrt(1 + d_s²·tan²(πt/2)).
class EmbeddingProcess : public Process {
 public:
  explicit EmbeddingProcess(const SmoothieConfig& config) : scale_(config.schedule_scale) {}

  double signal(double t) const override { return std::sqrt(retained(t)); }
  double retained(double t) const override {
    return 1 / (1 + std::pow(scale_ * std::tan(clipped(t) * M_PI / 2), 2));
  }

 private:
  double scale_;
};

// x_t = k·(sqrt(ᾱ)·(±1) + sqrt(1 - ᾱ)·ε), with a cosine schedule for ᾱ. Using only a part of it is ours.
class SimplexProcess : public Process {
 public:
  explicit SimplexProcess(const SmoothieConfig& config)
      : k_(config.simplex_value), first_(config.simplex_first), last_(config.simplex_last) {}

  double signal(double t) const override { return k_ * std::sqrt(retained(t)); }
  double retained(double t) const override {
    constexpr double kOffset = 1e-4;
    const auto cosine = [](double u) { return std::cos((u + kOffset) / (1 + kOffset) * M_PI / 2); };
    return std::pow(cosine(first_ + clipped(t) * (last_ - first_)) / cosine(0), 2);
  }

 protected:
  double spread(double delta) const override { return delta * k_; }
  bool starts_short() const override { return last_ < 1; }

 private:
  double k_, first_, last_;
};

}  // namespace

EmbeddingModel::EmbeddingModel(Device& device, const ModelConfig& config, const TextShape& text)
    : SmoothieModel(device, config, text, std::make_unique<EmbeddingProcess>(config.own.of<SmoothieConfig>()),
                    true) {}

// Each of the three factors, once for every column, and then a γ at which `add_noise` gives ε alone.
std::vector<float> EmbeddingModel::level_row(const Level& level) const {
  std::vector<float> row;
  for (const float factor : SmoothieModel::level_row(level)) row.insert(row.end(), state_width(), factor);
  row.push_back(80);
  return row;
}

Tensor EmbeddingModel::move(const Estimate& clean, const Tensor& levels, const TextRows& rows,
                            const Noise& noise, Tensor* top_entries) const {
  const int64_t width = state_width();
  Tensor x = zeros(device_, rows.ids.rows(), width);
  const auto add = [&](MixColumn factor, const Tensor& term) {
    x = add_gated(x, term, levels.col_range(factor * width, width), rows.level.index);
  };
  const Tensor gamma = take_rows(levels.col_range(kMixColumns * width, 1), rows.level);
  add(kMixSpread, add_noise(x, gamma, noise.stream, rows.ids));
  add(kMixWeight, clean.embeddings);
  if (noise.state) {
    add(kMixKeep, noise.state);
    overwrite(noise.state, x);
  }
  if (top_entries != nullptr) *top_entries = nearest_tokens(table(), x);
  return x;
}

SimplexModel::SimplexModel(Device& device, const ModelConfig& config, const TextShape& text)
    : SmoothieModel(device, config, text, std::make_unique<SimplexProcess>(config.own.of<SmoothieConfig>()),
                    false) {
  const EmbeddingTable& table = *text.embeddings;
  const int width = config.network.width;
  head_ = config.own.of<SmoothieConfig>().copying_start
              ? CopyingStart(parameters_, config.network, table.width).head("head", table)
              : Linear(parameters_, "head", width, static_cast<int>(table.rows()),
                       Linear::usual_spread(width), true);
}

Tensor SimplexModel::move(const Estimate& clean, const Tensor& levels, const TextRows& rows,
                          const Noise& noise, Tensor* top_entries) const {
  const Scores scores{take_rows(levels, rows.level), {}, clean.entries, noise.stream, rows.ids, noise.state};
  const Smoothed smoothed = smooth(table(), scores, {.mean = true, .token = top_entries != nullptr});
  if (top_entries != nullptr) *top_entries = smoothed.token;
  return smoothed.mean;
}

Logits SimplexModel::logits(const Tensor& output) const {
  parameters_.announce_use(*head_.weight, *head_.weight);
  return {cast(output, parameters_.compute_type()), *head_.weight, *head_.bias};
}

Tensor SimplexModel::losses(const Tensor& output, const Corrupted& batch) const {
  std::vector<int32_t> targets = batch.entries;
  std::ranges::replace(targets, -1, 0);
  return cross_entropy(logits(output), upload(device_, targets));
}

SmoothieModel::Estimate SimplexModel::estimate(const Tensor& output, bool /*decodes*/) const {
  return estimate_of(choose_tokens(logits(output), {}).token);
}

std::vector<float> SimplexModel::confidences(const Tensor& output, const Estimate& /*estimate*/) const {
  return read<float>(choose_tokens(logits(output), {}).confidence);
}

RescaledSmoothieModel::RescaledSmoothieModel(Device& device, const ModelConfig& config, const TextShape& text)
    : SmoothieModel(device, config, text), mean_(text.embeddings->width) {
  const EmbeddingTable& table = *text.embeddings;
  for (size_t i = 0; i < table.values.size(); ++i)
    mean_[i % table.width] += double{table.values[i]} / table.rows();
}

// Were the rows independent, h_t less the table's mean would be a·E[w] plus noise of variance b. This is
// a / (a² + b), which makes it the least-squares estimate of E[w].
double RescaledSmoothieModel::input_gain(double t) const {
  const double tokens = text_.embeddings->rows(), width = text_.embeddings->width;
  const double sharpness = process().signal(t), own = 1 / (1 + (tokens - 1) * std::exp(-width * sharpness));
  const double a = own + (1 - own) * sharpness;
  const double b = (1 - own) * (1 - own) * std::expm1(std::pow(process().corruption(t).spread, 2)) / tokens;
  return a / (a * a + b);
}

// Smoothie's factors, and then `modulate`'s scale and shift.
std::vector<float> RescaledSmoothieModel::level_row(const Level& level) const {
  const double gain = input_gain(level.t);
  std::vector<float> row = SmoothieModel::level_row(level);
  row.insert(row.end(), mean_.size(), static_cast<float>(gain - 1));
  for (const double mean : mean_) row.push_back(static_cast<float>(-gain * mean));
  return row;
}

Tensor RescaledSmoothieModel::move(const Estimate& clean, const Tensor& levels, const TextRows& rows,
                                   const Noise& noise, Tensor* top_entries) const {
  const Tensor h = SmoothieModel::move(clean, levels.col_range(0, kMixColumns), rows, noise, top_entries);
  return modulate(h, levels.col_range(kMixColumns, h.cols()),
                  levels.col_range(kMixColumns + h.cols(), h.cols()), rows.level.index);
}

}  // namespace dlm
