#include "train/tools/forecast.h"

#include <utility>

#include "data/corpus/trained_texts.h"
#include "engine/tools/op_watch.h"
#include "ops/check/estimate.h"
#include "train/run/loaded_run.h"
#include "train/step/trainer.h"

namespace dlm {
namespace {

// The work that the ops' formulas need, which is the same on every device.
class Formulas : public OpWatch {
 public:
  void on_op(Device& device, const char* name, const void* op, const Call& run) override {
    const OpDescription work = describe(device, name, op);
    counts.entries.push_back({name, {work.kind, work.flops, work.bytes(), work.arithmetic}, 1});
    flops += work.flops;
    run();
  }

  Tally::Counts counts;
  double flops = 0;
};

class CountingDevice {
 public:
  CountingDevice(const std::string& name, const Recipe& recipe)
      : precision_(recipe.train.precision),
        device_(open_device(name, {.shape_only = true, .tf32 = precision_ == "tf32", .tally = &tally_})) {}

  Device& get() const { return *device_; }
  // A trainer whose first step, which also prepares what later ones keep, is done and not counted.
  std::unique_ptr<Trainer> started_trainer(const Recipe& recipe, const Workload& workload) {
    auto trainer = std::make_unique<Trainer>(*device_, recipe, workload.text, *workload.rows);
    trainer->step(0);
    take();
    return trainer;
  }
  Tally::Counts take() { return std::exchange(tally_.counts, {}); }

  DryRun result(std::string workload, int64_t sequences, const Tally::Counts& counts) const {
    if (std::ranges::none_of(counts.entries, [](const Tally::Entry& entry) { return entry.launches > 0; }))
      throw InputError("--dry-run counts a GPU's launches: give --device cuda, which needs no GPU");
    return {std::move(workload), resolved_precision(precision_, *device_), sequences, device_->arena().peak(),
            estimate(counts, device_->options().tf32)};
  }

 private:
  std::string precision_;
  Tally tally_;
  std::unique_ptr<Device> device_;
};

struct StepCost {
  double flops, seconds;
};

// The mean over a few steps of `batch` examples.
StepCost step_cost(const Workload& workload, int batch, const ForecastOptions& options) {
  constexpr int64_t kLeastExamples = 256, kMostSteps = 8;
  Recipe recipe = workload.recipe;
  recipe.train.micro_batch = recipe.train.rows_per_micro_batch();
  recipe.train.batch = batch;
  CountingDevice counting(options.device, recipe);
  const std::unique_ptr<Trainer> trainer = counting.started_trainer(recipe, workload);
  Formulas formulas;
  const int64_t steps = std::min(ceil_div(kLeastExamples, batch), kMostSteps);
  for (int64_t step = 1; step <= steps; ++step) trainer->step(step);
  const Estimate cost =
      estimate(options.stands_in ? formulas.counts : counting.take(), counting.get().options().tf32);
  // The formulas lack the kernels' further launches and passes over memory. At full size the real counts take
  // 1.15 to 1.22 times as long.
  const double seconds = cost.seconds() * (options.stands_in ? 1.2 : 1);
  return {formulas.flops / steps, cost.kernels > 0 ? seconds / steps : NAN};
}

// What the gradients' sum adds to a step. Round a ring, each rank sends 2(n - 1)/n of the buffer. The blocks'
// three quarters of it can leave during the last backward pass, which is two thirds of a micro-batch.
double seconds_of_sum(int64_t bytes, int ranks, double micro_batch_seconds) {
  const Rates rates;
  const double rate = ranks <= rates.gpus_in_node ? rates.within_node : rates.between_nodes;
  const double seconds = 2.0 * (ranks - 1) / ranks * bytes / rate;
  return seconds - std::min(0.75 * seconds, micro_batch_seconds * 2 / 3);
}

}  // namespace

Forecast forecast(const Workload& workload, const MemoryPlan& plan, const ForecastOptions& options) {
  const TrainConfig& config = workload.recipe.train;
  expect_work_for(options.ranks, config);
  Forecast result{options.ranks, ceil_div(config.micro_batches(), options.ranks)};
  const StepCost whole = step_cost(workload, config.batch, options);
  const auto busiest = static_cast<int>(result.micro_batches * config.rows_per_micro_batch());
  result.step_seconds =
      busiest < config.batch ? step_cost(workload, busiest, options).seconds : whole.seconds;
  result.sum_seconds = seconds_of_sum(plan.parameters * size_of(config.exact_sum ? DType::kI64 : DType::kF32),
                                      options.ranks, result.step_seconds / result.micro_batches);
  result.step_seconds += result.sum_seconds;
  result.steps = options.minutes ? std::ceil(60 * *options.minutes / result.step_seconds) : config.steps;
  const double length = mean_tokens(*workload.rows);
  result.tokens = std::round(result.steps * config.batch * length);
  result.flops = result.steps * whole.flops;

  // A checkpoint holds the weights, their average and two moments, and the average is also kept as it ended
  // and as it was at its best.
  constexpr int64_t kLogLineBytes = 250;
  const int64_t weights = plan.parameters * size_of(DType::kF32);
  const double hashes = workload.text.conditional ? 2 : std::ceil(length / kHashedPiece);  // for a row
  result.checkpoint_bytes = 4 * weights;
  result.disk_bytes =
      result.checkpoint_bytes + (config.valid_rows > 0 ? 2 : 1) * weights +
      (workload.text.embeddings ? std::ssize(workload.text.embeddings->values) * size_of(DType::kF32) : 0) +
      (workload.is_random ? 0 : std::llround(hashes * sizeof(uint64_t)) * workload.rows->size()) +
      workload.kept_bytes + config.steps / config.log_every * kLogLineBytes;
  return result;
}

DryRun count_training(const Workload& workload, const std::string& device) {
  const TrainConfig& config = workload.recipe.train;
  CountingDevice counting(device, workload.recipe);
  counting.started_trainer(workload.recipe, workload)->step(1);
  return counting.result(concat("a training step of ", config.batch, " rows in micro-batches of ",
                                config.rows_per_micro_batch(), ", on ", workload.summary),
                         config.batch, counting.take());
}

DryRun count_sampling(const Workload& workload, int batch, const std::string& device) {
  const Recipe& recipe = workload.recipe;
  SampleConfig config = recipe.sample.resolved(recipe.model, recipe.run.conditional);
  if (config.max_tokens == 0) config.max_tokens = workload.target;
  CountingDevice counting(device, recipe);
  const std::unique_ptr<Model> model = make_model(counting.get(), recipe.model, workload.text);
  load_for_sampling(*model, recipe, "");
  // Every token reads as 0, which therefore must not end a text.
  SampleRequest request{batch, [&](int64_t i) { return workload.prompt(0, i); },
                        std::max(workload.text.end, 1), 0, batch};
  std::vector<Tally::Counts> calls;
  request.after_call = [&] { calls.push_back(counting.take()); };
  generate(*model, config, request, [](int64_t, const Sample&) {});
  const size_t middle = calls.size() / 2;
  return counting.result(
      concat("call ", middle + 1, " of ", calls.size(), " for ", batch, batch == 1 ? " text" : " texts",
             " with the sampler ", config.sampler, ", from ", workload.summary),
      batch, calls[middle]);
}

}  // namespace dlm
