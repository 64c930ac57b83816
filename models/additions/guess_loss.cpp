#include "models/additions/guess_loss.h"

#include <utility>

#include "engine/tape.h"
#include "ops/copy/copy.h"
#include "ops/loss/loss.h"

namespace dlm {
namespace {

constexpr float kSpared = 0.25f;

}  // namespace

GuessLoss::GuessLoss(Device& device, const ClockConfig& config, std::span<const Noised> rows,
                     const Step& step) {
  if (config.guess_weight == 0) return;
  const double spared_share = step.trains_schedule ? kSpared : 0,
               paying_share = (1 - config.reconstruction_share) * (1 - spared_share);
  const Stream draws = random_stream(step.seed, Purpose::kSelfConditioning, step.number, 1);
  std::vector<float> weights;
  std::vector<int32_t> reconstructing, spared;
  for (const Noised& row : rows) {
    const bool is_spared = !row.reconstructs && draws.uniform(row.example->number) < spared_share;
    for (int i = 0; i < row.size(); ++i) {
      const auto own = static_cast<int32_t>(weights.size());
      reconstructing.push_back(row.reconstructs ? own : -1);
      spared.push_back(is_spared ? own : -1);
      weights.push_back(
          row.reconstructs || is_spared ? 0 : config.guess_weight * row.scored(i, step) / paying_share);
    }
  }
  weights_ = upload(device, weights);
  if (!step.trains_schedule) return;
  reconstructing_ = RowIndex(device, reconstructing);
  spared_ = RowIndex(device, spared);
}

Tensor GuessLoss::shielded(Tensor gamma) const {
  if (!spared_.index || !Tape::wants(gamma)) return gamma;
  const Gradient dgamma = gamma.gradient();
  Tape::record([*this, dgamma, output = gamma.track()] {
    const Tensor dy = output.take();
    pass_gradient(dgamma,
                  add_rows(take_rows(dy, reconstructing_), cast(dy, DType::kF32, 1 / kSpared), spared_));
  });
  return gamma;
}

void GuessLoss::add(const Tensor& total, const Tensor& cross_entropy) const {
  if (weights_) add_loss(total, cross_entropy, weights_);
}

void scatter(Noised& row, const Clock& clock, const Step& step) {
  // In a sliding group of four, enough latents follow a clean token already.
  const double share = clock.slides() ? 1 - 4.0 / clock.window() : 1;
  const Stream draws = random_stream(step.seed, Purpose::kTime, step.number, 1);
  const int32_t number = row.example->number;
  if (step.trains_schedule || draws.uniform(number) >= share) return;
  const std::vector<float> times = std::exchange(row.times, {});
  for (int i = 0; i < std::ssize(times); ++i) {
    const float rate = clock.slides() ? draws.uniform(number, (i + row.shift) / clock.window(), 1) : 0.25f;
    const bool is_finished = draws.uniform(number, i, 2) < rate && i + 1 < std::ssize(times);
    if (clock.slides()) row.shown.push_back(is_finished ? filled_token(*row.example, i) : kNoToken);
    if (clock.slides() && is_finished) continue;
    row.places.push_back(i);
    row.times.push_back(is_finished ? 0 : draws.uniform(number, i, 3) < 0.3f ? 1 : times[i]);
  }
}

}  // namespace dlm
