#include "train/run/run.h"

#include <fmt/format.h>

#include "engine/tools/profiler.h"

namespace dlm {
namespace {

constexpr const char* kInheritedLoss = "init.loss";

}  // namespace

Run::Run(RunOptions options, Ranks& ranks, Notice notice)
    : options_(std::move(options)), ranks_(ranks), notice_(std::move(notice)), folder_(options_.folder) {
  if (!is_new()) options_.device.tuning = {folder_.tuning(), true};
  Venue venue{options_.device, ranks_, options_.is_dry};
  if (options_.minutes) venue.deadline = now() + 60 * *options_.minutes;
  expect_agreement(ranks_, {{"--stop-at", concat(options_.stop_at)},
                            {"--minutes", fmt::format("{}", options_.minutes.value_or(0))}});
  if (is_new() && writes()) folder_.expect_unused();
  Resolved made = is_new() ? resolve(*options_.origin, venue, notice_) : reopen();
  recipe_ = std::move(made.recipe);
  parent_ = std::move(made.parent);
  device_ = std::move(made.device);
  data_ = std::move(made.data);
  if (!data_) {
    plan_ = plan_full_rows(recipe_, options_.device);
    return;
  }
  if (was_finished() && options_.is_dry)
    throw InputError(folder_.path() + ": this run has finished, so there is nothing to forecast");
  if (was_finished()) {
    Safetensors(folder_.weights("ema")).check_seal();
    return;
  }
  text_ = recipe_.text_shape(dataset().tokenizer, dataset().embeddings);
  facts_ = facts_of(recipe_, *device_, dataset());
  if (!data_->change.empty()) facts_["migration"] = data_->change;
  if (!is_new()) note_other_machine(folder_, facts_, notice_);
  expect_agreement(ranks_, facts_);
  plan_ = plan_memory(recipe_, dataset(), options_.device);
}

Resolved Run::reopen() {
  Resolved stored{folder_.recipe()};
  if (folder_.is_export())
    throw InputError(folder_.path() + ": an export cannot be resumed; start a new run from it with --init");
  Recipe& recipe = stored.recipe;
  expect_same_recipe(folder_, recipe);
  if (writes()) folder_.lock();
  recipe.check();
  recipe.sample.resolved(recipe.model, false);
  expect_work_for(ranks_.count(), recipe.train);
  stored.device = options_.device.open(recipe.train.precision, options_.is_dry);
  stored.data = data_for_resuming(folder_, recipe, notice_);
  return stored;
}

Workload Run::workload() const {
  if (!data_) return random_workload(recipe_);
  Workload workload{recipe_, text_, dataset().train, data_summary(recipe_.data.files)};
  workload.kept_bytes = KeptRows::bytes_for(data_->tokens);
  return workload;
}

void Run::start() {
  if (!was_finished()) {
    reserve_memory(*device_, plan_, recipe_);
    verify(data_->tokens.train);
    if (!only_converts())
      trainer_.emplace(*device_, recipe_, text_, *dataset().train, ranks_, Trainer::kBlank);
    ranks_.on_leader([this] { is_new() ? create_folder() : update_folder(); });
    parent_.reset();
  }
  if (writes()) overlap_ = trained_texts(folder_).overlap(dataset().valid);
}

void Run::create_folder() {
  folder_.create(recipe_, dataset(), [this] {
    keep_data(folder_, *data_, !only_converts());
    if (!table_of(*device_).empty()) write_file(folder_.tuning(), table_of(*device_));
    if (parent_) save_first_weights();
    record_start(folder_, facts_, ranks_.count());
  });
}

void Run::save_first_weights() {
  const auto start = [this](const Parameters& all, const Parameters::Entry& entry, const TakeValues& take) {
    parent_->start(all, entry, recipe_, *dataset().train, take);
  };
  if (only_converts()) {  // from file to file, so a model of any size takes little memory
    const std::unique_ptr<Device> shapes = options_.device.open(recipe_.train.precision, true);
    const std::unique_ptr<Model> model = make_model(*shapes, recipe_.model, text_);
    Facts metadata = folder_.ties();
    metadata.emplace("step", "0");
    const auto values_of = [&](size_t, const auto& entry, const auto& take) {
      start(model->parameters(), entry, take);
    };
    return save_values(folder_.averaged_weights(), model->parameters(), {""}, values_of, metadata);
  }
  // Every rank then loads this checkpoint, as after a kill, and the parent is never needed again.
  Parameters& parameters = trainer_->model().parameters();
  std::vector<float> values;
  for (const Parameters::Entry& entry : parameters.entries()) {
    values.clear();
    values.reserve(entry.rows * entry.cols);
    start(parameters, entry, appending_to(values));
    parameters.set(entry, values);
  }
  trainer_->restart_optimizer();
  facts_[kInheritedLoss] = fmt::format("{}", loss_on_first_rows(*trainer_, recipe_.train, *dataset().train));
  save_checkpoint(folder_.checkpoint(), *trainer_, {}, folder_.ties());
}

void Run::update_folder() {
  // Validations on other rows are not held to the best so far.
  if (!data_->change.empty() && is_present(folder_.checkpoint())) {
    const int64_t step = load_checkpoint(folder_.checkpoint(), *trainer_).step;
    save_checkpoint(folder_.checkpoint(), *trainer_, {.step = step}, folder_.ties());
  }
  record_start(folder_, facts_, ranks_.count());
  keep_data(folder_, *data_, !only_converts());
}

int64_t Run::train(TrainingObserver& observer) {
  return steps_done_ =
             trainer_ ? run_loop(*trainer_, recipe_, dataset(), overlap_, folder_, options_.stop_at, observer)
                      : recipe_.train.steps;
}

void Run::finish() {
  if (steps_done_ != recipe_.train.steps) return;
  if (trainer_) {
    expect_no_divergence(*trainer_, recipe_.train, *dataset().train,
                         std::strtod(folder_.first_start()[kInheritedLoss].c_str(), nullptr));
  }
  ranks_.most(0);  // no rank reads the rows any more
  if (writes()) KeptRows(folder_.path()).drop_training();
}

}  // namespace dlm
