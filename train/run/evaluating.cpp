#include "train/run/run_data.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "train/recipe/recipe.h"
#include "train/step/trainer.h"
#include "train/tools/workload.h"

namespace dlm {
namespace {

std::string data_name(const DataOptions& data, bool is_given) {
  if (is_given || data.is_built_in()) return data_summary(data.files);
  return data.valid.empty() ? "kept out of " + data_summary(data.files) : data_summary(data.valid);
}

HeldOut held_out_of(const RunFolder& folder, Recipe recipe, const Tokenizer& tokenizer,
                    const Notice& notice) {
  if (recipe.chose(&recipe.data.valid)) return tokenise_validation(recipe.data, tokenizer, notice);
  ReadOptions& read = recipe.data.read;
  for (const RecipeKey::Field field : std::initializer_list<RecipeKey::Field>{
           &recipe.data.files, &recipe.data.valid_limit, &read.source, &read.targets, &read.format,
           &read.documents, &read.separator, &read.header, &read.quoting}) {
    if (const std::string key = recipe.key_at(field); recipe.given.contains(key))
      throw InputError(concat(recipe.given[key].place, ": ", key,
                              " has no effect, since the run keeps its held-out rows; give --data FILE"));
  }
  if (const KeptRows rows(folder.path()); rows.exist()) return rows.held_out();
  try {
    return migrated_data(folder).tokens.valid;
  } catch (const InputError& error) {
    throw InputError(concat(error.what(), "; give --data FILE"));
  }
}

}  // namespace

Split split_to_score(const RunFolder& folder, const Recipe& recipe, const Tokenizer& tokenizer,
                     const Model& model, bool is_given, const Notice& notice) {
  const DataOptions& data = recipe.data;
  Split split =
      is_given || data.is_built_in()
          ? load_split(data, tokenizer, notice)
          : validation_rows(held_out_of(folder, recipe, tokenizer, notice), data, tokenizer, notice);
  if (!split.rows || split.rows->size() == 0)
    throw InputError(is_given ? data.files.front() + ": no row fits the length limits"
                              : "no rows were kept out of training; give --data FILE");
  if (recipe.run.conditional == split.pairs.empty()) {
    throw InputError(recipe.run.conditional
                         ? "this model was trained on pairs: name the columns with --source and --target"
                         : "this model was trained on plain text: leave out --source");
  }
  if (is_given) expect_known(*split.rows, tokenizer, model.text().embeddings.get(), data.files.front());
  return split;
}

void keep_records_apart(Recipe& recipe, bool is_given) {
  DataOptions& data = recipe.data;
  if (is_given) data.pack = data.drop_long = false;
  if ((data.pack && !recipe.run.conditional) || data.drop_long)
    throw InputError("--each needs --data, since this run packs or drops its records");
}

Provenance provenance_of(const RunFolder& folder, const Recipe& recipe, const Device& device,
                         const std::string& weights, bool is_given) {
  return {.weights = weights,
          .weights_hash = hash_of_weights(folder.weights(weights)),
          .precision = resolved_precision(recipe.train.precision, device),
          .data = data_name(recipe.data, is_given)};
}

std::string sample_settings(const Recipe& recipe) {
  std::vector<std::string> settings;
  for (auto [key, value] : recipe.values()) {
    std::erase(value, '"');
    if (key.starts_with("sample.") && why_idle(key, recipe, {.writes_texts = true}).empty())
      settings.push_back(concat(key.substr(key.find('.') + 1), "=", value));
  }
  return fmt::format("{}", fmt::join(settings, " "));
}

}  // namespace dlm
