#include "train/run/plan.h"

#include <algorithm>

#include "engine/memory/limit.h"
#include "train/recipe/resolve.h"
#include "train/run/loop.h"
#include "train/step/trainer.h"
#include "train/tools/workload.h"

namespace dlm {
namespace {

// Rows only estimate a micro-batch's memory, so several candidates are tried. A run longer than the scan may
// later meet a slightly larger one, for which the arena then grows.
constexpr int64_t kCandidates = 8, kMostScannedExamples = 1 << 21, kMostTriedExamples = 1 << 14,
                  kMostTriedRows = 1 << 23;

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
  const int64_t affordable = std::min(ceil_div(kMostTriedExamples, config.batch),
                                      ceil_div(kMostTriedRows, sizes[0].first * config.micro_batches()));
  for (int64_t i = 0; i < std::min({kCandidates, affordable, std::ssize(sizes)}); ++i)
    steps.push_back(sizes[i].second);
  return steps;
}

MemoryPlan plan_for(const Recipe& recipe, const TextShape& text, const Dataset& dataset,
                    const DeviceChoice& choice) {
  const std::unique_ptr<Device> device = choice.open(recipe.train.precision, true);
  if (recipe.train.steps == 0) return {make_model(*device, recipe.model, text)->parameters().count()};
  Trainer trainer(*device, recipe, text, *dataset.train);
  MemoryPlan plan{trainer.model().parameters().count(), device->arena().in_use()};
  for (const int64_t step : largest_steps(recipe.train, *dataset.train, trainer.model())) trainer.step(step);
  validate(*trainer.averaged_model(), recipe, dataset, trainer.ranks());
  plan.peak_bytes = device->arena().peak();
  return plan;
}

std::string advice_on_memory(const MemoryPlan& plan, const Recipe& recipe) {
  const TrainConfig& config = recipe.train;
  if (2 * plan.state_bytes <= plan.peak_bytes) {
    return concat("lower train.micro_batch (", config.rows_per_micro_batch(), " of train.batch's ",
                  config.batch, " examples) or data.context (", recipe.data.context, ")");
  }
  const std::string need = concat(plan.parameters, " parameters need ", plan.state_bytes >> 20, " MiB, so ");
  const NetworkConfig& network = recipe.model.network;
  if (!recipe.run.has_parent())
    return concat(need, "lower model.width (", network.width, ") or model.layers (", network.layers, ")");
  const bool sums = config.exact_sum && config.micro_batches() > 1;
  return concat(need, sums ? "set train.exact_sum=false, which saves 8 bytes each, or " : "",
                "start from a smaller model");
}

}  // namespace

DeviceChoice DeviceChoice::for_planning() const {
  const auto is_gpu = [](const DeviceListing& device) { return device.name.starts_with("cuda"); };
  if (name != "cuda" || std::ranges::any_of(list_devices(), is_gpu)) return *this;
  return {.name = "cpu", .stands_in = true};
}

MemoryPlan plan_memory(const Recipe& recipe, const Dataset& dataset, const DeviceChoice& choice) {
  return plan_for(recipe, recipe.text_shape(dataset.tokenizer, dataset.embeddings), dataset, choice);
}

MemoryPlan plan_full_rows(const Recipe& recipe, const DeviceChoice& choice) {
  Workload full = random_workload(recipe);
  full.recipe.train.steps = 1;  // all are alike
  return plan_for(
      full.recipe, full.text,
      {Tokenizer::train({}, recipe.data.vocabulary), full.rows, {full.rows}, full.text.conditional}, choice);
}

double mean_tokens(const Corpus& corpus) {
  const std::vector<int64_t> rows = spaced_rows(corpus, 1024);
  double tokens = 0;
  for (const int64_t row : rows) tokens += corpus.shape(row).prompt + corpus.shape(row).target;
  return tokens / rows.size();
}

void fit_micro_batch(Recipe& recipe, const Dataset& dataset, const DeviceChoice& choice) {
  constexpr double kUsable = 0.9;  // the driver and the libraries take some
  TrainConfig& config = recipe.train;
  const double memory = kUsable * choice.open(config.precision, true)->own_bytes();
  const double tokens = config.batch * mean_tokens(*dataset.train);
  auto parts = static_cast<int64_t>(std::ceil(tokens / (memory > 0 ? 8192 : 512)));
  for (;; parts = ceil_div(config.batch, config.micro_batch - 1)) {
    config.micro_batch = static_cast<int>(ceil_div(config.batch, parts));
    if (memory == 0 || config.micro_batch == 1) return;
    const MemoryPlan plan = plan_memory(recipe, dataset, choice);
    if (plan.reserve_bytes() <= memory || plan.state_bytes > memory) return;
  }
}

void expect_step_within_limits(const TrainConfig& config) {
  constexpr int kMostInStep = 1 << 16, kMostInMicroBatch = 1 << 13;
  if (config.batch > kMostInStep)
    throw InputError(
        concat("train.batch is ", config.batch, ", and a step has at most ", kMostInStep, " examples"));
  if (config.rows_per_micro_batch() > kMostInMicroBatch) {
    throw InputError(concat("a micro-batch would have ", config.rows_per_micro_batch(),
                            " of train.batch's examples; set train.micro_batch to ", kMostInMicroBatch,
                            " or less"));
  }
}

void reserve_memory(Device& device, const MemoryPlan& plan, const Recipe& recipe) {
  try {
    device.arena().reserve(plan.reserve_bytes());
  } catch (const OutOfMemory& refusal) {
    throw InputError(concat(refusal.cause, "; ", advice_on_memory(plan, recipe)));
  }
}

}  // namespace dlm
