#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "data/corpus/rows.h"
#include "data/tokenizer/model_folder.h"
#include "train/recipe/resolve.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;

// A shard folder must be found again from any working folder.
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
  DataOptions& options = recipe.data;
  if (recipe.chose(&options.context) || recipe.chose(&options.source_length) ||
      recipe.chose(&options.target_length) || recipe.chose(&options.drop_long))
    return;
  const auto cut_share = [&] {
    const auto rows = rows_of(data.train, data.tokenizer, options, true);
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

// A recipe's own keys give way to a table that is narrower, or that dlm has mixed already.
void fit_to_table(Recipe& recipe, const EmbeddingTable& table) {
  EmbeddingOptions& options = recipe.embeddings;
  recipe.offer(options.width, std::min(options.width, table.width));
  if (recipe.run.data_fingerprint.empty() && fs::exists(fs::path(options.table) / kTableFile) &&
      has_equal_norms(table))
    recipe.offer(options.random_share, -1.0);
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

// A shard folder has its own tokenizer, so one that the user names too must be that.
std::optional<Tokenizer> named_tokenizer(Recipe& recipe) {
  const bool is_named = (recipe.chose(&recipe.data.tokenizer) || !recipe.run.pretrained.empty()) &&
                        !recipe.data.tokenizer.empty();
  if (!is_named) return std::nullopt;
  const std::string& name = recipe.data.tokenizer;
  const Tokenizer bare = Tokenizer::load(name);
  return recipe.run.pretrained.empty() ? bare
                                       : bare.with_published(tokenizer::published_json(name, bare), name);
}

}  // namespace

TrainingData fit_to_data(Recipe& recipe, const RunFolder* parent, const Notice& notice) {
  DataOptions& options = recipe.data;
  std::optional<Embeddings> table;
  if (parent == nullptr && recipe.method().reads_table)
    table = named_table(options, recipe.embeddings, notice);
  if (table) fit_to_table(recipe, table->table);

  TrainingData made;
  if (parent != nullptr) made.inherited = trained_texts(*parent);
  const std::optional<Tokenizer> tokenizer = parent != nullptr ? parent->tokenizer()
                                             : table           ? table->tokenizer
                                                               : named_tokenizer(recipe);
  Dataset& dataset = made.dataset;
  if (options.files.empty() && !options.built_in) {  // a conversion
    dataset = {*tokenizer, rows_of({}, *tokenizer, options, true), {}, recipe.run.conditional, "none"};
  } else {
    const Tokenised& data = made.tokens =
        tokenise(options, tokenizer, made.inherited.value_or(TrainedTexts()), notice);
    for (const std::string& key :
         {recipe.key_at(&options.valid_share), recipe.key_at(&options.valid_limit)}) {
      if (data.has_valid_files && recipe.given.contains(key))
        throw InputError(concat(recipe.given[key].place, ": ", key,
                                " has no effect, since the data has a validation split"));
    }
    const bool repeats = fingerprint_of(data, options) == recipe.run.data_fingerprint;
    if (recipe.run.conditional && !repeats) fit_to_pairs(recipe, data, notice);
    dataset = cut_into_rows(data, options, notice);
  }

  const EmbeddingTable* fixed = table ? &table->table : nullptr;
  if (parent != nullptr) fixed = (dataset.embeddings = parent->embeddings()).get();
  expect_known(*dataset.train, dataset.tokenizer, fixed,
               options.files.empty() ? "the built-in task" : options.files[0]);
  if (!options.valid.empty()) expect_known(*dataset.valid.rows, dataset.tokenizer, fixed, options.valid[0]);
  if (parent == nullptr && recipe.method().reads_table)
    dataset.embeddings =
        std::make_shared<EmbeddingTable>(separated_table(recipe, dataset, std::move(table), notice));

  if (dataset.tokenizer.has_template() && recipe.sample.temperature < 0) recipe.sample.temperature = 0;
  recipe.run.conditional = dataset.conditional;
  recipe.run.data_fingerprint = dataset.fingerprint;
  recipe.run.init = parent != nullptr ? fs::absolute(parent->path()) : "";
  // Plain text has nothing to align, and a run that starts from this one must know that.
  if (!dataset.conditional && parent == nullptr) recipe.model.network.aligned = false;
  make_absolute(options.files);
  make_absolute(options.valid);
  return made;
}

}  // namespace dlm
