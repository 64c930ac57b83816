#include "models/baselines/setdlm.h"

#include <cmath>
#include <numeric>

#include "ops/loss/loss.h"

namespace dlm {

SetModel::SetModel(Device& device, const ModelConfig& config, const TextShape& text)
    : DecoderModel(device, unshifted(config.network), text, 0, 0),
      window_(std::min(config.own.of<SetConfig>().window, text.context)),
      mask_(parameters_.declare("mask.bias", 1, config.network.width, Group::kVectors,
                                {0, Linear::usual_spread(config.network.width)})) {}

Logits SetModel::unmask(const Batch& batch, const Pass& pass) const {
  return network_.logits(network_(add_rows(network_.embed(batch), mask_, batch.masks), {}, batch, pass));
}

double SetModel::exponent() const {
  return (text_.context + window_ - 1.0) / (3 * text_.context - window_ + 1);
}

double SetModel::turn(const Stream& stream, int32_t example, int position) const {
  return position + (window_ > 2 ? window_ * std::pow(stream.uniform(example, position), 1 / exponent()) : 0);
}

// The prompt's positions, and then the others as they are revealed, until the text is whole. A sampler may
// reach positions behind the end token before that, so they take part, as more end tokens.
std::vector<int32_t> SetModel::order_of(const NumberedExample& example, const Stream& stream) const {
  const int prompt = example.shape.prompt, length = prompt + example.shape.target;
  std::vector<int32_t> order(example.shape.closed ? std::min(length + window_, text_.context) : length);
  std::iota(order.begin(), order.end(), 0);
  std::vector<double> turns;
  turns.reserve(order.size());
  for (const int32_t position : order) turns.push_back(turn(stream, example.number, position));
  std::stable_sort(order.begin() + prompt, order.end(), [&](int a, int b) { return turns[a] < turns[b]; });
  while (order.back() >= length) order.pop_back();
  return order;
}

Tensor SetModel::losses_of(Examples examples, const Stream& stream, const Pass& pass,
                           std::vector<int>& counts) const {
  struct Rows {
    std::vector<Token> clean, masks;
    std::vector<int32_t> positions;
  };
  std::vector<Rows> laid_out(examples.size());
  std::vector<Segment> segments;
  std::vector<Token> targets;
  for (const NumberedExample& example : examples) {
    const int prompt = example.shape.prompt;
    const std::vector<int32_t> order = order_of(example, stream);
    auto& [clean, masks, positions] = laid_out[segments.size()];
    for (const int32_t position : order) clean.push_back(filled_token(example, position - prompt));
    targets.insert(targets.end(), clean.begin() + prompt, clean.end());
    masks.assign(order.size() - prompt, kNoToken);
    clean.pop_back();  // no mask sees the last
    positions.assign(order.begin(), order.end() - 1);
    positions.insert(positions.end(), order.begin() + prompt, order.end());
    counts.push_back(static_cast<int>(masks.size()));
    segments.push_back({.example = example.number,
                        .clean = clean,
                        .noisy = counts.back(),
                        .noisy_start = prompt,
                        .shown = masks,
                        .prompt = prompt,
                        .positions = positions});
  }
  return cross_entropy(unmask(network_.batch_of(kMaskRule, segments), pass), upload(device_, targets));
}

// As its authors do, each example counts its mean cross-entropy.
void SetModel::add_losses(Examples examples, const Step& step, const Tensor& totals) const {
  std::vector<int> counts;
  const Tensor losses = losses_of(examples, random_stream(step.seed, Purpose::kMasking, step.number),
                                  {true, step.seed, step.number}, counts);
  std::vector<float> weights;
  for (const int count : counts) weights.insert(weights.end(), count, 1.0 / (count * step.examples));
  add_loss(totals, losses, upload(device_, weights));
}

std::vector<Likelihood> SetModel::likelihoods(Examples examples, uint64_t seed) const {
  std::vector<int> counts;
  const std::vector<float> losses =
      read<float>(losses_of(examples, random_stream(seed, Purpose::kMasking), {}, counts));
  std::vector<Likelihood> results;
  auto next = losses.begin();
  for (const int count : counts) {
    results.push_back({.diffusion = std::accumulate(next, next + count, 0.0)});
    next += count;
  }
  return results;
}

}  // namespace dlm
