#include "train/run/run.h"

#include <fmt/format.h>

#include <algorithm>

#include "data/corpus/tokenised.h"
#include "engine/tools/profiler.h"
#include "train/recipe/recipe.h"
#include "train/run/loop.h"
#include "train/run/plan.h"
#include "train/run/run_folder.h"

namespace dlm {
namespace {

constexpr const char* kInheritedLoss = "init.loss";

bool reads_standard_input(const DataOptions& data) {
  return std::ranges::count(data.files, "-") + std::ranges::count(data.valid, "-") > 0;
}

}  // namespace

Run::Run(RunOptions options, Ranks& ranks, Notice notice)
    : started_(now()),
      options_(std::move(options)),
      ranks_(ranks),
      notice_(std::move(notice)),
      folder_(options_.folder) {
  recipe_ = is_new() ? new_recipe() : stored_recipe();
  settle_recipe();
  if (lacks_its_data(recipe_)) {
    plan_ = plan_full_rows(recipe_, options_.device);
    return;
  }
  load_data();
  expect_agreement(ranks_, facts_);
  expect_agreement(ranks_, {{"--stop-at", concat(options_.stop_at)},
                            {"--minutes", fmt::format("{}", options_.minutes.value_or(0))}});
  plan_ = plan_memory(recipe_, dataset(), options_.device);
}

// A recipe that names its tokenizer or packs its rows is not meant for the built-in task.
bool Run::lacks_its_data(const Recipe& recipe) const {
  const DataOptions& data = recipe.data;
  return options_.is_dry && is_new() && !recipe.run.has_parent() && data.files.empty() &&
         (!data.tokenizer.empty() || data.pack);
}

Recipe Run::new_recipe() const {
  const auto& [name, init, has_new_files, change] = *options_.origin;
  Recipe recipe = name.empty() ? RunFolder(init).recipe() : Recipe::load(name);
  if (name.empty() && has_new_files) recipe.data.valid.clear();
  if (name.empty() && recipe.train.steps == 0) recipe.train.steps = PretrainedModel::kUsualSteps;
  if (!init.empty()) skip_fade_ins(recipe, RunFolder(init));
  change(recipe);
  if (!init.empty()) recipe.run.init = init;
  recipe.run.conditional = holds_pairs(recipe.data) && !(lacks_its_data(recipe) && recipe.data.pack);
  if (writes()) folder_.expect_unused();
  expect_step_within_limits(recipe.train);
  return recipe;
}

Recipe Run::stored_recipe() {
  Recipe recipe = folder_.recipe();
  expect_same_recipe(folder_, recipe);
  if (writes()) folder_.lock();
  return recipe;
}

// Checks it, and completes it from the parent and the device.
void Run::settle_recipe() {
  const RunFacts& run = recipe_.run;
  if (is_new() && run.has_parent())
    parent_.emplace(run.init.empty() ? run.pretrained : run.init).hand_down(recipe_, notice_);
  recipe_.check();
  if (options_.is_dry && only_converts())
    throw InputError("--dry-run forecasts training, and a conversion has no steps");
  recipe_.sample.resolved(recipe_.model, false);
  expect_effect(recipe_, {.trains = true, .reads_data = true, .has_deadline = options_.minutes.has_value()});
  expect_work_for(ranks_.count(), recipe_.train);
  if (ranks_.count() > 1 && reads_standard_input(recipe_.data))
    throw InputError("several ranks cannot share standard input; give the data as a file");
  std::string& precision = recipe_.train.precision;
  device_ = options_.device.open(precision, options_.is_dry);
  precision = resolved_precision(precision, *device_);
}

void Run::load_data() {
  data_ = is_new() ? data_for_new_run(recipe_, parent_ ? parent_->folder() : nullptr, notice_)
                   : data_for_resuming(folder_, recipe_, notice_);
  text_ = recipe_.text_shape(dataset().tokenizer, dataset().embeddings);
  if (parent_) {
    const std::unique_ptr<Device> shapes = options_.device.open(recipe_.train.precision, true);
    parent_->expect_fit(recipe_, make_model(*shapes, recipe_.model, text_)->parameters());
  }
  facts_ = facts_of(recipe_, *device_, dataset());
  if (!is_new()) expect_same_data(folder_, facts_, notice_);
}

Workload Run::workload() const {
  return data_ ? Workload{recipe_, text_, dataset().train, data_summary(recipe_.data.files)}
               : random_workload(recipe_);
}

void Run::start() {
  if (options_.minutes) fit_steps_to_minutes();
  reserve_memory(*device_, plan_, recipe_);
  verify(data_->shards);
  if (only_converts()) {
    converted_ = make_model(*device_, recipe_.model, text_);
    converted_->parameters().allocate(*device_, DType::kF32, false);
  } else {
    trainer_.emplace(*device_, recipe_, text_, *dataset().train, ranks_);
  }
  if (writes()) {
    is_new() ? create_folder() : record_texts(folder_, *data_);
    record_start(folder_, facts_, ranks_.count());
  }
  ranks_.most(0);  // waits for the folder
  parent_.reset();
  if (writes()) overlap_ = trained_texts(folder_).overlap(dataset().valid);
}

void Run::fit_steps_to_minutes() {
  reserve_memory(*options_.device.open(recipe_.train.precision), plan_, recipe_);
  fit_to_deadline(recipe_, started_ + 60 * *options_.minutes, dataset(), options_.device, ranks_);
  for (const auto& [key, value] : recipe_.values()) facts_[key] = value;
  plan_ = plan_memory(recipe_, dataset(), options_.device);
}

void Run::create_folder() {
  folder_.create(recipe_, dataset(), [this] {
    record_texts(folder_, *data_);
    if (!parent_) return;
    if (only_converts()) {
      Parameters& parameters = converted_->parameters();
      parameters.initialise(recipe_.train.seed);
      parent_->start(parameters, recipe_, *dataset().train);
      return save_weights(folder_.averaged_weights(), parameters, parameters.values(), 0, folder_.ties());
    }
    // Every rank then loads this checkpoint, as after a kill, and the parent is never needed again.
    parent_->start(trainer_->model().parameters(), recipe_, *dataset().train);
    trainer_->restart_optimizer();
    facts_[kInheritedLoss] =
        fmt::format("{}", loss_on_first_rows(*trainer_, recipe_.train, *dataset().train));
    save_checkpoint(folder_.checkpoint(), *trainer_, {}, folder_.ties());
  });
}

int64_t Run::train(TrainingObserver& observer) {
  if (only_converts()) return 0;
  return steps_done_ = run_loop(*trainer_, recipe_, dataset(), overlap_, folder_, options_.stop_at, observer);
}

void Run::finish() {
  if (only_converts() || steps_done_ != recipe_.train.steps) return;
  expect_no_divergence(*trainer_, recipe_.train, *dataset().train,
                       std::strtod(folder_.first_start()[kInheritedLoss].c_str(), nullptr));
}

}  // namespace dlm
