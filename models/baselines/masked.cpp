#include "models/baselines/masked.h"

#include <numeric>

#include "ops/copy/copy.h"
#include "ops/loss/loss.h"

namespace dlm {
namespace {

constexpr int kTimeFeatures = 256;

int condition_width(const ModelConfig& config) {
  return config.own.of<MaskedConfig>().as_authors && config.network.is_dit() ? config.network.condition : 0;
}

}  // namespace

// An example's noisy half. A token is masked if it has a weight in the loss.
struct MaskedModel::Masked {
  const NumberedExample* example;
  int block, lead;  // the first block has so many tokens of the prompt
  std::vector<float> weights;

  int blocks() const { return static_cast<int>(ceil_div(lead + std::ssize(weights), block)); }
  std::span<float> part(int index) {
    const int64_t start = int64_t{index} * block - lead;
    return std::span(weights)
        .first(std::min(start + block, std::ssize(weights)))
        .subspan(std::max<int64_t>(start, 0));
  }
  std::vector<float> draws(const Stream& stream, int index, int attempt = 0) {
    std::vector<float> uniforms(part(index).size());
    for (size_t j = 0; j < uniforms.size(); ++j)
      uniforms[j] = stream.uniform(example->number, index, attempt * uniforms.size() + j);
    return uniforms;
  }

  // Masks each token of a block with probability t, and returns the share that it masked.
  double mask_at_rate(const Stream& stream, int index, double t, int attempt) {
    const std::vector<float> uniforms = draws(stream, index, attempt);
    std::ranges::transform(uniforms, part(index).begin(), [t](float u) { return u < t ? 1 / t : 0; });
    return static_cast<double>(std::ranges::count_if(uniforms, [t](float u) { return u < t; })) /
           uniforms.size();
  }

  // Masks k of a block's n tokens, with k uniform from 1 to n, and weighs them by n/k. That is the bound with
  // t integrated out, since ∫ P(k masks | t) / t dt = 1/k.
  void mask_by_count(const Stream& counts, const Stream& stream, int index) {
    mask_exactly(1 + counts.below(part(index).size(), example->number, index), stream, index);
  }
  void mask_exactly(int count, const Stream& stream, int index) {
    const std::vector<float> uniforms = draws(stream, index);
    const int size = static_cast<int>(uniforms.size());
    std::vector<int> order(size);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int j) { return uniforms[j]; });
    for (int j = 0; j < count; ++j) part(index)[order[j]] = static_cast<float>(size) / count;
  }
};

MaskedModel::MaskedModel(Device& device, const ModelConfig& config, const TextShape& text, Clock::Kind kind)
    : DecoderModel(device, config.network, text, 0, condition_width(config)),
      config_(config.own.of<MaskedConfig>()),
      clock_(kind, config_.block, text),
      mask_(parameters_.declare("mask.bias", 1, config.network.width, Group::kVectors,
                                {0, Linear::usual_spread(config.network.width)})) {
  const int width = condition_width(config);
  if (width == 0) return;
  level_in_ = {parameters_, "level_in", kTimeFeatures, width, Linear::usual_spread(kTimeFeatures), true};
  level_out_ = {parameters_, "level_out", width, width, Linear::usual_spread(width), true};
  std::vector<float> features(kTimeFeatures);  // the cosines, and then the sines
  std::fill_n(features.begin(), kTimeFeatures / 2, 1);
  time_zero_ = upload(device, features, kTimeFeatures);
}

// The authors keep a DiT's adaLN, and tell it t = 0. So shifts, scales and gates are learned constants.
Tensor MaskedModel::condition() const {
  if (!time_zero_) return {};
  const Epilogue silu{.activation = Activation::kSilu};
  return level_out_(level_in_(cast(time_zero_, parameters_.compute_type()), silu), silu);
}

Logits MaskedModel::unmask(const Batch& batch, const Pass& pass) const {
  return network_.logits(
      network_(add_rows(network_.embed(batch), mask_, batch.masks), condition(), batch, pass));
}

MaskedModel::Masked MaskedModel::lay_out(const NumberedExample& example) const {
  const int shift = lead(example.shape.prompt);
  return {&example, clock_.window(), shift, std::vector<float>(clock_.noisy_rows(example.shape, shift))};
}

Tensor MaskedModel::losses_of(const std::vector<Masked>& rows, const Pass& pass, bool next_token) const {
  std::vector<Segment> segments;
  std::vector<std::vector<Token>> noisy;
  std::vector<Token> targets, hidden;
  for (const Masked& row : rows) {
    const NumberedExample& example = *row.example;
    const auto target = example.tokens.begin() + example.shape.prompt;
    std::vector<Token>& shown = noisy.emplace_back(target - row.lead, target);
    for (const float weight : row.weights) {
      const Token token = filled_token(example, static_cast<int>(shown.size()) - row.lead);
      shown.push_back(weight > 0 ? kNoToken : token);
      if (weight > 0) hidden.push_back(token);
    }
    Segment& segment = segments.emplace_back(teacher_forced(example));
    if (next_token) {
      targets.insert(targets.end(), target, example.tokens.end());
    } else {
      segment.predictions = 0;
      segment.clean = segment.clean.first(clock_.clean_rows(example.shape, row.lead));
    }
    segment.noisy = static_cast<int32_t>(shown.size());
    segment.noisy_start = example.shape.prompt - row.lead;
    segment.shown = shown;
  }
  targets.insert(targets.end(), hidden.begin(), hidden.end());
  return cross_entropy(unmask(network_.batch_of(mask_rule(), segments), pass), upload(device_, targets));
}

void MaskedModel::draw_masks(Masked& row, const Step& step) const {
  constexpr int kAttempts = 32;  // a short block may have no count within the range
  const Stream times = random_stream(step.seed, Purpose::kTime, step.number),
               masks = random_stream(step.seed, Purpose::kMasking, step.number),
               counts = random_stream(step.seed, Purpose::kMasking, step.number, 1);
  const double least = config_.least_rate, most = config_.most_rate;
  const int32_t number = row.example->number;
  for (int index = 0; index < row.blocks(); ++index) {
    // The step's examples share out the range of t, or of the count, evenly for each block.
    const double place = (number + index) % step.examples + double{times.uniform(number, index)};
    if (config_.by_count && !config_.is_clipped()) {
      row.mask_exactly(1 + static_cast<int>(place * row.part(index).size() / step.examples), masks, index);
      continue;
    }
    const double t = least + (most - least) * place / step.examples;
    double share = row.mask_at_rate(masks, index, t, 0);
    for (int attempt = 1; config_.is_clipped() && attempt < kAttempts && (share < least || share > most);
         ++attempt)
      share = row.mask_at_rate(masks, index, t, attempt);
    if (share == 0 && !config_.weighted) row.mask_by_count(counts, masks, index);
  }
}

std::vector<std::string> MaskedModel::loss_terms() const {
  std::vector<std::string> terms{"masked"};
  if (predicts_next_token()) terms.emplace_back("next_token");
  return terms;
}

void MaskedModel::add_losses(Examples examples, const Step& step, const Tensor& totals) const {
  std::vector<Masked> rows;
  std::vector<float> weights;
  for (const NumberedExample& example : examples) {
    Masked& row = rows.emplace_back(lay_out(example));
    draw_masks(row, step);
    const int64_t masked = std::ranges::count_if(row.weights, [](float weight) { return weight > 0; });
    for (const float weight : row.weights) {
      if (weight > 0)
        weights.push_back(config_.weighted ? weight / step.tokens : 1.0 / (masked * step.examples));
    }
  }
  if (weights.empty()) {  // every rank must still run its backward pass
    rows.front().weights.front() = 1;
    weights.push_back(0);
  }
  const Tensor losses = losses_of(rows, {true, step.seed, step.number}, predicts_next_token());
  const int64_t masks = std::ssize(weights), predictions = losses.rows() - masks;
  add_loss(totals.col_range(0, 1), losses.row_range(predictions, masks), upload(device_, weights));
  if (predicts_next_token())
    add_mean_loss(totals.col_range(1, 1), losses.row_range(0, predictions), config_.joint_weight, step);
}

std::vector<Likelihood> MaskedModel::likelihoods(Examples examples, uint64_t seed) const {
  const Stream masks = random_stream(seed, Purpose::kMasking),
               counts = random_stream(seed, Purpose::kMasking, 0, 1);
  std::vector<Masked> rows;
  for (const NumberedExample& example : examples) {
    Masked& row = rows.emplace_back(lay_out(example));
    for (int index = 0; index < row.blocks(); ++index) row.mask_by_count(counts, masks, index);
  }
  const std::vector<float> losses = read<float>(losses_of(rows, {}, false));
  std::vector<Likelihood> results;
  auto loss = losses.begin();
  for (const Masked& row : rows) {
    Likelihood& result = results.emplace_back();
    for (const float weight : row.weights) {
      if (weight > 0) result.diffusion += double{weight} * *loss++;
    }
  }
  return results;
}

}  // namespace dlm
