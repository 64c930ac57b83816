#include "train/plan.h"

#include <algorithm>

#include "engine/profiler.h"
#include "train/trainer.h"
#include "train/validation.h"

namespace dlm {
namespace {

// Rows only estimate a micro-batch's memory, so several candidates are tried. A run longer than the scan may
// later meet a slightly larger one, for which the arena then grows.
constexpr int64_t kCandidates = 8, kMostScannedExamples = 1 << 21;

std::vector<int64_t> largest_steps(const TrainConfig& config, const Corpus& corpus, const Model& model) {
  std::vector<std::pair<int64_t, int64_t>> sizes;
  for (int64_t step = 0; step < std::min<int64_t>(config.steps, ceil_div(kMostScannedExamples, config.batch));
       ++step) {
    int64_t largest = 0, rows = 0;
    for (int i = 0; i < config.batch; ++i) {
      if (i % config.rows_per_micro_batch() == 0) rows = 0;
      rows += model.training_rows(corpus.shape(scheduled_row(config, corpus.size(), step, i)));
      largest = std::max(largest, rows);
    }
    sizes.emplace_back(largest, step);
  }
  std::sort(sizes.rbegin(), sizes.rend());
  std::vector<int64_t> steps;
  for (int64_t i = 0; i < std::min(kCandidates, std::ssize(sizes)); ++i) steps.push_back(sizes[i].second);
  return steps;
}

}  // namespace

MemoryPlan plan_memory(const Recipe& recipe, const Dataset& dataset, const DeviceChoice& choice) {
  const std::unique_ptr<Device> device = choice.open(recipe.train.precision, true);
  Trainer trainer(*device, recipe, recipe.text_shape(dataset.tokenizer, dataset.embeddings), *dataset.train);
  MemoryPlan plan{trainer.model().parameters().count(), device->arena().in_use()};
  for (const int64_t step : largest_steps(recipe.train, *dataset.train, trainer.model())) trainer.step(step);
  validate(*trainer.averaged_model(), recipe, dataset, trainer.ranks());
  plan.peak_bytes = device->arena().peak();
  return plan;
}

int steps_until(double deadline, const Recipe& recipe, const Dataset& dataset, const DeviceChoice& choice,
                Ranks& ranks) {
  constexpr double kLongestTrial = 6, kTrialShare = 0.03;
  constexpr int kLeastSteps = 3;
  const std::unique_ptr<Device> device = choice.open(recipe.train.precision);
  Trainer trainer(*device, recipe, recipe.text_shape(dataset.tokenizer, dataset.embeddings), *dataset.train,
                  ranks);
  trainer.step(0);
  device->synchronize();
  const double start = now(), trial = std::min(kLongestTrial, kTrialShare * (deadline - start));
  std::vector<double> times;
  while (std::ssize(times) < kLeastSteps || ranks.gather(start + trial - now()).front() > 0) {
    const double began = now();
    trainer.step(std::ssize(times) + 1);
    device->synchronize();
    times.push_back(now() - began);
  }
  // The median, since the first steps also fault memory in, and any may meet a busy machine.
  std::sort(times.begin(), times.end());
  const double step_seconds = times[times.size() / 2], before = now();
  validate(*trainer.averaged_model(), recipe, dataset, ranks);
  const double validation_seconds = now() - before, left = deadline - now();
  const int every = recipe.train.valid_every;
  const double fit = every > 0 ? left / (step_seconds + validation_seconds / every)
                               : (left - kValidationsInRun * validation_seconds) / step_seconds;
  return static_cast<int>(std::clamp<double>(ranks.gather(fit).front(), 1, INT32_MAX));
}

}  // namespace dlm
