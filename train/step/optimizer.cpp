#include "train/step/optimizer.h"

#include <algorithm>

namespace dlm {

double learning_rate_factor(const TrainConfig& config, int64_t step) {
  const double rising = static_cast<double>(step + 1) / std::max(1, config.warmup);
  const double falling = (config.steps - step) / std::max(1.0, config.decay_share * config.steps);
  return std::clamp(std::min(rising, falling), 0.0, 1.0);
}

Optimizer::Optimizer(const Parameters& parameters, const TrainConfig& config)
    : AdamW(parameters, {.beta1 = static_cast<float>(config.beta1),
                         .beta2 = static_cast<float>(config.beta2),
                         .eps = static_cast<float>(config.eps),
                         .weight_decay = static_cast<float>(config.weight_decay),
                         .clip = static_cast<float>(config.clip),
                         .muon = static_cast<float>(config.muon),
                         .ema = static_cast<float>(config.ema)}),
      config_(config) {}

void Optimizer::update(int64_t number, const Tensor& squared_norms) const {
  const auto part = [&](int column, Group first, Group last, double learning_rate) {
    AdamW::update(number, first, last,
                  static_cast<float>(learning_rate * learning_rate_factor(config_, number)),
                  squared_norms.col_range(column, 1));
  };
  part(0, Group::kMatrices, Group::kVectors, config_.learning_rate);
  part(1, Group::kTable, Group::kTable, config_.table_learning_rate);
  part(2, Group::kSchedule, Group::kSchedule, config_.schedule_learning_rate);
}

}  // namespace dlm
