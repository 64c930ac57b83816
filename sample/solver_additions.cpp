// These are made of the device's ops alone, so that a solver's step needs no trip to the host.
#include <numeric>

#include "models/smoothie/variants.h"
#include "ops/copy/copy.h"
#include "ops/modulate/modulate.h"
#include "ops/multiply/multiply.h"
#include "ops/norm/norm.h"
#include "ops/pick/pick.h"
#include "sample/solvers.h"

namespace dlm {
namespace {

// In this table, the nearest row to a number is row 1 if the number is above the threshold, and else row 0.
SmoothingTable two_sides_of(Device& device, double threshold) {
  return smoothing_table(upload(device, std::vector{0.f, static_cast<float>(2 * threshold)}), DType::kF32);
}

// An unsure prediction is a short mean of many embeddings, in which the end token's is often the largest
// part. Fed back, it would move the end forward at every step. So a row becomes the end token's embedding if
// its share of that is above the threshold, and otherwise loses that share.
Estimator deciding_the_end(const SmoothieModel& model, double threshold, int32_t entry,
                           const Estimator& next) {
  Device& device = model.device();
  const int64_t width = model.text().embeddings->width;
  const float* end = &model.text().embeddings->values[entry * width];
  const double square = std::inner_product(end, end + width, end, 1e-20);
  std::vector<float> to_share, negated, scales(2 * width), shifts(2 * width);
  for (int64_t c = 0; c < width; ++c) {
    to_share.push_back(static_cast<float>(end[c] / square));
    negated.push_back(-end[c]);
    scales[width + c] = -1;
    shifts[width + c] = end[c];
  }
  return [next, sides = two_sides_of(device, threshold), to_share = upload(device, to_share, width),
          negated = upload(device, negated), scales = upload(device, scales, width),
          shifts = upload(device, shifts, width)](const Tensor& output, bool decodes) {
    const Tensor share = linear(output, to_share), rest = linear(share, negated, {.residual = output});
    return next(modulate(rest, scales, shifts, nearest_tokens(sides, share)), decodes);
  };
}

// Training shows embeddings of only one length.
Estimator rescaling(const SmoothieModel& model, double rms, const Estimator& next) {
  const int64_t width = model.text().embeddings->width;
  const Tensor gain = upload(model.device(), std::vector(width, static_cast<float>(rms)), width);
  return [gain, next](const Tensor& output, bool decodes) {
    constexpr float kAgainstZeroRows = 1e-20f;
    return next(rms_norm(output, gain, kAgainstZeroRows, DType::kF32), decodes);
  };
}

// Simplex's top token, but the end token is forbidden unless it is more probable than the threshold.
Estimator ending_late(const SimplexModel& model, double threshold, int32_t entry) {
  Device& device = model.device();
  std::vector<float> is_end(model.state_width());
  is_end[entry] = 1;
  return [&model, &device, entry, sides = two_sides_of(device, threshold), is_end = upload(device, is_end),
          growths = upload(device, std::vector{kForbidEnd, 0.f})](const Tensor& output, bool /*decodes*/) {
    const Logits logits = model.logits(output);
    const Choice top = choose_tokens(logits, {}), allowed = empty_choice(logits, 1);
    const Tensor ending = add_gated(zeros(device, output.rows(), 1), top.confidence, is_end, top.token);
    const Tensor none_seen = zeros(device, output.rows(), 2, DType::kI32);
    const Tensor growth = take_rows(growths, RowIndex(nearest_tokens(sides, ending)));
    pick_tokens(logits, {}, {.seen = top.token, .seen_ranges = none_seen, .end = entry, .end_growth = growth},
                allowed);
    return model.estimate_of(allowed.token);
  };
}

}  // namespace

Estimator adjusted_estimator(const SmoothieModel& model, const SolverConfig& config, Token end) {
  Estimator estimate = std::bind_front(&SmoothieModel::estimate, &model);
  if (const auto* simplex = dynamic_cast<const SimplexModel*>(&model))
    return config.end_probability > 0 ? ending_late(*simplex, config.end_probability, model.entry_of(end))
                                      : estimate;
  if (config.strength > 0) estimate = rescaling(model, config.strength, estimate);
  if (config.end_threshold > 0)
    estimate = deciding_the_end(model, config.end_threshold, model.entry_of(end), estimate);
  return estimate;
}

// While a word's place is unsure, two neighbours both lean to it, and each then takes its own lean for
// evidence. So x loses its part along its rival y, x - r·y·⟨x, y⟩/|y|², and its second choice gets the
// strength. As r < 1, a row that equals its rival, as padding does, stays as it is.
Repulsion repulsion(const SmoothieModel& model, const SolverConfig& config) {
  const bool is_simplex = dynamic_cast<const SimplexModel*>(&model) != nullptr;
  if (config.repulsion == 0 || config.strength == 0 || is_simplex || !model.text().conditional) return {};
  const int64_t width = model.text().embeddings->width;
  const auto factor = static_cast<float>(-config.repulsion / (width * config.strength * config.strength));
  const Tensor to_shares = upload(model.device(), std::vector(width * width, factor), width);
  const Estimator rescale =
      rescaling(model, config.strength, std::bind_front(&SmoothieModel::estimate, &model));
  return [to_shares, rescale](const Tensor& estimates, const RowIndex& rivals) {
    const Tensor rival = take_rows(estimates, rivals),
                 shares = linear(product_of(estimates, rival), to_shares);
    overwrite(estimates, rescale(sum_of(estimates, product_of(shares, rival)), false).embeddings);
  };
}

}  // namespace dlm
