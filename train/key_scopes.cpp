#include "train/key_scopes.h"

#include <algorithm>

#include "data/shard_folder.h"

namespace dlm {
namespace {

// The keys have an effect only if the condition holds. A name that ends in a dot is a whole table.
struct Scope {
  std::vector<std::string_view> keys;
  bool holds;
  std::string otherwise;

  bool excludes(const std::string& key) const {
    return !holds && std::ranges::any_of(keys, [&](std::string_view name) {
      return name.ends_with('.') ? key.starts_with(name) : key == name;
    });
  }
};

// clang-format off
std::vector<Scope> command_scopes(const Use& use) {
  const bool splits = use.trains || use.makes_table || use.makes_shards;
  return {
      {{"run.conditional", "run.data_fingerprint", "run.first_release"}, false, "a run writes it"},
      {{"model.", "clock.", "masked.", "smoothie.", "train.", "run."}, use.trains, "only training reads it"},
      {{"embeddings."}, use.trains || use.makes_table, "only training reads it"},
      {{"data.tokenizer", "data.vocabulary", "data.valid_share"}, splits, "no tokenizer or split is made"},
      {{"data.files", "data.valid", "data.source", "data.target", "data.format", "data.documents", "data.separator",
        "data.header", "data.quoting", "data.pack", "data.drop_long", "data.valid_limit"},
       use.reads_data, "no data is read"},
      {{"sample."}, use.trains || use.writes_texts, "nothing is sampled"},
  };
}

std::vector<Scope> method_scopes(const Recipe& recipe, const Use& use) {
  const ModelConfig& model = recipe.model;
  const bool clock = model.method == "clock", table = model.reads_embeddings(), simplex = model.method == "simplex";
  const bool sets_updates = recipe.sample.updates == 0;
  const std::string method = "the method is " + model.method, kind = "clock.kind is " + model.clock.kind;
  return {
      {{"clock.", "model.condition", "train.table_learning_rate", "train.schedule_learning_rate",
        "sample.noise_temperature", "sample.greedy_noise", "sample.stagger"}, clock, method},
      {{"model.condition"}, !model.network.is_qwen(), "model.network is qwen3"},
      {{"clock.window"}, model.clock.kind != "full" || sets_updates, kind},
      {{"clock.shared_time", "sample.stagger"}, model.clock.kind == "sliding", kind},
      {{"masked."}, model.is_masked(), method},
      {{"masked.block"}, model.method == "bd3lm" || sets_updates, method},
      {{"sample.updates", "sample.threshold"}, clock || model.is_masked(), method},
      {{"sample.estimate"}, clock || (table && !simplex), method},
      {{"model.logit_cap", "model.tied", "model.aligned", "sample.temperature", "sample.top_k", "sample.top_p",
        "sample.repetition_penalty", "sample.penalise_prompt", "sample.length_penalty",
        "sample.length_penalty_start", "sample.min_tokens"}, !table, method},
      {{"smoothie.", "sample.steps", "sample.delta", "sample.ddpm_share", "sample.end_threshold",
        "sample.strength", "sample.feed_back"}, table, method},
      {{"smoothie.sigma_min", "smoothie.sigma_max", "smoothie.delta", "smoothie.variance", "smoothie.rescale_input"},
       model.method == "smoothie", method},
      {{"smoothie.schedule_scale", "sample.end_threshold", "sample.strength"}, !simplex, method},
      {{"smoothie.simplex_value", "smoothie.simplex_first", "smoothie.simplex_last", "sample.end_probability"},
       simplex, method},
      {{"smoothie.self_conditioning_layers", "sample.feed_back"}, model.smoothie.self_conditioning > 0,
       "smoothie.self_conditioning is 0"},
      {{"model.rope_base"}, !table || model.smoothie.rotary, "smoothie.rotary is false"},
      {{"embeddings."}, table || use.makes_table, method},
      {{"embeddings.learner", "embeddings.window", "embeddings.rare_count"}, recipe.embeddings.table.empty(),
       "the table is named, not learned"},
      {{"train.exact_sum"}, recipe.train.micro_batches() > 1, "a step is one micro-batch"},
  };
}

std::vector<Scope> data_scopes(const Recipe& recipe, const Use& use) {
  const DataOptions& data = recipe.data;
  const bool pairs = recipe.run.conditional, built_in = data.files.empty();
  const bool shards = !built_in && is_shard_folder(data.files[0]), reads_files = !built_in && !shards;
  const bool has_columns = !data.read.source.empty() || !data.read.targets.empty();
  const bool is_named = !recipe.embeddings.table.empty() && (recipe.model.reads_embeddings() || use.makes_table);
  const char* origin = built_in ? "the data is the built-in task" : "the data is a shard folder";
  return {
      {{"data.source", "data.target", "data.format", "data.documents", "data.separator", "data.header", "data.quoting"},
       reads_files || !data.valid.empty() || use.writes_texts, origin},
      {{"data.valid_share"}, reads_files, origin},
      {{"data.valid_limit", "data.vocabulary"}, !shards, origin},
      {{"data.valid_share", "data.valid_limit"}, data.valid.empty(), "validation has its own files"},
      {{"data.documents", "data.separator"}, !has_columns, "the text comes from columns"},
      {{"data.vocabulary"}, data.tokenizer.empty() && !is_named, "the tokenizer is named, not trained"},
      {{"data.source_length", "smoothie.encoder_layers", "smoothie.canvas_margin"}, pairs, "plain text has no source"},
      {{"model.aligned"}, pairs || !recipe.run.init.empty(), "plain text has no source"},
      {{"data.pack"}, !pairs, "pairs are never packed"},
      {{"data.target_length", "data.drop_long"}, pairs || !data.pack, "data.pack is true"},
      {{"data.drop_long"}, pairs || data.target_length > 0, "documents have no data.target_length"},
  };
}

std::vector<Scope> sampler_scopes(const Recipe& recipe) {
  const SampleConfig sample = recipe.sample.resolved(recipe.model, recipe.run.conditional);
  const std::string &name = sample.sampler, sampler = "the sampler is " + name;
  const bool latents = recipe.model.method == "clock" && name != "ar";
  const bool commits_early = name != "standard" && name != "ar" && name != "first-hitting" && name != "ancestral";
  const bool reads_mean = latents && (sample.estimate == "soft" || recipe.model.clock.self_conditioning > 0);
  return {
      {{"sample.estimate", "sample.noise_temperature", "sample.greedy_noise"}, name != "ar", sampler},
      {{"sample.updates"}, latents || name == "ancestral", sampler},
      {{"sample.stagger"}, commits_early, sampler},
      {{"sample.threshold"}, commits_early && name != "ssd", sampler},
      {{"sample.ddpm_share"}, name == "hybrid", sampler},
      {{"sample.greedy_noise"}, sample.temperature == 0, "sample.temperature is above 0"},
      {{"sample.top_k", "sample.top_p"}, sample.temperature > 0 || reads_mean,
       "sample.temperature is 0, which takes the top token"},
      {{"sample.penalise_prompt"}, sample.repetition_penalty != 1, "sample.repetition_penalty is 1"},
      {{"sample.length_penalty_start"}, sample.length_penalty != 1, "sample.length_penalty is 1"},
  };
}
// clang-format on

}  // namespace

std::string why_idle(const std::string& key, const Recipe& recipe, const Use& use) {
  if (key == "train.precision" && !use.makes_table) return "";
  // A run keeps its [sample] table for whichever sampler is chosen later.
  for (const std::vector<Scope>& scopes :
       {command_scopes(use), method_scopes(recipe, use), data_scopes(recipe, use),
        use.trains ? std::vector<Scope>() : sampler_scopes(recipe)}) {
    for (const Scope& scope : scopes) {
      if (scope.excludes(key)) return scope.otherwise;
    }
  }
  return "";
}

void expect_effect(std::span<const Recipe> settings, const Use& use) {
  for (const auto& given : settings.front().given) {
    const auto is_idle = [&](const Recipe& recipe) { return !why_idle(given.first, recipe, use).empty(); };
    if (std::ranges::all_of(settings, is_idle)) {
      throw InputError(concat(given.second, ": ", given.first, " has no effect, since ",
                              why_idle(given.first, settings.front(), use)));
    }
  }
}

}  // namespace dlm
