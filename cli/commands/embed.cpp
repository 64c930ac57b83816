#include <fmt/format.h>
#include <omp.h>

#include "cli/flags.h"
#include "cli/terminal.h"
#include "data/corpus/tokenised.h"
#include "data/embeddings/embeddings.h"
#include "data/io/json_line.h"
#include "engine/error.h"
#include "train/recipe/recipe.h"

namespace dlm {
namespace {

class Embed : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add(
        "table", table_,
        "A model's name or folder, a GloVe text file, a run, or a folder from dlm embed (default: learn "
        "one from --data)");
    flags.add("--out", out_, "Write the table and its tokenizer into this new folder");
    flags.add("--neighbours", words_, "Show the tokens most like these words");
    flags.add_count("-n", count_, 1, 1 << 20, "How many neighbours (default: 10)");
    data_flags_.declare(flags, "The corpus to learn from, or to cut a table to");
    flags.add_count(
        "--width", width_, 1, 1 << 16,
        concat("Reduce a table to this width, or learn one this wide (default: ", kLearnedWidth, ")"));
    flags.add("--cut", cut_, "Keep only the rows of the tokens in --data");
    flags.add("--learner", learner_, "ppmi (the default) or glove");
    flags.add("--tokenizer", tokenizer_,
              "For a learned table: a tokenizer.json, its folder or a model name (default: train one)");
    flags.add_count("--vocabulary", vocabulary_, 1, 1 << 24,
                    concat("The size of a trained tokenizer (default: ", DataOptions().vocabulary, ")"));
    flags.add_count("--seed", seed_, 0, INT64_MAX, "Decides every random number (default: 0)");
    flags.add_repeated("--set", assignments_, "key=value, for an embeddings.* or data.* key of a recipe");
    flags.add_count("--threads", threads_, 1, 1024, "CPU threads (default: all)");
    flags.add("--json", json_, "Print the summary, or each neighbour, as JSON");
  }

  int run() override {
    if (threads_) omp_set_num_threads(static_cast<int>(*threads_));
    if (count_ && words_.empty()) throw InputError("-n goes with --neighbours");
    const Recipe recipe = settings();
    std::optional<NewFolder> folder;
    if (!out_.empty()) folder.emplace(out_, "a table");
    const Embeddings embeddings = make_embeddings(recipe.data, recipe.embeddings, seed_, print_notice);
    if (folder) write_table_folder(*folder, embeddings);
    if (words_.empty()) print_summary(embeddings);
    for (const std::string& word : words_) print_neighbours(word, embeddings);
    if (!out_.empty())
      print_notice(
          concat("train with it: dlm train smoothie-tiny --set embeddings.table=", out_, " --out RUN"));
    return 0;
  }

 private:
  Recipe settings() const {
    Recipe recipe;
    for (const std::string& assignment : assignments_) recipe.set(assignment);
    EmbeddingOptions& options = recipe.embeddings;
    data_flags_.apply(recipe);
    if (!table_.empty()) options.table = table_;
    if (width_) options.width = static_cast<int>(*width_);
    if (cut_) options.cut = true;
    if (learner_) recipe.set("embeddings.learner=" + *learner_, "--learner");
    if (tokenizer_) recipe.data.tokenizer = *tokenizer_;
    if (vocabulary_) recipe.set(concat("data.vocabulary=", *vocabulary_), "--vocabulary");

    const bool is_named = !options.table.empty(), has_data = !recipe.data.files.empty();
    if (!is_named && !has_data)
      throw InputError("give a model such as bert-base-cased, a GloVe file, or --data to learn a table from");
    if (is_named && (learner_ || tokenizer_ || vocabulary_))
      throw InputError("--learner, --tokenizer and --vocabulary are for learning a table, so name none");
    if (options.cut && !has_data) throw InputError("--cut needs --data, the corpus whose tokens are kept");
    if (is_named && has_data) options.cut = true;
    recipe.run.conditional = holds_pairs(recipe.data);
    expect_effect(recipe, {.reads_data = has_data, .makes_table = true});
    return recipe;
  }

  void print_summary(const Embeddings& embeddings) const {
    const auto& [tokenizer, table] = embeddings;
    const Separation separation = check_separation(table, tokenizer, print_notice);
    print_result(
        json_
            ? JsonLine()
                  .integer("rows", table.rows())
                  .integer("width", table.width)
                  .integer("vocabulary", tokenizer.size())
                  .number("nearest_median", separation.median)
                  .number("nearest_least", separation.least)
                  .number("collapsed_share", separation.collapsed_share)
                  .str()
            : fmt::format("rows     {}, of {} tokens\nwidth    {}\nnearest  {:.3f} at the median and "
                          "{:.3f} at least, of the mean squared distance between rows",
                          table.rows(), tokenizer.size(), table.width, separation.median, separation.least));
  }

  void print_neighbours(const std::string& word, const Embeddings& embeddings) const {
    const int64_t row = row_of(word, embeddings);
    if (!json_) {
      print_result(concat("cosine  distance²  from \"",
                          one_line(token_name(embeddings.table.tokens[row], embeddings.tokenizer)), "\""));
    }
    for (const Neighbour& neighbour : neighbours_of(embeddings.table, row, count_.value_or(10))) {
      const std::string text = token_name(neighbour.token, embeddings.tokenizer);
      print_result(json_ ? JsonLine()
                               .text("word", word)
                               .text("neighbour", text)
                               .integer("token", neighbour.token)
                               .number("cosine", neighbour.cosine)
                               .number("squared_distance", neighbour.squared_distance)
                               .str()
                         : fmt::format("{:6.3f}  {:9.1f}  \"{}\"", neighbour.cosine,
                                       neighbour.squared_distance, one_line(text)));
    }
  }

  std::string table_, out_;
  std::vector<std::string> words_, assignments_;
  std::optional<std::string> learner_, tokenizer_;
  std::optional<int64_t> count_, width_, vocabulary_, threads_;
  int64_t seed_ = 0;
  bool cut_ = false, json_ = false;
  DataFlags data_flags_;
};

const bool registered = add_command<Embed>(
    {"embed", "Take an embedding table from a model or learn one, and show a word's neighbours",
     "dlm embed bert-base-cased --width 128 --out table --neighbours king"});

}  // namespace
}  // namespace dlm
