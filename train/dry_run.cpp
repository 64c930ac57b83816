#include "train/dry_run.h"

#include <utility>

#include "train/trainer.h"

namespace dlm {
namespace {

class CountingDevice {
 public:
  CountingDevice(const std::string& name, const Recipe& recipe)
      : precision_(recipe.train.precision),
        device_(open_device(name, {.shape_only = true, .tf32 = precision_ == "tf32", .tally = &tally_})) {}

  Device& get() const { return *device_; }
  DType compute() const { return compute_type(precision_, *device_); }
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

}  // namespace

DryRun count_training(const Workload& workload, const std::string& device) {
  const TrainConfig& config = workload.recipe.train;
  CountingDevice counting(device, workload.recipe);
  Trainer trainer(counting.get(), workload.recipe, workload.text, *workload.rows);
  trainer.step(0);
  counting.take();
  trainer.step(1);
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
  model->parameters().allocate(counting.get(), counting.compute(), false);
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
