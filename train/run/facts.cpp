#include "train/run/run_folder.h"

#include "data/io/files.h"

namespace dlm {
namespace {

// A run may go on with other values of these keys: they say where its data is, what it shows and how it
// samples.
bool may_change(const std::string& key) {
  for (const char* prefix : {"data.files", "data.tokenizer", "train.log_every", "train.samples",
                             "train.checkpoint_minutes", "sample."}) {
    if (key.starts_with(prefix)) return true;
  }
  return key == "data.valid";
}

bool is_about_input(const std::string& key) { return key.starts_with("input."); }
bool is_about_machine(const std::string& key) { return key.starts_with("build.") || key == "device"; }

// Folders and pipes are left to the fingerprint.
void add_files(Facts& facts, const char* name, const std::vector<std::string>& paths) {
  for (size_t i = 0; i < paths.size(); ++i) {
    if (is_file(paths[i])) facts[concat("input.", name, "_", i + 1)] = size_and_hash_of_file(paths[i]);
  }
}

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
  // A description ends with the threads or the memory, on which no bit depends.
  std::string kind = device.description();
  kind.erase(std::min(kind.rfind(','), kind.size()));
  facts["device"] = kind + (kind.find('(') == std::string::npos ? "" : ")");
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
  add_files(facts, "file", recipe.data.files);
  add_files(facts, "valid_file", recipe.data.valid);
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

void expect_same_recipe(const RunFolder& folder, const Recipe& recipe) {
  const Facts first = folder.first_start();
  // A line that was torn as it was written has no end.
  if (first.empty() && is_present(folder.history()) && read_file(folder.history()).ends_with('\n'))
    throw InputError(folder.history() + ":1: damaged: not a JSON object");
  const std::string difference =
      differences(recipe.values(), first, [](const std::string& key) { return !may_change(key); });
  if (!difference.empty())
    throw InputError(concat(folder.path(), ": the recipe is not what this run started with: ", difference));
}

void expect_same_data(const RunFolder& folder, const Facts& facts, const Notice& notice) {
  Facts first = folder.first_start();
  first.emplace("input.fingerprint", facts.at("run.data_fingerprint"));
  if (const std::string difference = differences(facts, first, is_about_input); !difference.empty()) {
    throw InputError(
        concat(folder.path(), ": the data is not what this run started with: ", difference,
               " (its recipe.toml lists the files, and every file added to a listed folder counts)"));
  }
  if (const std::string difference = differences(facts, first, is_about_machine); !difference.empty())
    notice("the bits may differ from those of an unbroken run: " + difference);
}

void record_start(const RunFolder& folder, const Facts& facts, int ranks) {
  JsonLine line = JsonLine().integer("ranks", ranks);
  for (const auto& [key, value] : facts) line.text(key, value);
  append_lines(folder.history(), line.str());
}

}  // namespace dlm
