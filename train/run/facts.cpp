#include "train/run/run_folder.h"

#include "data/io/files.h"
#include "train/tuning/table.h"

namespace dlm {
namespace {

bool is_about_machine(const std::string& key) { return key.starts_with("build.") || key == "device"; }

// "KEY is A, not B; …" over the chosen keys that both have, since a later version may know more.
template <class Choice>
std::string differences(const Facts& found, const Facts& wanted, const Choice& is_chosen) {
  std::string text;
  for (const auto& [key, value] : found) {
    if (is_chosen(key) && wanted.contains(key) && wanted.at(key) != value)
      text += concat(text.empty() ? "" : "; ", key, " is ", value, ", not ", wanted.at(key));
  }
  return text;
}

}  // namespace

Facts facts_of(const Recipe& recipe, const Device& device) {
  Facts facts = build_facts();
  facts.merge(recipe.values());
  facts["device"] = device.identity();
  facts["build.tuning"] = table_of(device).empty() ? "none" : size_and_hash(table_of(device));
  return facts;
}

Facts facts_of(const Recipe& recipe, const Device& device, const Dataset& dataset) {
  Facts facts = facts_of(recipe, device);
  facts["input.fingerprint"] = dataset.fingerprint;
  facts["input.rows"] = concat(dataset.train->size());
  facts["input.valid_rows"] = concat(dataset.valid.rows ? dataset.valid.rows->size() : 0);
  facts["input.tokenizer"] = size_and_hash(dataset.tokenizer.json());
  facts["input.valid_hash"] = dataset.valid.hash;
  if (dataset.embeddings) facts["input.embeddings"] = size_and_hash(*dataset.embeddings);
  return facts;
}

void expect_agreement(Ranks& ranks, const Facts& facts) {
  std::vector<std::string> keys_and_values;
  for (const auto& [key, value] : facts) keys_and_values.insert(keys_and_values.end(), {key, value});
  std::vector<Facts> all;
  for (const std::vector<std::string>& texts : ranks.gather_texts(keys_and_values)) {
    Facts& theirs = all.emplace_back();
    for (size_t i = 0; i < texts.size(); i += 2) theirs[texts[i]] = texts[i + 1];
    const std::string difference = differences(theirs, all.front(), [](const std::string&) { return true; });
    if (!difference.empty())
      throw InputError(concat("rank ", all.size() - 1, " differs from rank 0: ", difference));
  }
}

void expect_same_recipe(const RunFolder& folder, Recipe recipe) {
  const Facts first = folder.first_start();
  // A line that was torn as it was written has no end.
  if (first.empty() && is_present(folder.history()) && read_file(folder.history()).ends_with('\n'))
    throw InputError(folder.history() + ":1: damaged: not a JSON object");
  Facts fixed;
  for (const RecipeKey& key : keys_of(recipe)) {
    if (!key.is(kMayChange)) fixed[key.name] = spell_value(key);
  }
  const std::string difference = differences(fixed, first, [](const std::string&) { return true; });
  if (!difference.empty())
    throw InputError(concat(folder.path(), ": the recipe is not what this run started with: ", difference));
}

void note_other_machine(const RunFolder& folder, const Facts& facts, const Notice& notice) {
  if (const std::string difference = differences(facts, folder.first_start(), is_about_machine);
      !difference.empty())
    notice("the bits may differ from those of an unbroken run: " + difference);
}

void record_start(const RunFolder& folder, const Facts& facts, int ranks) {
  JsonLine line = JsonLine().integer("ranks", ranks);
  for (const auto& [key, value] : facts) line.text(key, value);
  is_present(folder.history()) ? append_lines(folder.history(), line.str())
                               : write_file(folder.history(), line.str() + '\n');
}

}  // namespace dlm
