// The keys that a run takes from its parent. Each key's facts say which.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "train/recipe/resolve.h"

namespace dlm {
namespace {

// Hands over each key that has the fact, tied to its field in either recipe.
void for_each_key(Recipe& child, Recipe parent, unsigned fact,
                  const std::function<void(const RecipeKey& own, const RecipeKey& theirs)>& take) {
  const RecipeKeys own = keys_of(child), theirs = keys_of(parent);
  for (size_t i = 0; i < own.size(); ++i) {
    if (own[i].is(fact)) take(own[i], theirs[i]);
  }
}

bool is_same(const RecipeKey& own, const RecipeKey& theirs) {
  return std::visit([&]<class T>(T* field) { return *field == *std::get<T*>(theirs.field); }, own.field);
}

void copy_value(const RecipeKey& own, const RecipeKey& theirs) {
  std::visit([&]<class T>(T* field) { *field = *std::get<T*>(theirs.field); }, own.field);
}

// With the sizes that 0 stands for.
Recipe spelt_out(Recipe recipe) {
  NetworkConfig& network = recipe.model.network;
  network.kv_heads = network.key_heads();
  network.head_size = network.head_width();
  network.hidden = network.hidden_width();
  return recipe;
}

void expect_no_other_choice(const Recipe& recipe, const Recipe& wanted, unsigned fact, const Parent& parent) {
  Recipe chosen = spelt_out(recipe);
  for_each_key(chosen, spelt_out(wanted), fact, [&](const RecipeKey& own, const RecipeKey& theirs) {
    if (is_same(own, theirs) || !recipe.given.contains(own.name)) return;
    throw InputError(concat(recipe.given.at(own.name).place, ": ", own.name,
                            " has no effect, since it comes from ", parent.name(), ", whose ", own.name,
                            " is ", spell_value(theirs), ", not ", spell_value(own)));
  });
}

// A next-token model or a pretrained one decides the whole network. Any other must be given its own.
void inherit_network(Recipe& recipe, const Parent& parent) {
  const Method::Start& start = recipe.method().start;
  Recipe wanted = parent.recipe();
  const bool is_new_method = parent.converts(recipe) && start.from_next_token != nullptr;
  if (is_new_method) start.from_next_token(wanted.model);
  const unsigned taken =
      is_new_method || !wanted.run.pretrained.empty() ? kAsParent | kAsNextToken : kAsParent;
  expect_no_other_choice(recipe, wanted, taken, parent);
  for_each_key(recipe, wanted, taken, copy_value);

  std::vector<std::string> found = differences(recipe, wanted, kMatchesParent);
  const std::string& method = wanted.model.method;
  if (!is_new_method && method != recipe.model.method && std::ranges::count(start.methods, method) == 0)
    found = {concat("model.method is \"", method, "\", not \"", recipe.model.method, "\"")};
  if (found.empty()) return;
  throw InputError(concat("--init ", parent.name(), ": another network: its ", found.front(),
                          parent.folder() == nullptr
                              ? concat("; this method cannot start from a ",
                                       parent.converts(recipe) ? "next-token" : method, " model")
                              : "; with no recipe given, the run's own is used"));
}

void inherit_tuning(Recipe& recipe, const Parent& parent) {
  Recipe wanted = parent.recipe();
  const unsigned taken =
      wanted.method().start.is_next_token ? kTunesPretrained : kTunesPretrained | kFollowsPretrained;
  recipe.method().start.when_pretrained(wanted.model, recipe.model);
  if (wanted.train.steps == 0) wanted.train.steps = PretrainedModel::kUsualSteps;
  for_each_key(recipe, wanted, taken, [&](const RecipeKey& own, const RecipeKey& theirs) {
    if (!recipe.given.contains(own.name)) copy_value(own, theirs);
  });
  recipe.offer<std::string>(recipe.sample.sampler, recipe.method().start.faithful_sampler(recipe.model));
}

// A conversion or a pair costs nothing for the context that it leaves empty, but a long document fills it.
void inherit_context(Recipe& recipe, int longest) {
  constexpr int kLongestDocumentRow = 1024;
  int& context = recipe.data.context;
  const bool fills_it = recipe.train.steps > 0 && !recipe.run.conditional;
  recipe.offer(context, fills_it ? std::min({context, longest, kLongestDocumentRow}) : longest);
}

void inherit_tokenizer(Recipe& recipe, const Parent& parent, const Notice& notice) {
  expect_no_other_choice(recipe, parent.recipe(), kWithTokenizer, parent);
  if (parent.folder() == nullptr) {
    recipe.data.tokenizer = parent.recipe().data.tokenizer;
    return;
  }
  if (const auto overruled = differences(recipe, parent.recipe(), kWithTokenizer); !overruled.empty()) {
    notice(fmt::format("the tokenizer{} from {}, so {}",
                       recipe.method().reads_table ? " and the table come" : " comes", parent.name(),
                       fmt::join(overruled, "; ")));
  }
  for_each_key(recipe, parent.recipe(), kWithTokenizer, copy_value);
}

}  // namespace

std::vector<std::string> differences(Recipe child, Recipe parent, KeyFact fact) {
  std::vector<std::string> found;
  child = spelt_out(std::move(child));
  for_each_key(child, spelt_out(std::move(parent)), fact, [&](const RecipeKey& own, const RecipeKey& theirs) {
    if (!is_same(own, theirs))
      found.push_back(concat(own.name, " is ", spell_value(theirs), ", not ", spell_value(own)));
  });
  return found;
}

void skip_fade_ins(Recipe& recipe, const Parent& parent) {
  for_each_key(recipe, parent.recipe(), kFadesIn, [&](const RecipeKey& own, const RecipeKey& theirs) {
    const auto choice = recipe.given.find(own.name);
    if (choice == recipe.given.end() || (choice->second.source == KeyOrigin::kFile && is_same(own, theirs)))
      *std::get<int*>(own.field) = 0;
  });
}

void inherit(Recipe& recipe, const Parent& parent, const Notice& notice) {
  const bool was_aligned = recipe.model.network.aligned;
  inherit_network(recipe, parent);
  if (parent.folder() == nullptr) recipe.run.init.clear();
  if (parent.folder() != nullptr && was_aligned != recipe.model.network.aligned)
    notice(fmt::format("model.aligned is {}, as the weights of {} expect", !was_aligned, parent.name()));
  if (!parent.converts(recipe)) expect_no_other_choice(recipe, parent.recipe(), kFirstWeights, parent);
  inherit_tokenizer(recipe, parent, notice);

  recipe.run.pretrained = parent.recipe().run.pretrained;
  if (recipe.run.pretrained.empty()) return;
  const bool is_stored = !recipe.run.data_fingerprint.empty();  // and has such settings already
  if (!is_stored) inherit_tuning(recipe, parent);
  if (!is_stored || parent.recipe().train.steps == 0) inherit_context(recipe, parent.recipe().data.context);
}

}  // namespace dlm
