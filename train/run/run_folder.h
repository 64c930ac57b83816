#pragma once

#include "data/io/json_line.h"
#include "data/io/new_folder.h"
#include "engine/ranks/ranks.h"
#include "engine/tools/build_facts.h"
#include "models/model.h"
#include "train/recipe/recipe.h"

namespace dlm {

std::string size_and_hash(std::string_view bytes);
std::string size_and_hash_of_file(const std::string& path);
std::string size_and_hash(const EmbeddingTable& table);

// The files of one run.
class RunFolder {
 public:
  explicit RunFolder(std::string path) : path_(std::move(path)) {}

  // Throws unless the folder is absent, empty, or holds only what a killed command left.
  void expect_unused() const;
  // Takes the lock, writes the tokenizer and the table, and calls `write_the_rest`. The recipe
  // comes last, and makes the folder a run.
  void create(const Recipe& recipe, const Dataset& dataset, const std::function<void()>& write_the_rest);
  // Held for as long as this object lives, or its process. Throws if another has it.
  void lock();

  bool holds_run() const;
  bool is_export() const;  // it has weights, and was never trained here
  Recipe recipe() const;
  Recipe sampling_recipe() const;  // the same, with bf16 only where it is the faster
  // These throw if the file is not the one that the run started with.
  Tokenizer tokenizer() const;
  std::shared_ptr<const EmbeddingTable> embeddings() const;  // absent unless its method reads them
  const std::string& path() const { return path_; }
  std::string averaged_weights() const { return path_ + "/model.safetensors"; }
  std::string best_weights() const { return path_ + "/best.safetensors"; }
  std::string checkpoint() const { return path_ + "/checkpoint.safetensors"; }
  std::string history() const { return path_ + "/history.jsonl"; }
  std::string metrics() const { return path_ + "/metrics.jsonl"; }
  std::string tuning() const { return path_ + "/tuning.json"; }
  std::string text_hashes() const { return path_ + "/texts.hashes"; }
  std::string inherited_hashes() const { return path_ + "/inherited.hashes"; }
  // `which` is "ema", "raw" or "best". Throws if they belong to another tokenizer or table.
  std::string weights(const std::string& which) const;
  // What weights keep in their metadata for that: the hashes of the folder's tokenizer and table.
  Facts ties() const;
  // The first line of the history. Empty if the run was killed before it wrote any.
  Facts first_start() const;

  void append_metrics(const JsonLine& line) const;
  // Drops the lines of steps that a resumed run is about to take again.
  void drop_metrics_after(int64_t step) const;

 private:
  void expect_as_started(const std::string& fact, const std::string& found, const std::string& file) const;
  std::string recipe_path() const { return path_ + "/recipe.toml"; }
  std::string tokenizer_path() const { return path_ + "/tokenizer.json"; }
  std::string table_path() const;

  std::string path_;
  std::optional<FolderLock> lock_;
};

// What decides a run's bits, written down so that ranks and resumed runs can be held to it.

// The build, the kind of device and every key of the recipe.
Facts facts_of(const Recipe& recipe, const Device& device);
// The same, with the hashes of the data.
Facts facts_of(const Recipe& recipe, const Device& device, const Dataset& dataset);

// Throws on every rank, with the difference, unless all have the same facts.
void expect_agreement(Ranks& ranks, const Facts& facts);

// Throws with the difference if the recipe is not the one that the run started with.
void expect_same_recipe(const RunFolder& folder, Recipe recipe);
// Another build or device is allowed, with a notice.
void note_other_machine(const RunFolder& folder, const Facts& facts, const Notice& notice);

// Adds a line to the folder's history.
void record_start(const RunFolder& folder, const Facts& facts, int ranks);

// Copies what sampling, evaluating and fine-tuning need of a run into a new folder, with no optimiser state,
// no text and no path. `weights`, "ema" or "best", become its only ones.
void export_run(const RunFolder& run, const std::string& weights, const std::string& path);

}  // namespace dlm
