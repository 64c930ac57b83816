#include "train/recipe/recipe.h"

#include <algorithm>

#include "data/corpus/shard_folder.h"

namespace dlm {
namespace {

// clang-format off
Scopes command_scopes(const Use& use) {
  const bool splits = use.trains || use.makes_table || use.makes_shards;
  return {
      {{"run.conditional", "run.data_fingerprint"}, false, "a run writes it"},
      {{"model.", "train.", "run."}, use.trains, "only training reads it"},
      {method_tables(), use.trains, "only training reads it"},
      {{"embeddings."}, use.trains || use.makes_table, "only training reads it"},
      {{"data.tokenizer", "data.vocabulary", "data.valid_share", "data.both_ways"}, splits, "no tokenizer or split is made"},
      {{"data.files", "data.valid", "data.source", "data.target", "data.format", "data.documents", "data.separator",
        "data.header", "data.quoting", "data.pack", "data.drop_long", "data.valid_limit"},
       use.reads_data, "no data is read"},
      {{"sample."}, use.trains || use.writes_texts, "nothing is sampled"},
  };
}

Scopes method_scopes(const RecipeKey& facts, const Recipe& recipe, const Use& use) {
  const std::string& key = facts.name;
  const Method& method = recipe.method();
  const std::string cause = "the method is " + method.name;
  return {
      {{key}, !is_another_methods(key, recipe), cause},
      {{key}, !facts.is(kSomeMethods) || is_listed(method.reads, key), cause},
      {{"model.qk_norm"}, recipe.model.network.is_dit(), "model.network is " + recipe.model.network.network},
      {{"embeddings."}, method.reads_table || use.makes_table, cause},
      {{"embeddings.learner"}, recipe.embeddings.table.empty(), "the table is named, not learned"},
      {{"train.exact_sum"}, recipe.train.micro_batches() > 1, "a step is one micro-batch"},
  };
}

// A recipe's file serves runs with and without --minutes, so only a --set is held to that flag.
Scopes deadline_scopes(const Recipe& recipe, const Use& use) {
  const auto place = recipe.given.find("train.least_steps");
  if (place == recipe.given.end() || place->second.source == KeyOrigin::kFile) return {};
  return {
      {{"train.least_steps"}, use.has_deadline, "--minutes is not given"},
      {{"train.least_steps"}, !recipe.given.contains("train.batch"), "--minutes keeps a train.batch that is given"},
  };
}

Scopes data_scopes(const Recipe& recipe, const Use& use) {
  const DataOptions& data = recipe.data;
  const bool pairs = recipe.run.conditional, built_in = data.files.empty();
  const bool shards = !built_in && is_shard_folder(data.files[0]), reads_files = !built_in && !shards;
  const bool has_columns = !data.read.source.empty() || !data.read.targets.empty();
  const bool is_named = !recipe.embeddings.table.empty() && (recipe.method().reads_table || use.makes_table);
  const char* origin = built_in ? "the data is the built-in task" : "the data is a shard folder";
  return {
      {{"data.source", "data.target", "data.format", "data.documents", "data.separator", "data.header", "data.quoting"},
       reads_files || !data.valid.empty() || use.writes_texts, origin},
      {{"data.built_in"}, built_in, "there are data files"},
      {{"data.valid_share"}, reads_files, origin},
      {{"data.valid_limit", "data.vocabulary"}, !shards, origin},
      {{"data.valid_share", "data.valid_limit"}, data.valid.empty(), "validation has its own files"},
      {{"data.documents", "data.separator"}, !has_columns, "the text comes from columns"},
      {{"data.vocabulary"}, data.tokenizer.empty() && !is_named, "the tokenizer is named, not trained"},
      {{"data.source_length", "data.both_ways"}, pairs, "plain text has no source"},
      {{"model.aligned"}, pairs || !recipe.run.init.empty(), "plain text has no source"},
      {{"data.pack"}, !pairs, "pairs are never packed"},
      {{"data.target_length", "data.drop_long"}, pairs || !data.pack, "data.pack is true"},
      {{"data.drop_long"}, pairs || data.target_length > 0, "documents have no data.target_length"},
  };
}
// clang-format on

}  // namespace

std::string why_idle(const std::string& key, const Recipe& recipe, const Use& use) {
  if (key == "train.precision" && !use.makes_table) return "";
  const Method& method = recipe.method();
  const bool pairs = recipe.run.conditional;
  static Recipe blank;
  static const RecipeKeys keys = keys_of(blank);
  const auto expect_keys = [](const KeyNames& names) {
    for (const std::string& name : names)
      expect(name.ends_with('.') || std::ranges::count(keys, name, &RecipeKey::name) > 0, "no key is called ",
             name);
  };
  expect_keys({key});
  expect_keys(method.reads);
  // A run keeps its [sample] table for whichever sampler is chosen later.
  for (const Scopes& scopes :
       {command_scopes(use), method_scopes(*std::ranges::find(keys, key, &RecipeKey::name), recipe, use),
        method.scopes(recipe.model, recipe.sample, pairs), data_scopes(recipe, use),
        deadline_scopes(recipe, use),
        use.trains ? Scopes()
                   : method.sampling.scopes(recipe.model, recipe.sample.resolved(recipe.model, pairs))}) {
    for (const Scope& scope : scopes) {
      expect_keys(scope.keys);
      if (!scope.holds && is_listed(scope.keys, key)) return scope.otherwise;
    }
  }
  return "";
}

SampleConfig chosen_sampling(Recipe& recipe) {
  const auto threshold = recipe.given.find(recipe.key_at(&recipe.sample.threshold));
  const std::string& sampler = recipe.sample.sampler;
  const bool is_default =
      sampler == "auto" || (sampler == recipe.method().start.faithful_sampler(recipe.model) &&
                            !recipe.chose(&recipe.sample.sampler));
  if (threshold != recipe.given.end() && threshold->second.source == KeyOrigin::kFlag && is_default &&
      std::ranges::count(recipe.method().sampling.names, "confidence") > 0)
    recipe.sample.sampler = "confidence";
  // A model that answers takes its likeliest tokens by default, which would leave nothing to choose from.
  const std::string& varied = recipe.method().sampling.varied;
  if (recipe.sample.best_of > 1 && recipe.chose(&recipe.sample.best_of) &&
      (recipe.run.conditional || recipe.sample.temperature == 0) &&
      !recipe.given.contains(varied.substr(0, varied.find('='))))
    recipe.set(varied, "--best-of");
  return recipe.sample.resolved(recipe.model, recipe.run.conditional);
}

void expect_effect(std::span<const Recipe> settings, const Use& use) {
  for (const auto& given : settings.front().given) {
    const auto is_idle = [&](const Recipe& recipe) { return !why_idle(given.first, recipe, use).empty(); };
    if (std::ranges::all_of(settings, is_idle)) {
      throw InputError(concat(given.second.place, ": ", given.first, " has no effect, since ",
                              why_idle(given.first, settings.front(), use)));
    }
  }
}

}  // namespace dlm
