#include "train/run/run_folder.h"

#include <algorithm>
#include <filesystem>

#include "data/io/safetensors.h"
#include "train/run/run_data.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;

void cut_to_last_name(std::string& path) {
  if (!path.empty()) path = (fs::path(path) / "").lexically_normal().parent_path().filename();
}

// As in "gpt2" or "Qwen/Qwen3-0.6B-Base".
bool may_name_a_model(const std::string& name) {
  return name.find_first_of("/.~") != 0 && std::ranges::count(name, '/') < 2 && !is_present(name);
}

// Data keeps its files' own names, since no files at all would mean the built-in task.
Recipe without_paths(Recipe recipe) {
  std::ranges::for_each(recipe.data.files, cut_to_last_name);
  std::ranges::for_each(recipe.data.valid, cut_to_last_name);
  for (std::string* name :
       {&recipe.data.tokenizer, &recipe.embeddings.table, &recipe.run.init, &recipe.run.pretrained}) {
    if (!may_name_a_model(*name)) cut_to_last_name(*name);
  }
  return recipe;
}

}  // namespace

void export_run(const RunFolder& run, const std::string& weights, const std::string& path) {
  if (weights != "ema" && weights != "best")
    throw InputError("--weights must be ema or best, not " + weights);
  const Recipe recipe = without_paths(run.recipe());
  const Dataset parts{.tokenizer = run.tokenizer(), .embeddings = run.embeddings()};
  const MappedFile model = map_file(run.weights(weights));
  Safetensors(run.weights(weights), model).check_seal();
  const TrainedTexts texts = trained_texts(run);

  NewFolder::expect_room(path, "an export");
  RunFolder copy(path);
  copy.create(recipe, parts, [&] {
    write_file(copy.averaged_weights(), model.bytes);
    if (is_present(run.metrics())) write_file(copy.metrics(), map_file(run.metrics()).bytes);
    texts.save(copy.text_hashes());
    TrainedTexts().save(copy.inherited_hashes());  // the first has them too
  });
}

}  // namespace dlm
