#include "eval/denoising.h"

#include <algorithm>

namespace dlm {

Denoising denoise_at(double t, const Method& method, const Model& model, Examples examples, size_t batch,
                     uint64_t seed) {
  std::vector<Probe> probes;
  for (size_t first = 0; first < examples.size(); first += batch) {
    const Examples part = examples.subspan(first, std::min(batch, examples.size() - first));
    std::ranges::move(method.probe(model, part, t, seed), std::back_inserter(probes));
  }
  double loss = 0, tokens = 0, compared = 0, predicted = 0, visible = 0;
  for (size_t i = 0; i < probes.size(); ++i) {
    Probe& probe = probes[i];
    const RowShape& shape = examples[i].shape;
    loss += probe.loss;
    tokens += shape.target;
    probe.noisy.resize(std::min<size_t>(shape.target, probe.noisy.size()));  // a short canvas cuts it off
    for (size_t place = 0; place < probe.noisy.size(); ++place) {
      const Token truth = examples[i].tokens[shape.prompt + place];
      compared += 1;
      predicted += probe.predicted[place] == truth ? 1 : 0;
      visible += probe.noisy[place] == truth ? 1 : 0;
    }
  }
  return {loss / tokens, 100 * predicted / compared, 100 * visible / compared, std::move(probes)};
}

}  // namespace dlm
