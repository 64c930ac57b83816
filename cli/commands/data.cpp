#include <fmt/format.h>
#include <omp.h>

#include "cli/command.h"
#include "cli/terminal.h"
#include "data/corpus/shard_folder.h"
#include "data/io/json_line.h"
#include "data/readers/records.h"
#include "data/task/word_problems.h"
#include "engine/error.h"
#include "engine/tools/profiler.h"
#include "train/recipe/recipe.h"

namespace dlm {
namespace {

// A status line on a terminal; in a log, a line now and then.
class Progress {
 public:
  void operator()(const ShardProgress& state) {
    if (state.records % 64 != 0 || now() - shown_ < interval_) return;
    shown_ = now();
    std::string line = concat(state.tokenising ? "tokenising: " : "reading: ", state.records, " records");
    if (state.total_records > 0) line += concat(" (", 100 * state.records / state.total_records, "%)");
    if (state.tokenising) line += concat(", ", state.tokens, " tokens");
    (status_is_shown() ? print_status : print_notice)(line);
  }

 private:
  double interval_ = status_is_shown() ? 0.2 : 10;  // seconds
  double shown_ = now();
};

class Data : public Command {
 public:
  void declare(Flags& flags) override {
    ReadOptions& read = options_.read;
    flags.add("files", options_.files, "Files of text or tables; archives; folders; - for standard input");
    flags.add_count("--problems", problems_, 1, INT32_MAX,
                    "Print this many training problems of the built-in task, as JSON lines");
    flags.add("--out", out_, "Write shards into this new folder, for dlm train --data");
    flags.add("--print", print_, "Print the training files' records as they are read, as JSON lines");
    flags.add("--source", read.source, "The column of a pair's input: a name, a number, or a+b for several");
    flags.add("--target", read.targets, "The column of the text; several are alternatives");
    flags.add_choice("--format", read.format, {"auto", "text", "csv", "tsv", "jsonl"}, "The files' format");
    flags.add_choice("--documents", read.documents, {"auto", "line", "paragraph", "file", "separator"},
                     "How plain text divides");
    flags.add("--separator", read.separator, "The line between documents (default: <|endoftext|>)");
    flags.add_choice("--header", read.header, {"auto", "yes", "no"}, "Whether a table has one");
    flags.add_choice("--quoting", read.quoting, {"auto", "csv", "backslash", "none"},
                     "What quotes in a table mean");
    flags.add("--tokenizer", options_.tokenizer,
              "A tokenizer.json, its folder or a model name (default: train one)");
    flags.add_count("--vocabulary", vocabulary_, 1, 1 << 24,
                    concat("The size of a trained tokenizer (default: ", options_.vocabulary, ")"));
    flags.add("--valid", options_.valid, "Files for validation, in place of a share of the others");
    flags.add("--valid-share", valid_share_,
              fmt::format("The share kept out for validation (default: {})", options_.valid_share));
    flags.add_count("--valid-limit", valid_limit_, 0, INT32_MAX,
                    concat("The most sources or documents kept out (default: ", options_.valid_limit, ")"));
    flags.add_count("--threads", threads_, 1, 4096, "CPU threads (default: all)");
    flags.add("--json", json_, "Print the summary as JSON");
  }

  int run() override {
    if (options_.files.empty() == (problems_ == 0))
      throw InputError("give either files to read or --problems N");
    if (problems_ > 0 && !out_.empty()) throw InputError("--problems prints them, and takes no --out");
    if (problems_ == 0 && print_ == !out_.empty())
      throw InputError("give either --out DIR to write shards or --print to see the records");
    apply_flags();
    for (int64_t index = 0; index < problems_; ++index) {
      const WordProblem problem = word_problem(ProblemSet::kTrain, index);
      print_result(json_line({problem.question, {problem.program}}));
    }
    if (problems_ > 0) return 0;
    if (print_) {
      read_files(training_files(options_.files, print_notice).train, options_.read, print_notice,
                 [](const Record& record) { print_result(json_line(record)); });
    } else {
      write_shards();
    }
    return 0;
  }

 private:
  void apply_flags() {
    Recipe recipe{.data = options_};
    const auto note = [&](bool is_given, const std::string& key, const char* flag) {
      if (is_given) recipe.given["data." + key] = {KeyOrigin::kFlag, flag};
    };
    const ReadOptions& read = options_.read;
    note(!read.source.empty(), "source", "--source");
    note(!read.targets.empty(), "target", "--target");
    note(read.documents != "auto", "documents", "--documents");
    note(!read.separator.empty(), "separator", "--separator");
    note(!options_.tokenizer.empty(), "tokenizer", "--tokenizer");
    note(!options_.valid.empty(), "valid", "--valid");
    note(vocabulary_.has_value(), "vocabulary", "--vocabulary");
    note(valid_share_.has_value(), "valid_share", "--valid-share");
    note(valid_limit_.has_value(), "valid_limit", "--valid-limit");
    if (out_.empty() && (valid_limit_ || !options_.valid.empty()))
      throw InputError("--valid and --valid-limit go with --out");
    expect_effect(recipe, {.reads_data = true, .makes_shards = !out_.empty()});
    if ((valid_share_ || valid_limit_) && !training_files(options_.files, nullptr).valid.empty())
      throw InputError(
          "--valid-share and --valid-limit have no effect, since the data has a validation split");
    options_.vocabulary = static_cast<int>(vocabulary_.value_or(options_.vocabulary));
    options_.valid_share = valid_share_.value_or(options_.valid_share);
    options_.valid_limit = static_cast<int>(valid_limit_.value_or(options_.valid_limit));
  }

  void write_shards() {
    if (threads_) omp_set_num_threads(static_cast<int>(*threads_));
    const ShardSummary made = write_shard_folder(options_, out_, print_notice, Progress());
    if (json_) {
      print_result(JsonLine()
                       .integer("train_examples", made.train_items)
                       .integer("train_tokens", made.train_tokens)
                       .integer("valid_examples", made.valid_items)
                       .integer("valid_tokens", made.valid_tokens)
                       .integer("shards", made.shards)
                       .integer("vocabulary", made.vocabulary)
                       .str());
      return;
    }
    const char* items = options_.read.source.empty() ? "documents" : "pairs";
    print_result(fmt::format("training    {} {}, {} tokens", made.train_items, items, made.train_tokens));
    print_result(fmt::format("validation  {} {}, {} tokens", made.valid_items, items, made.valid_tokens));
    print_result(fmt::format("vocabulary  {}", made.vocabulary));
    print_notice(concat("train on it with: dlm train RECIPE --data ", out_, " --out RUN"));
  }

  DataOptions options_;
  std::string out_;
  int64_t problems_ = 0;
  bool print_ = false, json_ = false;
  std::optional<int64_t> vocabulary_, valid_limit_, threads_;
  std::optional<double> valid_share_;
};

const bool registered =
    add_command<Data>({"data", "Tokenise a corpus into shards, or print its records as they are read",
                       "dlm data corpus.jsonl.gz --target text --tokenizer gpt2 --out shards"});

}  // namespace
}  // namespace dlm
