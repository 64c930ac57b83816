// What evaluations and watchers ask of a Smoothie model. Training and sampling need none of it.
#include <numeric>

#include "models/smoothie/smoothie.h"

namespace dlm {

std::vector<Likelihood> SmoothieModel::likelihoods(Examples examples, uint64_t seed) const {
  const Pass pass{false, seed};
  const Corrupted batch = corrupt(examples, pass, std::nullopt);
  const std::vector<float> each = read<float>(losses(denoise(batch, pass), batch));
  std::vector<Likelihood> results;
  for (const auto [first, count] : batch.rows->extents) {
    const float* own = &each[first];
    results.push_back({.diffusion = std::inner_product(own, own + count, &batch.weights[first], 0.0)});
  }
  return results;
}

std::vector<Probe> SmoothieModel::probe(Examples examples, double t, uint64_t seed) const {
  const Corrupted batch = corrupt(examples, {false, seed}, t);
  const Tensor output =
      network_(batch.noisy, network_.embed_times(batch.times), {}, batch.sources, *batch.rows, {});
  const std::vector<float> each = read<float>(losses(output, batch));
  const std::vector<int32_t> noisy = read<int32_t>(batch.top_entries),
                             predicted = read<int32_t>(estimate(output, true).entries);
  const auto read_out = [&](int32_t entry) {
    return token_of(entry) == padding() ? text_.end : token_of(entry);
  };
  std::vector<Probe> probes;
  for (const auto [first, count] : batch.rows->extents) {
    Probe& found = probes.emplace_back();
    for (int32_t row = first; row < first + count; ++row) {
      found.loss += double{each[row]} * batch.weights[row];
      found.noisy.push_back(read_out(noisy[row]));
      found.predicted.push_back(read_out(predicted[row]));
    }
  }
  return probes;
}

// A mean of nearly orthogonal embeddings, projected on one of them, gives that one's probability.
std::vector<float> SmoothieModel::confidences(const Tensor& output, const Estimate& estimate) const {
  const int64_t width = embeddings_.cols();
  const std::vector<float> predicted = read<float>(output);
  std::vector<float> shares;
  for (const int32_t entry : read<int32_t>(estimate.entries)) {
    const float *e = &text_.embeddings->values[entry * width], *own = &predicted[shares.size() * width];
    const float share =
        std::inner_product(e, e + width, own, 0.f) / std::inner_product(e, e + width, e, 1e-20f);
    shares.push_back(std::clamp(share, 0.f, 1.f));
  }
  return shares;
}

}  // namespace dlm
