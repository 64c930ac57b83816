#include "train/run_folder.h"

#include <sys/file.h>

#include <cerrno>
#include <cinttypes>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "data/embeddings/files.h"
#include "data/files.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockName = ".lock";

bool exists(const std::string& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

}  // namespace

void RunFolder::expect_unused() const {
  if (exists(recipe_path())) {
    throw InputError(
        concat(path_, ": already holds a run; continue it with --resume, or give another --out"));
  }
  if (!exists(path_)) return;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(path_, error)) {
    const fs::path name = entry.path().filename(),
                   whole = name.extension() == ".partial" ? name.stem() : name;
    const bool is_ours = name == kLockName || whole == "tokenizer.json" || whole == kTableFile ||
                         whole == "recipe.toml" || whole == fs::path(checkpoint()).filename();
    if (!is_ours || !exists(concat(path_, "/", kLockName)))
      throw InputError(path_ + ": not empty; a run needs a new or empty folder");
  }
  if (error) throw InputError(concat(path_, ": cannot hold a run: ", error.message()));
}

void RunFolder::create(const Recipe& recipe, const Dataset& dataset,
                       const std::function<void()>& write_checkpoint) {
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) throw InputError(concat(path_, ": cannot create: ", error.message()));
  lock();
  expect_unused();
  for (const std::string& stale : {table_path(), checkpoint()}) {
    fs::remove(stale, error);
    fs::remove(stale + ".partial", error);
  }
  write_file(tokenizer_path(), dataset.tokenizer.json());
  if (dataset.embeddings) save_table(table_path(), *dataset.embeddings);
  write_checkpoint();
  write_file(recipe_path(), recipe.to_toml());
}

void RunFolder::lock() {
  std::FILE* file = std::fopen(concat(path_, "/", kLockName).c_str(), "ae");
  if (file == nullptr) throw InputError(concat(path_, ": cannot write: ", std::strerror(errno)));
  lock_ = std::shared_ptr<std::FILE>(file, std::fclose);
  // Any other failure means a file system without locks, which is no reason not to train.
  if (flock(fileno(file), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw InputError(path_ + ": another dlm is training in this folder");
  }
}

Recipe RunFolder::recipe() const {
  if (!exists(recipe_path())) throw InputError(path_ + ": not a run folder: it has no recipe.toml");
  return Recipe::load(recipe_path());
}

Tokenizer RunFolder::tokenizer() const {
  return Tokenizer::parse(map_file(tokenizer_path()).bytes, tokenizer_path());
}

std::shared_ptr<const EmbeddingTable> RunFolder::embeddings() const {
  if (!recipe().model.reads_embeddings()) return nullptr;
  return std::make_shared<EmbeddingTable>(load_table(table_path(), tokenizer()));
}

std::string RunFolder::table_path() const { return concat(path_, "/", kTableFile); }

std::string RunFolder::weights(const std::string& which) const {
  if (which != "ema" && which != "raw" && which != "best")
    throw InputError(concat("--weights must be ema, raw or best, not ", which));
  std::string file = which == "ema" ? averaged_weights() : which == "raw" ? checkpoint() : best_weights();
  if (!exists(file)) {
    throw InputError(concat(file, ": missing; it is written at ",
                            which == "best" ? "the first validation" : "the first checkpoint"));
  }
  return file;
}

void RunFolder::append_metrics(const JsonLine& line) const {
  std::ofstream file(metrics_path(), std::ios::app);
  file << line.str() << '\n' << std::flush;
  expect(file.good(), metrics_path(), ": cannot write: ", std::strerror(errno));
}

void RunFolder::drop_metrics_after(int64_t step) const {
  std::ifstream file(metrics_path());
  std::string kept;
  for (std::string line; std::getline(file, line) && !file.eof();) {
    int64_t logged = 0;
    if (std::sscanf(line.c_str(), "{\"step\":%" SCNd64, &logged) != 1 || logged <= step) kept += line + '\n';
  }
  write_file(metrics_path(), kept);
}

}  // namespace dlm
