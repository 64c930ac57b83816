#include "sample/solvers.h"

#include <numeric>

namespace dlm {
namespace {

// An unsure prediction is a short mean of many embeddings, in which the end token's is often the largest
// part. Fed back, it would move the end forward at every step. So the end is decided first, and what
// remains may be brought to the length that training showed.
Tensor sharpened(const Tensor& output, const float* end, const SolverConfig& config) {
  if (config.end_threshold == 0 && config.strength == 0) return output;
  const int64_t width = output.cols();
  const auto dot = [width](const float* a, const float* b) {
    return std::inner_product(a, a + width, b, 1e-20);
  };
  const double end_square = dot(end, end);
  std::vector<float> values = read<float>(output);
  for (float* row = values.data(); row < values.data() + values.size(); row += width) {
    const double share = dot(row, end) / end_square;
    for (int64_t c = 0; config.end_threshold > 0 && c < width; ++c)
      row[c] = share > config.end_threshold ? end[c] : row[c] - share * end[c];
    const double scale = config.strength > 0 ? config.strength * std::sqrt(width / dot(row, row)) : 1;
    for (int64_t c = 0; c < width; ++c) row[c] *= scale;
  }
  return upload(output.device(), values, width);
}

}  // namespace

SmoothieModel::Estimate adjusted_estimate(const SmoothieModel& model, const SolverConfig& config, Token end,
                                          const Tensor& output, bool decodes) {
  if (model.process().kind() == Process::kSimplex) {
    return config.end_probability > 0 ? model.estimate_ending_late(output, config.end_probability)
                                      : model.estimate(output, decodes);
  }
  const float* end_row = &model.text().embeddings->values[model.entry_of(end) * output.cols()];
  return model.estimate(sharpened(output, end_row, config), decodes);
}

}  // namespace dlm
