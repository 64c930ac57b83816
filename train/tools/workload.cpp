#include "train/tools/workload.h"

#include <algorithm>
#include <numeric>

#include "data/io/files.h"
#include "ops/check/roofline.h"
#include "train/run/run_data.h"
#include "train/step/trainer.h"

namespace dlm {
namespace {

// A file or a folder, and not a pipe that a run once read from.
bool is_stored(const std::string& path) { return is_file(path) || is_folder(path); }

class RandomRows : public Corpus {
 public:
  RandomRows(RowShape shape, int vocabulary) : shape_(shape), vocabulary_(vocabulary) {}

  int64_t size() const override { return 1 << 20; }
  RowShape shape(int64_t) const override { return shape_; }
  Example at(int64_t row) const override {
    const Stream stream = random_stream(0, Purpose::kCheck, row);
    Example example{shape_, std::vector<Token>(shape_.prompt + shape_.target)};
    for (size_t i = 0; i < example.tokens.size(); ++i) example.tokens[i] = stream.below(vocabulary_, i);
    return example;
  }

 private:
  RowShape shape_;
  int vocabulary_;
};

// Learning a table takes long, and its values do not change the work.
std::shared_ptr<const EmbeddingTable> random_table(const Recipe& recipe, int vocabulary) {
  if (!recipe.method().reads_table) return nullptr;
  EmbeddingTable table;
  table.width = recipe.embeddings.width > 0 ? recipe.embeddings.width : recipe.model.network.width;
  table.tokens.resize(vocabulary);
  std::iota(table.tokens.begin(), table.tokens.end(), 0);
  const Stream stream = random_stream(0, Purpose::kCheck, 0);
  for (int32_t token = 0; token < vocabulary; ++token) {
    for (int i = 0; i < table.width; ++i)
      table.values.push_back(std::sqrt(12.f) * (stream.uniform(token, 0, i) - 0.5f));
  }
  return std::make_shared<EmbeddingTable>(std::move(table));
}

// The rows that the run keeps, if it has not finished and the user has chosen no others. Else its files.
Dataset rows_of_run(const RunFolder& run, const Recipe& recipe, const Notice& notice) {
  const DataOptions& data = recipe.data;
  const bool is_own =
      data.files == run.recipe().data.files &&
      std::ranges::none_of(recipe.given, [](const auto& key) { return is_listed({"data."}, key.first); });
  if (is_own && KeptRows(run.path()).have_training()) return data_for_resuming(run, recipe, notice).dataset;
  if (is_own && (data.files.empty() ? !data.built_in
                                    : !std::ranges::all_of(data.files, is_stored) ||
                                          !std::ranges::all_of(data.valid, is_stored)))
    throw InputError(run.path() + ": it keeps no training rows, and has no files here; give --data FILE");
  return load_dataset(data, run.tokenizer(), notice);
}

}  // namespace

std::string data_summary(const std::vector<std::string>& files) {
  if (files.empty()) return "the built-in task";
  return files.size() == 1 ? files[0] : concat(files[0], " and ", files.size() - 1, " more");
}

std::vector<Token> Workload::prompt(int64_t step, int64_t index) const {
  Example example = rows->at(scheduled_row(recipe.train, rows->size(), step, index));
  example.tokens.resize(example.shape.prompt);
  return example.tokens;
}

Workload random_workload(Recipe recipe, Sizes sizes, const RunFolder* run) {
  recipe.check();
  const DataOptions& data = recipe.data;
  // A pair's prompt holds two special tokens, and its target one.
  const int source = data.source_length > 0 ? std::min(data.source_length + 2, data.context - 1) : 1;
  const int prompt = sizes.count("prompt", source, 1, data.source_length > 0 ? source : data.context - 1);
  const int room =
      std::min(data.context - prompt, data.target_length > 0 ? data.target_length + 1 : INT32_MAX);
  const RowShape shape{prompt, sizes.count("target", room, 1, room), true};
  const auto usual = [&]() -> int {
    if (run != nullptr && data.tokenizer == run->recipe().data.tokenizer &&
        data.vocabulary == run->recipe().data.vocabulary)
      return run->tokenizer().size();
    return data.tokenizer.empty() ? data.vocabulary : Tokenizer::load(data.tokenizer).size();
  };
  const int vocabulary = sizes.count("vocabulary", sizes.has("vocabulary") ? 2 : usual(), 2, 1 << 20);
  recipe.run.conditional = prompt > 1;
  TextShape text{vocabulary,
                 data.context,
                 vocabulary - 1,
                 data.source_length,
                 data.target_length,
                 recipe.run.conditional,
                 random_table(recipe, vocabulary)};
  return {recipe,
          std::move(text),
          std::make_shared<RandomRows>(shape, vocabulary),
          concat("random tokens (", sizes.finish(), ")"),
          "",
          shape.target,
          true};
}

Workload data_workload(Recipe recipe, const Notice& notice) {
  recipe.check();
  const Dataset dataset = load_dataset(recipe.data, std::nullopt, notice);
  recipe.run.conditional = dataset.conditional;
  return {recipe, recipe.text_shape(dataset.tokenizer, random_table(recipe, dataset.tokenizer.size())),
          dataset.train, data_summary(recipe.data.files)};
}

Workload run_workload(const RunFolder& run, const Recipe& recipe, const Notice& notice) {
  recipe.check();
  const Dataset dataset = rows_of_run(run, recipe, notice);
  if (dataset.conditional != recipe.run.conditional) {
    throw InputError(concat(run.path(), " was trained on ", recipe.run.conditional ? "pairs" : "plain text",
                            ", and ", data_summary(recipe.data.files), " is read as the other kind"));
  }
  return {recipe, recipe.text_shape(dataset.tokenizer, run.embeddings()), dataset.train,
          data_summary(recipe.data.files), run.weights("ema")};
}

Workload quick_workload(const RunFolder& folder, Recipe recipe, Model& model) {
  constexpr double kSeconds = 1, kQuickAnywhere = 2e11;  // FLOPs
  constexpr int kLongestRow = 1024;
  Workload workload = [&] {
    try {
      return run_workload(folder, recipe, nullptr);
    } catch (const InputError&) {
      recipe.data.context = std::min(recipe.data.context, kLongestRow);
      return random_workload(recipe, Sizes(), &folder);
    }
  }();
  int& batch = workload.recipe.train.batch;
  const double row_flops = 6.0 * model.parameters().count() * model.training_rows(workload.rows->shape(0));
  if (batch * row_flops > kQuickAnywhere)
    batch = static_cast<int>(
        std::clamp<double>(kSeconds * measure_peaks(model.device()).fp32 / row_flops, 1, batch));
  return workload;
}

}  // namespace dlm
