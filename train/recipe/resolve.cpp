#include "train/recipe/resolve.h"

#include <algorithm>

#include "train/step/trainer.h"

namespace dlm {
namespace {

// A file lies over the built-in recipe that it names as its base. With neither, the parent's own serves.
Recipe written_recipe(const RunOrigin& origin) {
  if (!origin.recipe.empty()) return Recipe::load(origin.recipe);
  Recipe recipe = RunFolder(origin.init).recipe();
  if (origin.has_new_files) recipe.data.valid.clear();
  if (recipe.train.steps == 0) recipe.train.steps = PretrainedModel::kUsualSteps;
  return recipe;
}

// Says whether the rows are pairs, and returns whether there is anything to read.
bool choose_data(Recipe& recipe, const std::optional<Parent>& parent, const Venue& venue) {
  DataOptions& data = recipe.data;
  if (venue.ranks.count() > 1 &&
      std::ranges::count(data.files, "-") + std::ranges::count(data.valid, "-") > 0)
    throw InputError("several ranks cannot share standard input; give the data as a file");
  recipe.run.conditional = holds_pairs(data);
  if (!data.files.empty()) return true;
  // A conversion is a model of whatever its parent was one of.
  if (parent && recipe.train.steps == 0 &&
      !(parent->folder() != nullptr && parent->recipe().data.is_built_in())) {
    data.built_in = false;
    recipe.run.conditional = parent->recipe().run.conditional;
    data.read = parent->recipe().data.read;
    recipe.offer(data.context, parent->recipe().data.context);
    recipe.offer(data.source_length, parent->recipe().data.source_length);
    return false;
  }
  // A dry run plans full rows for a recipe that is not meant for the built-in task.
  if (venue.is_dry && !parent && (!data.built_in || !data.tokenizer.empty() || data.pack)) {
    recipe.run.conditional = !data.pack;
    return false;
  }
  if (!data.built_in || data.pack)
    throw InputError("give the data with --data FILE: only the tiny recipes have a built-in task");
  return true;
}

void expect_sound(const Recipe& recipe, bool reads_data, const Venue& venue) {
  expect_step_within_limits(recipe.train);
  recipe.check();
  if (venue.is_dry && recipe.train.steps == 0)
    throw InputError("--dry-run forecasts training, and a conversion has no steps");
  recipe.sample.resolved(recipe.model, false);
  expect_effect(
      recipe,
      {.trains = true, .reads_data = reads_data || venue.is_dry, .has_deadline = venue.deadline.has_value()});
}

}  // namespace

// The user's choices are the file's and the flags'. Each later stage sets only keys that the user left open,
// and refuses a choice that it cannot honour. So a key's value is, from the strongest down: a flag's, the
// file's, the deadline's, the data's, the parent's, and the built-in recipe's.
Resolved resolve(const RunOrigin& origin, const Venue& venue, const Notice& notice) {
  // The built-in recipe, the file and the flags.
  Resolved made{written_recipe(origin)};
  Recipe& recipe = made.recipe;
  origin.change(recipe);

  // The parent. A stored recipe names its own.
  if (!origin.init.empty()) recipe.run.init = origin.init;
  if (recipe.run.has_parent())
    made.parent.emplace(recipe.run.init.empty() ? recipe.run.pretrained : recipe.run.init);
  const bool reads_data = choose_data(recipe, made.parent, venue);
  if (!origin.init.empty()) skip_fade_ins(recipe, *made.parent);
  if (made.parent) inherit(recipe, *made.parent, notice);
  expect_sound(recipe, reads_data, venue);
  const bool is_published = made.parent && made.parent->folder() == nullptr;
  if (is_published && recipe.data.is_built_in() && !recipe.chose(&recipe.data.built_in) && !venue.is_dry)
    throw InputError("give the data to fine-tune on with --data FILE, or only convert with --steps 0");

  // The device.
  if (venue.device.stands_in && recipe.train.precision == "auto") recipe.train.precision = "bf16";
  made.device = venue.device.open(recipe.train.precision, venue.is_dry);
  recipe.train.precision = resolved_precision(recipe.train.precision, *made.device);

  // The data. It decides a pretrained model's micro-batch, so only then is it known how many ranks have work.
  if (recipe.run.pretrained.empty()) expect_work_for(venue.ranks.count(), recipe.train);
  if (!reads_data && !made.parent) return made;
  const std::string stored_rows = recipe.run.data_fingerprint;  // a recipe that repeats a run keeps its sizes
  const Dataset& dataset =
      made.data.emplace(fit_to_data(recipe, made.parent ? made.parent->folder() : nullptr, notice)).dataset;
  if (!recipe.run.pretrained.empty() && reads_data && dataset.fingerprint != stored_rows &&
      !recipe.chose(&recipe.train.micro_batch))
    fit_micro_batch(recipe, dataset, venue.device);
  expect_work_for(venue.ranks.count(), recipe.train);
  if (made.parent) {
    const std::unique_ptr<Device> shapes = venue.device.open(recipe.train.precision, true);
    const TextShape text = recipe.text_shape(dataset.tokenizer, dataset.embeddings);
    made.parent->expect_fit(recipe, make_model(*shapes, recipe.model, text)->parameters());
  }

  // The deadline.
  if (!venue.deadline || venue.is_dry) return made;
  expect_agreement(venue.ranks, facts_of(recipe, *made.device, dataset));
  reserve_memory(*venue.device.open(recipe.train.precision), plan_memory(recipe, dataset, venue.device),
                 recipe);
  fit_to_deadline(recipe, *venue.deadline, dataset, venue.device, venue.ranks);
  return made;
}

}  // namespace dlm
