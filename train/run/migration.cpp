// Runs of versions 0.1 and 0.2 kept no rows, so their files are read once more, by today's rules.
#include <algorithm>
#include <filesystem>

#include "data/corpus/shard_folder.h"
#include "data/io/stable_hash.h"
#include "data/readers/text_stream.h"
#include "train/run/run_data.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse(const RunFolder& folder, const std::string& cause) {
  throw InputError(concat(folder.path(), ": the data is not what this run started with: ", cause));
}

// The history has a hash of each file that was named. Of a folder it has none, but the run's last start,
// which is the history's time, found the folder whole.
void expect_unchanged(const RunFolder& folder, const std::vector<std::string>& paths, const char* fact,
                      bool gives_other_rows) {
  const Facts first = folder.first_start();
  for (size_t i = 0; i < paths.size(); ++i) {
    if (const auto hash = first.find(concat(fact, i + 1)); hash != first.end()) {
      if (size_and_hash_of_file(paths[i]) != hash->second) refuse(folder, paths[i] + " has changed");
      continue;
    }
    if (!gives_other_rows) continue;
    if (first.empty() || !is_folder(paths[i]) || is_shard_folder(paths[i]))
      refuse(folder, paths[i] + " gives other rows");
    const TrainingFiles files = training_files({paths[i]}, nullptr);
    for (const auto& split : {files.train, files.valid}) {
      for (const DataFile& file : split) {
        for (const fs::path& path : {fs::path(file.path), fs::path(file.path).parent_path()}) {
          if (fs::last_write_time(path) > fs::last_write_time(folder.history()))
            refuse(folder,
                   concat(path.string(), " has changed; if it was only copied, touch ", folder.history()));
        }
      }
    }
  }
}

TrainedTexts inherited_texts(const RunFolder& folder) {
  TrainedTexts texts;
  if (is_present(folder.inherited_hashes()))
    texts.add(map_file(folder.inherited_hashes()), folder.inherited_hashes());
  return texts;
}

// Knows which records the run has never been trained on.
class Unseen {
 public:
  Unseen(const RunFolder& folder, const DataOptions& options)
      : tokenizer_(folder.tokenizer()), has_hashes_(is_present(folder.text_hashes())) {
    if (has_hashes_) texts_ = trained_texts(folder);
    // Both versions held out the sources with the lowest hashes, as far as this one, or up to their limit.
    if (has_hashes_ || std::atoll(folder.first_start()["input.valid_rows"].c_str()) < options.valid_limit)
      highest_held_ = static_cast<uint64_t>(options.valid_share * 0x1p64);
  }

  // `is_apart`: the record is in a file that the run knew for validation.
  bool operator()(const Record& record, bool is_apart) const {
    // Of a text that they read otherwise, no hash tells anything.
    const auto was_trimmed = [](const std::string& text) { return trimmed(text) != text; };
    if (!is_apart && (!record.turns.empty() || was_trimmed(record.source) ||
                      std::ranges::any_of(record.targets, was_trimmed)))
      return false;
    const std::string& text = record.source.empty() ? record.targets[0] : record.source;
    const std::vector<uint64_t> hashes = prefix_hashes(tokenizer_.encode(text));
    return (is_apart || stable_hash(text) < highest_held_) &&
           !texts_.has_source(record.source.empty() ? hashes.front() : hashes.back());
  }

  bool knew_splits() const { return has_hashes_ && texts_.complete(); }

 private:
  Tokenizer tokenizer_;
  bool has_hashes_;
  TrainedTexts texts_;
  uint64_t highest_held_ = 0;
};

// Today's records, of which only those are held out that the run is known not to have trained on.
Tokenised divide_again(const RunFolder& folder, const DataOptions& options, const Tokenizer& tokenizer) {
  const Unseen is_unseen(folder, options);
  const TrainingFiles files = training_files(options.files, nullptr);
  const bool holds_out = options.valid.empty() && files.valid.empty();
  Encoder train(tokenizer, holds_pairs(options));
  std::vector<Record> held;
  read_files(files.train, options.read, nullptr, [&](Record record) {
    const bool is_held = holds_out && std::ssize(held) < options.valid_limit && is_unseen(record, false);
    is_held ? held.push_back(std::move(record)) : train.add(std::move(record));
  });
  const auto validate = [&](const std::vector<DataFile>& valid, bool is_apart) {
    read_files(valid, options.read, nullptr, [&](Record record) {
      if (is_unseen(record, is_apart)) held.push_back(std::move(record));
    });
  };
  if (!options.valid.empty()) validate(held_out_files(options.valid, SplitName::kValid, nullptr), true);
  if (options.valid.empty() && !holds_out) validate(files.valid, is_unseen.knew_splits());
  Tokenised data{tokenizer, train.finish(), tokenise_records(std::move(held), tokenizer)};
  if (options.both_ways && holds_pairs(options)) add_swapped_pairs(data);
  return data;
}

}  // namespace

TrainingData migrated_data(const RunFolder& folder) {
  const Recipe recipe = folder.recipe();
  const DataOptions& options = recipe.data;
  if (folder.is_export()) throw InputError(folder.path() + ": an export holds no data");
  if (options.files.empty() && !options.built_in)
    throw InputError(folder.path() + ": it was converted with no data");
  for (const auto& paths : {options.files, options.valid}) {
    for (const std::string& path : paths) {
      if (path != "-" && !is_present(path)) throw InputError(path + ": the run's own data is not here");
    }
  }
  TrainingData made{tokenise(options, folder.tokenizer(), inherited_texts(folder), nullptr)};
  made.dataset = cut_into_rows(made.tokens, options, nullptr);
  const Facts first = folder.first_start();
  const auto differs = [&](const char* fact, const std::string& found) {
    return first.contains(fact) && first.at(fact) != found;
  };
  const bool is_same_split = made.dataset.fingerprint == recipe.run.data_fingerprint &&
                             !differs("input.valid_hash", made.dataset.valid.hash);
  expect_unchanged(folder, options.files, "input.file_", !is_same_split);
  expect_unchanged(folder, options.valid, "input.valid_file_", !is_same_split);
  if (!is_same_split) {
    made.tokens = divide_again(folder, options, made.tokens.tokenizer);
    made.dataset = cut_into_rows(made.tokens, options, nullptr);
    made.change = concat("its files are now read otherwise, so it goes on with ", made.dataset.train->size(),
                         " rows, and validates on the ", made.dataset.valid.rows->size(),
                         " that it is known not to have trained on");
  } else if (made.dataset.cuts.targets > 0 || differs("input.rows", concat(made.dataset.train->size()))) {
    made.change = "long texts are now cut otherwise, and a cut one has no end token";
  }
  return made;
}

void add_migrated_texts(const RunFolder& folder, TrainedTexts& texts) {
  const Recipe recipe = folder.recipe();
  try {
    if (std::ranges::count(recipe.data.files, "-") > 0) return texts.add_unknown();
    const Tokenised data = migrated_data(folder).tokens;
    if (fingerprint_of(data, recipe.data) != recipe.run.data_fingerprint) texts.add_unknown();
    Spool spool;
    TrainedTexts::write_hashes(data.train, data.tokenizer.special(),
                               [&](std::string_view bytes) { spool.write(bytes); });
    texts.add(spool.finish(), folder.path());
  } catch (const InputError&) {
    texts.add_unknown();
  }
}

}  // namespace dlm
