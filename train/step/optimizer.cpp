#include "train/step/optimizer.h"

#include <algorithm>

#include "ops/copy/copy.h"
#include "ops/muon/muon.h"
#include "ops/schedule/curve.h"

namespace dlm {
namespace {

// A block's parameters have its number in their names, as blocks.3.up.weight has.
bool is_matrix_of_block(const Parameters::Entry& entry) {
  return entry.group == Group::kMatrices && entry.name.find_first_of("0123456789") != std::string::npos;
}

}  // namespace

double learning_rate_factor(const TrainConfig& config, int64_t step) {
  const double rising = static_cast<double>(step + 1) / std::max(1, config.warmup);
  const double falling = (config.steps - step) / std::max(1.0, config.decay_share * config.steps);
  return std::clamp(std::min(rising, falling), 0.0, 1.0);
}

Optimizer::Optimizer(const Parameters& parameters, const TrainConfig& config)
    : parameters_(parameters), config_(config) {
  for (Tensor* buffer : {&first_, &second_}) *buffer = empty_like(parameters.values());
  if (config.ema > 0) average_ = empty_like(parameters.values());
  start();
}

void Optimizer::start() {
  fill_zero(first_);
  fill_zero(second_);
  if (average_) overwrite(average_, parameters_.values());
}

void Optimizer::update(int64_t step, const Tensor& squared_norms) {
  struct Part {
    std::vector<Group> groups;  // neighbours in the flat buffer
    double learning_rate;
  };
  const Part parts[kNorms] = {{{Group::kMatrices, Group::kVectors}, config_.learning_rate},
                              {{Group::kTable}, config_.table_learning_rate},
                              {{Group::kSchedule}, config_.schedule_learning_rate}};
  const auto done = static_cast<double>(step + 1);
  const auto beta1 = static_cast<float>(config_.beta1), beta2 = static_cast<float>(config_.beta2);
  AdamSettings settings{.beta1 = beta1,
                        .beta2 = beta2,
                        .eps = static_cast<float>(config_.eps),
                        .first_correction = static_cast<float>(1 / (1 - std::pow(beta1, done))),
                        .second_correction = static_cast<float>(1 / (1 - std::pow(beta2, done))),
                        .clip = static_cast<float>(config_.clip),
                        .ema_decay = static_cast<float>(std::min(config_.ema, (1 + done) / (10 + done)))};
  for (int i = 0; i < kNorms; ++i) {
    const Parameters::Span first = parameters_.span(parts[i].groups.front()),
                           last = parameters_.span(parts[i].groups.back());
    const Tensor gradient =
                     parameters_.gradients().col_range(first.first, last.first + last.count - first.first),
                 norm = squared_norms.col_range(i, 1);
    if (gradient.size() == 0) continue;
    squared_norm(gradient, norm);
    for (const Group group : parts[i].groups) {
      settings.learning_rate =
          static_cast<float>(parts[i].learning_rate * learning_rate_factor(config_, step));
      settings.weight_decay = group == Group::kMatrices ? static_cast<float>(config_.weight_decay) : 0;
      settings.limit = group == Group::kSchedule ? ScheduleCurve::kLimit : INFINITY;
      update_group(group, norm, settings);
    }
  }
}

// Muon takes its matrices one by one, and AdamW takes each stretch of the flat buffers between them.
void Optimizer::update_group(Group group, const Tensor& squared_norm, const AdamSettings& settings) const {
  const Tensor rounded = group == Group::kMatrices ? parameters_.rounded() : Tensor();
  const auto step = [&](auto* rule, int64_t first, int64_t rows, int64_t cols, const AdamSettings& own) {
    const auto of = [&](const Tensor& flat) { return flat ? flat.reshaped(rows, cols, first) : flat; };
    if (cols > 0) {
      rule({of(parameters_.values()), of(first_), of(second_), of(average_), of(rounded)},
           of(parameters_.gradients()), squared_norm, own);
    }
  };
  AdamSettings faster = settings;
  faster.learning_rate *= static_cast<float>(config_.muon);
  const Parameters::Span span = parameters_.span(group);
  int64_t done = span.first;
  for (const Parameters::Entry& entry : parameters_.entries()) {
    if (config_.muon == 0 || entry.group != group || !is_matrix_of_block(entry)) continue;
    step(adamw_step, done, 1, entry.offset - done, settings);
    step(muon_step, entry.offset, entry.rows, entry.cols, faster);
    done = entry.offset + entry.rows * entry.cols;
  }
  step(adamw_step, done, 1, span.first + span.count - done, settings);
}

}  // namespace dlm
