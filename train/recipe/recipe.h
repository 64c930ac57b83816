#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "data/corpus/dataset.h"
#include "data/embeddings/embeddings.h"
#include "sample/method.h"

namespace dlm {

// The recipe's [train] table. `dlm recipes --keys` describes each key.
struct TrainConfig {
  int steps = 10000, batch = 32, micro_batch = 0;
  int64_t seed = 0;
  std::string precision = "auto";
  double learning_rate = 3e-4, table_learning_rate = 1e-2, schedule_learning_rate = 1e-2;
  int warmup = 2500;
  double decay_share = 0, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 0, clip = 1, ema = 0.9999;
  int log_every = 50, valid_every = 0, valid_rows = 512, samples = 2;
  double checkpoint_minutes = 5;
  bool exact_sum = true;

  // Ours, not the papers'.
  double muon = 0;
  int least_steps = 0;

  int rows_per_micro_batch() const {
    return micro_batch < 0 ? (batch + 1) / 2 : micro_batch > 0 && micro_batch < batch ? micro_batch : batch;
  }
  int micro_batches() const { return static_cast<int>(ceil_div(batch, rows_per_micro_batch())); }
};

// What a run learnt about its data when it started.
struct RunFacts {
  bool conditional = false;
  std::string data_fingerprint;
  std::string init;        // the run whose weights it started from
  std::string pretrained;  // the published model that it, or its first ancestor, started from

  bool has_parent() const { return !init.empty() || !pretrained.empty(); }
};

// Where the user chose a key.
struct KeyOrigin {
  enum Source { kFile, kSet, kFlag } source;
  std::string place;  // for messages
};

// Everything that decides a run. A key that a file leaves out has the default given here, so defaults never
// change.
struct Recipe {
  static constexpr int kFormat = 1;

  ModelConfig model;
  DataOptions data;
  EmbeddingOptions embeddings;
  TrainConfig train;
  SampleConfig sample;
  RunFacts run;
  // The keys that the user chose. A stored or built-in recipe has none.
  std::map<std::string, KeyOrigin> given;

  // `name` is a TOML file or a built-in recipe.
  static Recipe load(const std::string& name);
  // The one in a run's folder.
  static Recipe stored(const std::string& path);
  // Applies "key=value". The value is TOML, or bare text for a key that takes text.
  void set(const std::string& assignment) { set(assignment, {KeyOrigin::kSet, "--set " + assignment}); }
  void set(const std::string& assignment, const std::string& flag) {
    set(assignment, {KeyOrigin::kFlag, flag + " " + assignment});
  }
  void set(const std::string& assignment, const KeyOrigin& choice);

  // These know a key by the address of its field in this recipe.
  std::string key_at(RecipeKey::Field field);
  bool chose(RecipeKey::Field field) { return given.contains(key_at(field)); }
  void note_flag(RecipeKey::Field field, const char* flag) {
    given[key_at(field)] = {KeyOrigin::kFlag, flag};
  }
  // Sets a field unless the user has chosen it.
  template <class T>
  void offer(T& field, T value) {
    if (!chose(&field)) field = std::move(value);
  }

  const Method& method() const { return method_named(model.method); }
  // Throws if keys contradict each other.
  void check() const;
  TextShape text_shape(const Tokenizer& tokenizer, std::shared_ptr<const EmbeddingTable> table) const;
  std::string to_toml() const;
  // Each key's value, as TOML spells it.
  std::map<std::string, std::string> values() const;
};

struct BuiltInRecipe {
  const char *name, *text;
};
const std::vector<BuiltInRecipe>& built_in_recipes();

// Every key with its default and meaning, as a TOML file.
std::string describe_keys();

// Table by table, with the papers' keys before ours in each.
RecipeKeys keys_of(Recipe& recipe);
std::string spell_value(const RecipeKey& key);  // as TOML

// The tables that methods bring, each with its dot, in the order of their names.
KeyNames method_tables();
// Whether a method declares this key, and the recipe's does not.
bool is_another_methods(const std::string& key, const Recipe& recipe);

// Where each key applies: for which command, method, data and sampler.

// What a command is about to do with a recipe.
struct Use {
  bool trains = false, reads_data = false, writes_texts = false, makes_table = false, makes_shards = false;
  bool has_deadline = false;  // --minutes
};

// Why a key has no effect under this recipe, or nothing if it has one.
std::string why_idle(const std::string& key, const Recipe& recipe, const Use& use);

// The [sample] table with its automatic choices made. A threshold from a flag asks for the sampler that has
// one.
SampleConfig chosen_sampling(Recipe& recipe);

// Throws if the user gave a key that has no effect under any of these settings. Each must have the right
// `run.conditional`.
void expect_effect(std::span<const Recipe> settings, const Use& use);
inline void expect_effect(const Recipe& recipe, const Use& use) { expect_effect({&recipe, 1}, use); }

}  // namespace dlm
