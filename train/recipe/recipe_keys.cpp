#include "train/recipe/recipe.h"

#include <algorithm>
#include <set>

#include "ops/attention/attention.h"

namespace dlm {
namespace {

std::string table_of(const RecipeKey& key) { return key.name.substr(0, key.name.find('.') + 1); }

RecipeKeys shared_keys(Recipe& recipe) {
  std::vector<std::string> method_names, sampler_names{"auto"};
  std::set<std::string> samplers;
  for (const auto& [name, method] : methods()) {
    method_names.push_back(name);
    samplers.insert(method.sampling.names.begin(), method.sampling.names.end());
  }
  sampler_names.insert(sampler_names.end(), samplers.begin(), samplers.end());
  NetworkConfig& network = recipe.model.network;
  EmbeddingOptions& embeddings = recipe.embeddings;
  DataOptions& data = recipe.data;
  TrainConfig& train = recipe.train;
  SampleConfig& sample = recipe.sample;
  // clang-format off
  return with_ours({
      {kShapesTensors, "model.method", &recipe.model.method, "what is trained", 0, 0, method_names},
      {kAsNextToken | kMatchesParent, "model.network", &network.network, "the kind of transformer", 0, 0, {"dit", "llama", "qwen2", "qwen3"}},
      {kAsNextToken | kMatchesParent, "model.layers", &network.layers, "blocks", 1, 1024},
      {kAsNextToken | kMatchesParent, "model.width", &network.width, "of the residual stream", 2, kWidest},
      {kAsNextToken | kMatchesParent, "model.heads", &network.heads, "query heads", 1, 1024},
      {kAsNextToken | kMatchesParent, "model.kv_heads", &network.kv_heads, "key and value heads; 0: as many as query heads", 0, 1024},
      {kAsNextToken | kMatchesParent, "model.head_size", &network.head_size, "0: width / heads", 0, kLargestHead},
      {kAsNextToken | kMatchesParent, "model.hidden", &network.hidden, "the MLP's width; 0: 4 × width for a dit, else 3 ×", 0, 4 * kWidest},
      {kSomeMethods | kAsParent, "model.condition", &network.condition,
       "the width of the DiT's adaLN input; 0: add the noise level to the input instead", 0, kWidest},
      {kTunesPretrained, "model.dropout", &network.dropout, "on each branch", 0, 0.99},
      {kAsNextToken, "model.rope_base", &network.rope_base, "of the rotary positions", 1, 1e12},
      {kSomeMethods | kAsParent, "model.rope_stretch", &network.rope_stretch, "Llama 3's factor on their longest wavelengths", 1, 1e6},
      {kSomeMethods | kAsParent, "model.norm_eps", &network.norm_eps, "of the normalisations; 0: 1e-5 for a dit, else 1e-6", 0, 1},
      {kSomeMethods | kAsNextToken, "model.logit_cap", &network.logit_cap, "logits are cap·tanh(h / cap); 0: no cap", 0, 1e4},
      {kSomeMethods | kAsNextToken | kShapesTensors, "model.tied", &network.tied, "the head shares the input embedding"},

      {"embeddings.table", &embeddings.table,
       "a folder from dlm embed, a model's folder or name, or a GloVe file; empty: learn one from the data"},
      {"embeddings.width", &embeddings.width, "0: the named table's, or the network's for a learned one", 0, kWidest},
      {"embeddings.standardise", &embeddings.standardise,
       "to mean 0 and deviation 1, over the whole table or for each feature", 0, 0, {"scalar", "feature", "none"}},

      {kMayChange, "data.files", &data.files, "files, folders or a shard folder (--data)"},
      {"data.built_in", &data.built_in, "with no files, train on the built-in task; false: ask for them"},
      {kMayChange, "data.valid", &data.valid, "validation files (--valid); none: a share of the others"},
      {"data.source", &data.read.source, "the column of a pair's input (--source)"},
      {"data.target", &data.read.targets, "the columns of the text, as alternatives (--target)"},
      {"data.format", &data.read.format, "of the files", 0, 0, {"auto", "text", "csv", "tsv", "jsonl"}},
      {"data.documents", &data.read.documents, "how plain text divides", 0, 0,
       {"auto", "line", "paragraph", "file", "separator"}},
      {"data.separator", &data.read.separator, "the line between documents; empty: <|endoftext|>"},
      {"data.header", &data.read.header, "whether a table has one", 0, 0, {"auto", "yes", "no"}},
      {"data.quoting", &data.read.quoting, "what quotes in a table mean", 0, 0, {"auto", "csv", "backslash", "none"}},
      {kMayChange | kWithTokenizer, "data.tokenizer", &data.tokenizer, "a tokenizer.json, its folder or a model name; empty: train one"},
      {kWithTokenizer, "data.vocabulary", &data.vocabulary, "the most tokens in a trained tokenizer", 1, 1 << 24},
      {"data.context", &data.context, "the most tokens in a row, prompt included", 2, kLongest},
      {"data.source_length", &data.source_length, "the most tokens kept of a source; 0: what fits", 0, kLongest},
      {kFollowsPretrained, "data.target_length", &data.target_length, "the same for a target; a longer document goes on in further rows", 0, kLongest},
      {"data.pack", &data.pack, "join plain documents and cut rows of exactly the context"},
      {"data.drop_long", &data.drop_long, "leave out what would be cut"},
      {"data.both_ways", &data.both_ways, "also train on each pair with its source and target swapped"},
      {"data.valid_share", &data.valid_share, "of the text, kept out of training", 0, 0.9},
      {"data.valid_limit", &data.valid_limit, "the most sources or documents that are kept out", 0, kMost},

      {kTunesPretrained, "train.steps", &train.steps, "the schedule's length (--steps, --minutes); 0: only convert what --init names", 0, kMost},
      {kTunesPretrained, "train.batch", &train.batch, "examples in a step", 1, kLongest},
      {"train.micro_batch", &train.micro_batch, "examples in one forward pass; 0: the whole batch; -1: half of it", -1, kLongest},
      {"train.exact_sum", &train.exact_sum,
       "sum gradients in fixed point, for the same bits on any number of ranks; false: in fp32"},
      {"train.seed", &train.seed, "decides every random number (--seed)", 0, 0x1p63},
      {"train.precision", &train.precision, "auto: bf16 where it is faster. int8 only samples", 0, 0,
       {"auto", "fp32", "tf32", "bf16", "int8"}},
      {kTunesPretrained, "train.learning_rate", &train.learning_rate, "the network's", 0, 1e3},
      {kSomeMethods | kTunesPretrained, "train.table_learning_rate", &train.table_learning_rate, "the latent table's", 0, 1e3},
      {kSomeMethods, "train.schedule_learning_rate", &train.schedule_learning_rate, "the noise schedule's", 0, 1e3},
      {kTunesPretrained, "train.warmup", &train.warmup, "steps over which the rates rise", 0, kMost},
      {kTunesPretrained, "train.decay_share", &train.decay_share, "the last share of the steps, over which they fall to 0", 0, 1},
      {"train.beta1", &train.beta1, "AdamW's, and Muon's momentum", 0, 0.9999},
      {"train.beta2", &train.beta2, "AdamW's", 0, 0.999999},
      {"train.eps", &train.eps, "AdamW's", 1e-30, 1},
      {kTunesPretrained, "train.weight_decay", &train.weight_decay, "on the network's matrices", 0, 1e3},
      {"train.clip", &train.clip,
       "the largest gradient norm of the network, the table and the schedule, each; 0: none", 0, 1e9},
      {kTunesPretrained, "train.ema", &train.ema, "the average's decay after n steps is min(this, (1 + n) / (10 + n))", 0, kBelowOne},
      {kMayChange, "train.log_every", &train.log_every, "steps between lines of metrics.jsonl", 1, kMost},
      {"train.valid_every", &train.valid_every, "steps between validations; 0: ten in a run", 0, kMost},
      {kTunesPretrained, "train.valid_rows", &train.valid_rows, "the most rows a validation scores; 0: no validation", 0, kMost},
      {kMayChange, "train.samples", &train.samples, "shown at each validation", 0, 1024},
      {kMayChange, "train.checkpoint_minutes", &train.checkpoint_minutes, "between checkpoints", 0, 1e6},

      {"sample.sampler", &sample.sampler, "auto: the method's own (--sampler)", 0, 0, sampler_names},
      {kSomeMethods | kTunesPretrained, "sample.updates", &sample.updates, "N, the calls that see each token, or a block's ancestral steps (--steps); 0: S", 0, kWidest},
      {kSomeMethods, "sample.temperature", &sample.temperature,
       "of a token's draw, where 0 takes the top one; -1: 0 if conditional, else 1", -1, 1e3},
      {kSomeMethods, "sample.estimate", &sample.estimate,
       "a latent moves towards the mean embedding or, at temperature 0, the top token's; auto: that if it can", 0, 0,
       {"auto", "soft", "token"}},
      {kSomeMethods, "sample.noise_temperature", &sample.noise_temperature, "τ; below 1 sharpens the latents' steps", 0.1, 10},
      {kSomeMethods, "sample.threshold", &sample.threshold, "η, the top probability at which the confidence sampler commits (--eta)", 0, 1},
      {kSomeMethods, "sample.top_k", &sample.top_k, "only the k most probable tokens are kept; 0: all", 0, 1 << 24},
      {kSomeMethods, "sample.top_p", &sample.top_p, "and of those the fewest that hold this share of the probability", 1e-6, 1},
      {kSomeMethods, "sample.repetition_penalty", &sample.repetition_penalty, "divides the logits of tokens already written, or multiplies negative ones", 0.01, 100},
      {kSomeMethods, "sample.penalise_prompt", &sample.penalise_prompt, "the repetition penalty counts the prompt's tokens too"},
      {kSomeMethods, "sample.length_penalty", &sample.length_penalty, "p: the end token's logit h gains |h|·(p^n - 1), n tokens past the start below", 0.01, 100},
      {kSomeMethods, "sample.length_penalty_start", &sample.length_penalty_start, "the tokens that are written before that penalty begins", 0, kLongest},
      {kSomeMethods, "sample.min_tokens", &sample.min_tokens, "the end token is forbidden before so many", 0, kLongest},
      {"sample.max_tokens", &sample.max_tokens, "the most that are generated; 0: until the context is full", 0, kLongest},

      {kShapesTensors, "run.conditional", &recipe.run.conditional, "written by a run: it was trained on pairs"},
      {"run.data_fingerprint", &recipe.run.data_fingerprint, "written by a run: changes with its training rows"},
      {"run.init", &recipe.run.init, "written by a run: the one whose weights it started from (--init)"},
      {"run.pretrained", &recipe.run.pretrained, "written by a run: the published model that its weights descend from"},
  }, {
      {kSomeMethods | kAsParent, "model.aligned", &network.aligned,
       "a target's positions start again beside its source's, and attention starts by copying"},
      {kSomeMethods | kAsParent, "model.qk_norm", &network.qk_norm, "a dit's queries and keys are RMS-normalised, as qwen3's are"},
      {kSomeMethods | kAsParent, "model.shifted", &network.shifted, "a noisy token is predicted from the row before it, as the next token is"},

      {"embeddings.cut", &embeddings.cut, "keep only the rows of the tokens that training uses"},
      {"embeddings.learner", &embeddings.learner, "an SVD of the counts' positive PMI, or GloVe", 0, 0, {"ppmi", "glove"}},
      {"embeddings.random_share", &embeddings.random_share,
       "of each row's squared norm, which is random; -1: 0.5 for a learned table, else 0", -1, 1},
      {"embeddings.norms", &embeddings.norms, "of the rows; auto: equal for a learned table", 0, 0, {"auto", "equal", "kept"}},

      {kTunesPretrained, "train.muon", &train.muon,
       "the blocks' matrices follow Muon, at this many times train.learning_rate; 0: AdamW, like the rest", 0, 1e3},
      {"train.least_steps", &train.least_steps, "--minutes halves train.batch until so many steps fit; 0: it never does", 0, kMost},

      {"sample.best_of", &sample.best_of, "a sample is the one of so many draws that agrees most with the others (--best-of)", 1, 1024},
      {kSomeMethods, "sample.greedy_noise", &sample.greedy_noise, "at temperature 0, the factor on the latents' noise", 0, 1},
      {kSomeMethods | kTunesPretrained, "sample.stagger", &sample.stagger, "after an early commit, new latents start one by one; false: together"},
      {kSomeMethods | kTunesPretrained, "sample.lookup", &sample.lookup,
       "ssd also guesses from earlier spans of the text, and runs only rows that pay for their time; false: the paper's"},
  });
  // clang-format on
}

}  // namespace

RecipeKeys keys_of(Recipe& recipe) {
  RecipeKeys keys = shared_keys(recipe);
  for (const auto& [name, method] : methods()) {
    for (const RecipeKey& key : method.keys(recipe.model, recipe.sample)) {
      const auto known = std::ranges::find(keys, key.name, &RecipeKey::name);
      expect(known == keys.end() || known->field == key.field, "two keys are called ", key.name);
      if (known == keys.end()) keys.push_back(key);
    }
  }
  for (RecipeKey& key : keys) {
    if (table_of(key) == "sample.") key.facts |= kMayChange;
    if (table_of(key) == "embeddings.") key.facts |= kWithTokenizer;
  }
  KeyNames tables = method_tables();
  tables.insert(tables.begin(), "model.");
  tables.insert(tables.end(), {"embeddings.", "data.", "train.", "sample.", "run."});
  std::ranges::stable_sort(keys, {}, [&](const RecipeKey& key) {
    return std::pair(std::ranges::find(tables, table_of(key)), key.is(kOurs));
  });
  return keys;
}

KeyNames method_tables() {
  Recipe recipe;
  std::set<std::string> tables;
  for (const auto& [name, method] : methods()) {
    for (const RecipeKey& key : method.keys(recipe.model, recipe.sample)) tables.insert(table_of(key));
  }
  tables.erase("sample.");
  return {tables.begin(), tables.end()};
}

bool is_another_methods(const std::string& key, const Recipe& recipe) {
  Recipe blank;
  const auto declares = [&](const Method& method) {
    return std::ranges::count(method.keys(blank.model, blank.sample), key, &RecipeKey::name) > 0;
  };
  return !declares(recipe.method()) &&
         std::ranges::any_of(methods(), [&](const auto& named) { return declares(named.second); });
}

}  // namespace dlm
