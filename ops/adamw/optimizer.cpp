#include "ops/adamw/optimizer.h"

#include <algorithm>

#include "ops/copy/copy.h"
#include "ops/muon/muon.h"
#include "ops/schedule/curve.h"

namespace dlm {

AdamW::AdamW(const Parameters& parameters, const AdamWOptions& options)
    : parameters_(parameters), options_(options) {
  expect(static_cast<bool>(parameters.gradients()), "AdamW: allocate the parameters first, with gradients");
  for (Tensor* buffer : {&first_, &second_}) *buffer = empty_like(parameters.values());
  if (options.ema > 0) average_ = empty_like(parameters.values());
  start();
}

void AdamW::start() {
  fill_zero(first_);
  fill_zero(second_);
  if (average_) overwrite(average_, parameters_.values());
  steps_ = 0;
}

void AdamW::step(float learning_rate) {
  update(steps_++, Group::kMatrices, Group::kSchedule, learning_rate, Tensor(first_.device(), 1, 1));
  fill_zero(parameters_.gradients());
}

void AdamW::update(int64_t number, Group first, Group last, float learning_rate, const Tensor& norm) const {
  const int64_t begin = parameters_.span(first).first,
                end = parameters_.span(last).first + parameters_.span(last).count;
  if (begin == end) return;
  squared_norm(parameters_.gradients().col_range(begin, end - begin), norm);
  const auto done = static_cast<double>(number + 1);
  for (Group group = first; group <= last; group = Group{static_cast<int>(group) + 1}) {
    update_group(group, norm,
                 {.learning_rate = learning_rate,
                  .beta1 = options_.beta1,
                  .beta2 = options_.beta2,
                  .eps = options_.eps,
                  .weight_decay = group == Group::kMatrices ? options_.weight_decay : 0,
                  .first_correction = static_cast<float>(1 / (1 - std::pow(options_.beta1, done))),
                  .second_correction = static_cast<float>(1 / (1 - std::pow(options_.beta2, done))),
                  .clip = options_.clip,
                  .ema_decay = std::min(options_.ema, static_cast<float>((1 + done) / (10 + done))),
                  .limit = group == Group::kSchedule ? ScheduleCurve::kLimit : INFINITY});
  }
}

// Muon takes its matrices, and AdamW takes each stretch of the flat buffers between them.
void AdamW::update_group(Group group, const Tensor& norm, const AdamSettings& settings) const {
  const Tensor rounded = group == Group::kMatrices ? parameters_.rounded() : Tensor();
  const auto part = [&](int64_t first, int64_t rows, int64_t cols) -> MuonMatrix {
    const auto of = [&](const Tensor& flat) { return flat ? flat.reshaped(rows, cols, first) : flat; };
    return {{of(parameters_.values()), of(first_), of(second_), of(average_), of(rounded)},
            of(parameters_.gradients())};
  };
  const auto take_stretch = [&](int64_t first, int64_t end) {
    if (first == end) return;
    const auto [state, gradient] = part(first, 1, end - first);
    adamw_step(state, gradient, norm, settings);
  };
  const Parameters::Span span = parameters_.span(group);
  std::vector<MuonMatrix> matrices;
  int64_t done = span.first;
  for (const Parameters::Entry& entry : parameters_.entries()) {
    if (options_.muon == 0 || entry.group != group || !entry.is_block_matrix()) continue;
    take_stretch(done, entry.offset);
    matrices.push_back(part(entry.offset, entry.rows, entry.cols));
    done = entry.offset + entry.rows * entry.cols;
  }
  take_stretch(done, span.first + span.count);
  AdamSettings faster = settings;
  faster.learning_rate *= options_.muon;
  muon_step(std::move(matrices), norm, faster);
}

}  // namespace dlm
