#include "train/run/run_folder.h"

#include <fmt/format.h>
#include <zlib.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "data/embeddings/embeddings.h"
#include "data/io/files.h"
#include "data/io/json.h"
#include "data/io/safetensors.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;

std::string digest(const ReadBytes& read) {
  std::string part(size_t{1} << 20, 0);
  size_t size = 0;
  uLong checksum = 0;
  for (size_t count = 0; (count = read(part.data(), part.size())) > 0; size += count)
    checksum = crc32_z(checksum, reinterpret_cast<const Bytef*>(part.data()), count);
  return fmt::format("{} bytes with CRC-32 {:08x}", size, checksum);
}

}  // namespace

std::string size_and_hash(std::string_view bytes) { return digest(reader_of(bytes)); }

std::string size_and_hash_of_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return digest(
      [&](char* into, size_t size) { return file.read(into, static_cast<std::streamsize>(size)).gcount(); });
}

std::string size_and_hash(const EmbeddingTable& table) {
  return size_and_hash(
      {reinterpret_cast<const char*>(table.values.data()), table.values.size() * sizeof(float)});
}

bool RunFolder::holds_run() const { return is_present(recipe_path()); }

bool RunFolder::is_export() const {
  return is_present(averaged_weights()) && !is_present(history()) && !is_present(checkpoint());
}

void RunFolder::expect_unused() const {
  if (holds_run()) {
    throw InputError(
        concat(path_, ": already holds a run; continue it with --resume, or give another --out"));
  }
  NewFolder::expect_room(path_, "a run");
}

void RunFolder::create(const Recipe& recipe, const Dataset& dataset,
                       const std::function<void()>& write_the_rest) {
  NewFolder made(path_, "a run");
  write_file(tokenizer_path(), dataset.tokenizer.json());
  dataset.tokenizer.save_published_in(path_);
  if (dataset.embeddings) save_table(table_path(), *dataset.embeddings);
  write_the_rest();
  write_file(recipe_path(), recipe.to_toml());
  lock_ = made.finish_and_keep_lock();
}

void RunFolder::lock() { lock_.emplace(path_).clear_list(); }

Recipe RunFolder::recipe() const {
  if (!holds_run()) throw InputError(path_ + ": not a run folder: it has no recipe.toml");
  return Recipe::stored(recipe_path());
}

Recipe RunFolder::sampling_recipe() const {
  Recipe stored = recipe();
  if (stored.train.precision == "bf16") stored.train.precision = "auto";
  return stored;
}

Tokenizer RunFolder::tokenizer() const {
  Tokenizer tokenizer = Tokenizer::parse(map_file(tokenizer_path()).bytes, tokenizer_path());
  expect_as_started("input.tokenizer", size_and_hash(tokenizer.json()), tokenizer_path());
  return tokenizer.with_published_in(path_);
}

std::shared_ptr<const EmbeddingTable> RunFolder::embeddings() const {
  if (!recipe().method().reads_table) return nullptr;
  const auto table = std::make_shared<EmbeddingTable>(load_table(table_path(), tokenizer()));
  expect_as_started("input.embeddings", size_and_hash(*table), table_path());
  return table;
}

Facts RunFolder::first_start() const {
  Facts facts;
  read_json_log(history(), nullptr, [&](const nlohmann::json& line, std::string_view) {
    if (!facts.empty()) return;
    for (const auto& item : line.items()) {
      if (item.value().is_string()) facts[item.key()] = item.value().get<std::string>();
    }
  });
  return facts;
}

void RunFolder::expect_as_started(const std::string& fact, const std::string& found,
                                  const std::string& file) const {
  const Facts first = first_start();
  if (first.contains(fact) && first.at(fact) != found)
    throw InputError(concat(file, ": not the one that this run was trained with: it is ", found, ", not ",
                            first.at(fact)));
}

Facts RunFolder::ties() const {
  Facts ties;
  for (const std::string& file :
       {tokenizer_path(), table_path(), concat(path_, "/", Tokenizer::kPublishedFile)}) {
    if (is_present(file)) ties[fs::path(file).filename()] = size_and_hash_of_file(file);
  }
  return ties;
}

std::string RunFolder::table_path() const { return concat(path_, "/", kTableFile); }

std::string RunFolder::weights(const std::string& which) const {
  if (which != "ema" && which != "raw" && which != "best")
    throw InputError(concat("--weights must be ema, raw or best, not ", which));
  std::string file = which == "ema" ? averaged_weights() : which == "raw" ? checkpoint() : best_weights();
  if (!is_present(file)) {
    throw InputError(concat(file, ": missing; it is written at ",
                            which == "best" ? "the first validation" : "the first checkpoint"));
  }
  const Metadata stored = Safetensors(file).metadata();
  Facts found = ties();
  found.try_emplace(Tokenizer::kPublishedFile);  // the one whose absence nothing else would notice
  for (const auto& [name, hash] : found) {
    if (stored.contains(name) && stored.at(name) != hash)
      throw InputError(
          concat(file, ": these weights were trained with another ", name, " than the folder's"));
  }
  return file;
}

void RunFolder::append_metrics(const JsonLine& line) const { append_lines(metrics(), line.str()); }

void RunFolder::drop_metrics_after(int64_t step) const {
  std::string kept;
  read_json_log(metrics(), nullptr, [&](const nlohmann::json& line, std::string_view text) {
    if (!line.contains("step") || !(line["step"] > step)) kept += concat(text, "\n");
  });
  write_file(metrics(), kept);
}

}  // namespace dlm
