#include "models/masked.h"

#include <numeric>

#include "ops/loss/loss.h"

namespace dlm {

// An example's noisy half. A token is masked if it has a weight in the loss.
struct MaskedModel::Masked {
  const NumberedExample* example;
  int block;
  std::vector<float> weights;

  int blocks() const { return static_cast<int>(ceil_div(std::ssize(weights), block)); }
  std::span<float> part(int index) {
    const std::span rest = std::span(weights).subspan(int64_t{index} * block);
    return rest.first(std::min<size_t>(block, rest.size()));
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
    const std::vector<float> uniforms = draws(stream, index);
    const int size = static_cast<int>(uniforms.size()),
              count = 1 + counts.below(size, example->number, index);
    std::vector<int> order(size);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int j) { return uniforms[j]; });
    for (int j = 0; j < count; ++j) part(index)[order[j]] = static_cast<float>(size) / count;
  }
};

MaskedModel::MaskedModel(Device& device, const ModelConfig& config, const TextShape& text, Clock::Kind kind)
    : DecoderModel(device, config.network, text, 0, 0),
      config_(config.own.of<MaskedConfig>()),
      clock_(kind, config_.block, text),
      mask_(parameters_.declare("mask.bias", 1, config.network.width, Group::kVectors,
                                {0, Linear::usual_spread(config.network.width)})) {}

Logits MaskedModel::unmask(const Batch& batch, const Pass& pass) const {
  return network_.logits(network_(add_rows(network_.embed(batch), mask_, batch.masks), {}, batch, pass));
}

MaskedModel::Masked MaskedModel::lay_out(const NumberedExample& example) const {
  return {&example, clock_.window(), std::vector<float>(clock_.noisy_rows(example.shape))};
}

Tensor MaskedModel::masked_losses(const std::vector<Masked>& rows, const Pass& pass) const {
  std::vector<Segment> segments;
  std::vector<std::vector<Token>> noisy;
  std::vector<Token> targets;
  for (const Masked& row : rows) {
    const NumberedExample& example = *row.example;
    std::vector<Token>& shown = noisy.emplace_back();
    for (const float weight : row.weights) {
      const Token token = filled_token(example, static_cast<int>(shown.size()));
      shown.push_back(weight > 0 ? kNoToken : token);
      if (weight > 0) targets.push_back(token);
    }
    segments.push_back({.example = example.number,
                        .clean = std::span(example.tokens).first(clock_.clean_rows(example.shape)),
                        .noisy = static_cast<int32_t>(shown.size()),
                        .noisy_start = example.shape.prompt,
                        .shown = shown,
                        .prompt = example.shape.prompt});
  }
  return cross_entropy(unmask(batch_of(clock_.mask_rule(), segments), pass), upload(device_, targets));
}

void MaskedModel::add_losses(Examples examples, const Step& step, const Tensor& totals) const {
  constexpr int kAttempts = 32;  // a short block may have no count within the range
  const Stream times = random_stream(step.seed, Purpose::kTime, step.number),
               masks = random_stream(step.seed, Purpose::kMasking, step.number),
               counts = random_stream(step.seed, Purpose::kMasking, step.number, 1);
  const double least = config_.least_rate, most = config_.most_rate;
  const bool is_clipped = least > MaskedConfig().least_rate || most < 1;
  std::vector<Masked> rows;
  std::vector<float> weights;
  for (const NumberedExample& example : examples) {
    Masked& row = rows.emplace_back(lay_out(example));
    for (int index = 0; index < row.blocks(); ++index) {
      // The step's examples share out the range of t evenly, for each block.
      const int64_t stratum = (example.number + index) % step.examples;
      const double t =
          least + (most - least) * (stratum + double{times.uniform(example.number, index)}) / step.examples;
      double share = row.mask_at_rate(masks, index, t, 0);
      for (int attempt = 1; is_clipped && attempt < kAttempts && (share < least || share > most); ++attempt)
        share = row.mask_at_rate(masks, index, t, attempt);
      if (share == 0 && !config_.weighted) row.mask_by_count(counts, masks, index);
    }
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
  add_loss(totals.col_range(0, 1), masked_losses(rows, {true, step.seed, step.number}),
           upload(device_, weights));
}

std::vector<Likelihood> MaskedModel::likelihoods(Examples examples, uint64_t seed) const {
  const Stream masks = random_stream(seed, Purpose::kMasking),
               counts = random_stream(seed, Purpose::kMasking, 0, 1);
  std::vector<Masked> rows;
  for (const NumberedExample& example : examples) {
    Masked& row = rows.emplace_back(lay_out(example));
    for (int index = 0; index < row.blocks(); ++index) row.mask_by_count(counts, masks, index);
  }
  const std::vector<float> losses = read<float>(masked_losses(rows, {}));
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
