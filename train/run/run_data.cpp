#include "train/run/run_data.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "data/corpus/rows.h"
#include "data/corpus/tokenised.h"
#include "data/embeddings/embeddings.h"
#include "data/io/files.h"
#include "train/run/plan.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;

// A run must find its data again from any folder.
void make_absolute(std::vector<std::string>& paths) {
  for (std::string& path : paths) {
    if (path != "-" && !path.empty()) path = fs::absolute(path);
  }
}

// A recipe with a source length, or one that drops long pairs, was written for its data, and its lengths
// stay.
void fit_to_pairs(Recipe& recipe, const Tokenised& data, const Notice& notice) {
  constexpr int kMostContext = 1024;
  constexpr double kTolerated = 0.01, kRefused = 0.1;
  for (const char* key : {"data.context", "data.source_length", "data.target_length", "data.drop_long"}) {
    if (recipe.given.contains(key)) return;
  }
  DataOptions& options = recipe.data;
  const auto cut_share = [&] {
    const auto rows = rows_of(data.train, data.tokenizer.special(), options, true);
    const Cuts& cuts = rows->cuts();
    const int64_t cut = cuts.dropped + std::max(cuts.targets, options.source_length > 0 ? 0 : cuts.sources);
    return static_cast<double>(cut) / static_cast<double>(rows->items());
  };
  const bool grows = options.source_length == 0 && !options.drop_long && cut_share() > kTolerated;
  if (grows) fit_lengths(data.train, kMostContext, options);
  if (const double share = cut_share(); share > kRefused) {
    throw InputError(fmt::format(
        "{}: {:.0f}% of its pairs do not fit in {} tokens{}; choose data.context, "
        "data.source_length and data.target_length for them",
        options.files.empty() ? "the built-in task" : options.files[0], 100 * share, options.context,
        options.target_length > 0 ? concat(", with ", options.target_length, " for the target") : ""));
  }
  if (grows) {
    notice(concat(
        "to fit the pairs, data.context is ", options.context,
        options.target_length > 0 ? concat(" and data.target_length is ", options.target_length) : ""));
  }
}

// A token takes a pretrained network megabytes of activations, so a micro-batch has few.
void fit_micro_batch(TrainConfig& config, const Corpus& corpus) {
  constexpr double kTokens = 512;
  const auto parts = static_cast<int64_t>(std::ceil(config.batch * mean_tokens(corpus) / kTokens));
  config.micro_batch = static_cast<int>(ceil_div(config.batch, parts));
}

// A recipe's own keys give way to a table that is narrower, or that dlm has mixed already.
void fit_to_table(Recipe& recipe, const EmbeddingTable& table) {
  EmbeddingOptions& options = recipe.embeddings;
  if (!recipe.given.contains("embeddings.width")) options.width = std::min(options.width, table.width);
  if (!recipe.given.contains("embeddings.random_share") && recipe.run.data_fingerprint.empty() &&
      fs::exists(fs::path(options.table) / kTableFile) && has_equal_norms(table))
    options.random_share = -1;
}

// Rows that have collapsed onto others are parted, unless the recipe has chosen a random share.
EmbeddingTable separated_table(const Recipe& recipe, const Dataset& dataset, std::optional<Embeddings> named,
                               const Notice& notice) {
  constexpr double kPartingShare = 0.1;
  const EmbeddingOptions& options = recipe.embeddings;
  EmbeddingTable table =
      table_for(dataset, std::move(named), options, recipe.model.network.width, recipe.train.seed);
  const bool may_part = options.random_share < 0;
  const Separation found = check_separation(table, dataset.tokenizer, may_part ? Notice() : notice);
  if (!may_part || found.collapsed_share <= Separation::kTolerated) return table;
  notice(fmt::format("{:.0f}% of the embeddings lay almost on another, so all get a random share of {}",
                     100 * found.collapsed_share, kPartingShare));
  return prepare_table({dataset.tokenizer, std::move(table)}, nullptr,
                       {.standardise = options.standardise, .random_share = kPartingShare},
                       recipe.train.seed);
}

TrainedTexts inherited_texts(const RunFolder& folder) {
  TrainedTexts texts;
  if (is_present(folder.inherited_hashes()))
    texts.add(map_file(folder.inherited_hashes()), folder.inherited_hashes());
  return texts;
}

// A shard folder has its own tokenizer, so one that the user names too must be that.
std::optional<Tokenizer> named_tokenizer(const Recipe& recipe) {
  const bool is_named = (recipe.given.contains("data.tokenizer") || !recipe.run.pretrained.empty()) &&
                        !recipe.data.tokenizer.empty();
  return is_named ? std::optional(Tokenizer::load(recipe.data.tokenizer)) : std::nullopt;
}

void write_hashes(const std::string& path, const std::function<void(const TrainedTexts::Write&)>& fill) {
  AtomicFile file(path);
  fill([&](std::string_view bytes) { file.write(bytes); });
  file.commit();
}

// From the run's files, if they are as they were.
MappedFile hash_again(const RunFolder& folder, const Recipe& recipe) {
  DataOptions options = recipe.data;
  if (std::ranges::count(options.files, "-") > 0) throw InputError("it read standard input");
  if (!options.valid.empty()) options.valid_share = 0;
  options.valid.clear();
  const Tokenised data = tokenise(options, folder.tokenizer(), inherited_texts(folder), nullptr);
  if (fingerprint_of(data, options) != recipe.run.data_fingerprint) throw InputError("its data has changed");
  Spool spool;
  TrainedTexts::write_hashes(data.train, data.tokenizer.special(),
                             [&](std::string_view bytes) { spool.write(bytes); });
  return spool.finish();
}

}  // namespace

TrainingData data_for_new_run(Recipe& recipe, const RunFolder* parent, const Notice& notice) {
  DataOptions& options = recipe.data;
  std::optional<Embeddings> table;
  if (parent == nullptr && recipe.method().reads_table)
    table = named_table(options, recipe.embeddings, notice);
  if (table) fit_to_table(recipe, table->table);

  TrainingData made{.inherited = parent != nullptr ? trained_texts(*parent) : TrainedTexts()};
  Tokenised data = tokenise(options,
                            parent != nullptr ? parent->tokenizer()
                            : table           ? table->tokenizer
                                              : named_tokenizer(recipe),
                            made.inherited, notice);
  for (const char* key : {"data.valid_share", "data.valid_limit"}) {
    if (data.has_valid_files && recipe.given.contains(key))
      throw InputError(
          concat(recipe.given[key], ": ", key, " has no effect, since the data has a validation split"));
  }
  const bool repeats = fingerprint_of(data, options) == recipe.run.data_fingerprint;
  if (recipe.run.conditional && !repeats) fit_to_pairs(recipe, data, notice);
  made.shards = data.train;
  Dataset& dataset = made.dataset = cut_into_rows(std::move(data), options, notice);
  if (!recipe.run.pretrained.empty() && !repeats && !recipe.given.contains("train.micro_batch"))
    fit_micro_batch(recipe.train, *dataset.train);

  const EmbeddingTable* fixed = table ? &table->table : nullptr;
  if (parent != nullptr) fixed = (dataset.embeddings = parent->embeddings()).get();
  expect_known(*dataset.train, dataset.tokenizer, fixed,
               options.files.empty() ? "the built-in task" : options.files[0]);
  if (!options.valid.empty()) expect_known(*dataset.valid.rows, dataset.tokenizer, fixed, options.valid[0]);
  if (parent == nullptr && recipe.method().reads_table)
    dataset.embeddings =
        std::make_shared<EmbeddingTable>(separated_table(recipe, dataset, std::move(table), notice));

  recipe.run = {dataset.conditional, dataset.fingerprint,
                parent != nullptr ? fs::absolute(parent->path()) : "", recipe.run.pretrained};
  // Plain text has nothing to align, and a run that starts from this one must know that.
  if (!dataset.conditional && parent == nullptr) recipe.model.network.aligned = false;
  make_absolute(options.files);
  make_absolute(options.valid);
  return made;
}

TrainingData data_for_resuming(const RunFolder& folder, const Recipe& recipe, const Notice& notice) {
  TrainingData made{.inherited = inherited_texts(folder)};
  Tokenised data = tokenise(recipe.data, folder.tokenizer(), made.inherited, notice);
  made.shards = data.train;
  made.dataset = cut_into_rows(std::move(data), recipe.data, notice);
  made.dataset.embeddings = folder.embeddings();
  return made;
}

void record_texts(const RunFolder& folder, const TrainingData& data) {
  if (fs::exists(folder.text_hashes())) return;
  if (!data.inherited.empty() || !data.inherited.complete())
    write_hashes(folder.inherited_hashes(), [&](const auto& write) { data.inherited.write(write); });
  write_hashes(folder.text_hashes(), [&](const auto& write) {
    TrainedTexts::write_hashes(data.shards, data.dataset.tokenizer.special(), write);
  });
}

// A run of the first release keeps nothing of its ancestors, but their paths.
TrainedTexts trained_texts(const RunFolder& folder) {
  constexpr int kMostAncestors = 100;  // a path that was used again may lead round in a circle
  TrainedTexts texts;
  RunFolder run = folder;
  for (int generation = 0; generation < kMostAncestors; ++generation) {
    const Recipe recipe = run.recipe();
    if (fs::exists(run.text_hashes())) {
      texts.add(map_file(run.text_hashes()), run.text_hashes());
    } else {
      try {
        texts.add(hash_again(run, recipe), run.path());
      } catch (const InputError&) {
        texts.add_unknown();
      }
    }
    if (recipe.run.init.empty()) return texts;
    if (fs::exists(run.inherited_hashes())) {
      texts.add(map_file(run.inherited_hashes()), run.inherited_hashes());
      return texts;
    }
    run = RunFolder(recipe.run.init);
    if (!run.holds_run() || run.tokenizer().json() != folder.tokenizer().json()) break;
  }
  texts.add_unknown();
  return texts;
}

Split held_out_split(const RunFolder& folder, const Recipe& recipe, const Tokenizer& tokenizer,
                     const Notice& notice) {
  DataOptions options = recipe.data;
  HeldOut valid;
  if (options.valid.empty()) {
    Tokenised data = tokenise(options, tokenizer, inherited_texts(folder), notice);
    if (fingerprint_of(data, folder.recipe().data) != recipe.run.data_fingerprint)
      throw InputError(
          "the run's data or its settings have changed, so the rows it kept out are unknown; give --data "
          "FILE");
    valid = std::move(data.valid);
  } else {
    valid = tokenise_validation(options, tokenizer, notice);
  }
  return validation_rows(std::move(valid), options, tokenizer, notice);
}

}  // namespace dlm
