#include "train/run/run_data.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "data/io/files.h"
#include "train/recipe/recipe.h"
#include "train/step/trainer.h"
#include "train/tools/workload.h"

namespace dlm {
namespace {

std::string data_name(const DataOptions& data, bool is_given) {
  if (is_given || data.files.empty()) return data_summary(data.files);
  return data.valid.empty() ? "kept out of " + data_summary(data.files) : data_summary(data.valid);
}

}  // namespace

Split split_to_score(const RunFolder& folder, const Recipe& recipe, const Tokenizer& tokenizer,
                     const Model& model, bool is_given, const Notice& notice) {
  const DataOptions& data = recipe.data;
  for (const std::string& file : data.valid.empty() ? data.files : data.valid) {
    if (!is_given && file != "-" && !is_present(file))
      throw InputError(file + ": the run's own data is not here; give --data FILE");
  }
  Split split = is_given || data.files.empty() ? load_split(data, tokenizer, notice)
                                               : held_out_split(folder, recipe, tokenizer, notice);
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
          .weights_hash = file_hash(folder.weights(weights)),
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
