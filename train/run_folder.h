#pragma once

#include "data/json_line.h"
#include "models/model.h"
#include "train/recipe.h"

namespace dlm {

// The files of one run.
class RunFolder {
 public:
  explicit RunFolder(std::string path) : path_(std::move(path)) {}

  // Throws unless the folder is absent, empty, or holds only what a killed `create` left.
  void expect_unused() const;
  // Takes the lock, writes the tokenizer and the table, and calls `write_checkpoint`. The recipe
  // comes last, and makes the folder a run.
  void create(const Recipe& recipe, const Dataset& dataset, const std::function<void()>& write_checkpoint);
  // Held for as long as this object lives, or its process. Throws if another has it.
  void lock();

  Recipe recipe() const;
  Tokenizer tokenizer() const;
  std::shared_ptr<const EmbeddingTable> embeddings() const;  // absent unless its method reads them
  const std::string& path() const { return path_; }
  std::string averaged_weights() const { return path_ + "/model.safetensors"; }
  std::string best_weights() const { return path_ + "/best.safetensors"; }
  std::string checkpoint() const { return path_ + "/checkpoint.safetensors"; }
  std::string history() const { return path_ + "/history.jsonl"; }
  // `which` is "ema", "raw" or "best".
  std::string weights(const std::string& which) const;

  void append_metrics(const JsonLine& line) const;
  // Drops the lines of steps that a resumed run is about to take again.
  void drop_metrics_after(int64_t step) const;

 private:
  std::string recipe_path() const { return path_ + "/recipe.toml"; }
  std::string tokenizer_path() const { return path_ + "/tokenizer.json"; }
  std::string table_path() const;
  std::string metrics_path() const { return path_ + "/metrics.jsonl"; }

  std::string path_;
  std::shared_ptr<void> lock_;
};

}  // namespace dlm
