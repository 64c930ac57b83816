#include "train/run/run_data.h"

#include "data/io/files.h"

namespace dlm {

TrainingData data_for_resuming(const RunFolder& folder, const Recipe& recipe, const Notice& notice) {
  const KeptRows kept(folder.path());
  TrainingData made =
      kept.exist() ? TrainingData{kept.all(recipe.data, folder.tokenizer())} : migrated_data(folder);
  const Tokenised& data = made.tokens;
  if (!kept.exist()) {
    if (!made.change.empty()) notice(concat(folder.path(), ": ", made.change));
  } else if (kept.have_training()) {
    made.dataset = cut_into_rows(data, recipe.data, notice);
  } else {
    made.dataset = {.tokenizer = data.tokenizer,
                    .valid = validation_rows(data.valid, recipe.data, data.tokenizer, nullptr),
                    .cuts = kept.cuts()};
  }
  made.dataset.embeddings = folder.embeddings();
  return made;
}

void keep_data(const RunFolder& folder, const TrainingData& data, bool will_train) {
  KeptRows kept(folder.path());
  if (kept.exist()) return;
  if (data.inherited) data.inherited->save(folder.inherited_hashes());
  // An older run whose rows change has been trained on both.
  const bool has_hashes = is_present(folder.text_hashes());
  if (!has_hashes || !data.change.empty()) {
    AtomicFile file(folder.text_hashes());
    const auto write = [&](std::string_view bytes) { file.write(bytes); };
    if (has_hashes) write(map_file(folder.text_hashes()).bytes);
    if (!has_hashes && !data.change.empty()) TrainedTexts::write_unknown(write);
    TrainedTexts::write_hashes(data.tokens.train, data.dataset.tokenizer.special(), write);
    file.commit();
  }
  kept.write(data.tokens, data.dataset, will_train);
}

// A run of version 0.1.0 keeps nothing of its ancestors, but their paths.
TrainedTexts trained_texts(const RunFolder& folder) {
  constexpr int kMostAncestors = 100;  // a path that was used again may lead round in a circle
  TrainedTexts texts;
  RunFolder run = folder;
  for (int generation = 0; generation < kMostAncestors; ++generation) {
    if (is_present(run.text_hashes())) {
      texts.add(map_file(run.text_hashes()), run.text_hashes());
    } else {
      add_migrated_texts(run, texts);
    }
    const std::string parent = run.recipe().run.init;
    if (parent.empty()) return texts;
    if (is_present(run.inherited_hashes())) {
      texts.add(map_file(run.inherited_hashes()), run.inherited_hashes());
      return texts;
    }
    run = RunFolder(parent);
    if (!run.holds_run() || run.tokenizer().json() != folder.tokenizer().json()) break;
  }
  texts.add_unknown();
  return texts;
}

}  // namespace dlm
