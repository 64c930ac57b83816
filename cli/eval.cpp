#include <fmt/format.h>

#include <algorithm>

#include "cli/data_flags.h"
#include "cli/metric_flags.h"
#include "cli/terminal.h"
#include "cli/trained_run.h"
#include "data/word_problems.h"
#include "sample/perplexity.h"
#include "train/facts.h"

namespace dlm {
namespace {

class EvalCommand : public Command {
 public:
  void declare(Flags& flags) override {
    run_.declare(flags);
    data_flags_.declare(flags, "Files to evaluate on (default: the rows kept out of training)");
    flags.add_count(
        "-n", limit_, 1, INT32_MAX,
        "Use at most this many rows and sources; for plain text, also score this many samples' diversity");
    flags.add_count("--examples", examples_, 0, INT32_MAX, "Show this many outputs beside their sources");
    flags.add("--programs", programs_,
              "Run the outputs as Python, and grade them against the targets' numbers");
    declare_metric_flags(flags, metric_options_);
    declare_program_flags(flags, program_options_);
    flags.add("--json", json_, "Print the results as one JSON object");
  }

  int run() override {
    return run_.job.run([this] { return evaluate(); });
  }

 private:
  int evaluate() {
    run_.open();
    check_metric_options(metric_options_);
    if (programs_) check_program_options(program_options_);
    if (programs_ && !run_.recipe.run.conditional)
      throw InputError("--programs needs a model that was trained on pairs");
    if (!programs_ && !program_options_.verdicts_path.empty())
      throw InputError("--verdicts goes with --programs");
    Split split = load();
    expect_agreement(run_.job.ranks(), {{"the number of rows", concat(split.rows->size())},
                                        {"-n", concat(limit_.value_or(0))}});
    results_.integer("step", run_.step);
    if (!programs_) report_perplexity(*split.rows);
    if (limit_ && *limit_ < std::ssize(split.pairs)) split.pairs.resize(*limit_);
    if (run_.recipe.run.conditional) {
      report_rewrites(split.pairs);
    } else if (limit_) {
      report(diversity(write({""}, *limit_)));
    }
    print_result(json_ ? results_.str() : table_.substr(0, table_.size() - 1));
    return 0;
  }

  Split load() {
    DataOptions& data = run_.recipe.data;
    if (data_flags_.any() && !data_flags_.has_files())
      throw InputError("--source and --target go with --data");
    data_flags_.apply(data);
    Split split;
    if (data_flags_.has_files() || data.files.empty()) {
      split = load_split(data, run_.tokenizer, print_notice);
    } else {
      if (!data.valid.empty()) data.files = data.valid;  // then the training files are not needed
      Dataset dataset = load_dataset(data, run_.tokenizer, print_notice);
      if (data.valid.empty() && dataset.fingerprint != run_.recipe.run.data_fingerprint) {
        throw InputError(
            "the run's data or its settings have changed, so the rows it kept out are unknown; give --data "
            "FILE");
      }
      split = std::move(dataset.valid);
    }
    if (!split.rows || split.rows->size() == 0)
      throw InputError("no rows were kept out of training; give --data FILE");
    if (run_.recipe.run.conditional == split.pairs.empty()) {
      throw InputError(run_.recipe.run.conditional
                           ? "this model was trained on pairs: name the columns with --source and --target"
                           : "this model was trained on plain text: leave out --source");
    }
    return split;
  }

  void report(const std::string& key, double value, const std::string& protocol) {
    results_.number(key, value).text(key + "_protocol", protocol);
    table_ += fmt::format("{:11} {:8.2f}  {}\n", key, value, protocol);
  }
  void report(const Score& score) { report(score.key, score.value, score.protocol); }

  void report_perplexity(const Corpus& rows) {
    const Perplexity result = measure_perplexity(*run_.model, rows, limit_.value_or(INT64_MAX),
                                                 static_cast<int>(run_.batch), run_.seed, run_.job.ranks());
    const Likelihood& nats = result.per_token;
    if (run_.model->measure() == Measure::kLoss) {
      return report("loss", nats.total(),
                    concat("the training loss over ", result.rows, " rows; this method has no likelihood"));
    }
    const bool is_bound = run_.model->measure() == Measure::kBound;
    const std::string terms = fmt::format(" (prior {:.4f}, reconstruction {:.4f}, diffusion {:.4f})",
                                          nats.prior, nats.reconstruction, nats.diffusion);
    report("perplexity", result.value(),
           fmt::format("{}: {:.4f} ± {:.4f} nats a token{}, over {} target and end tokens in {} rows",
                       is_bound ? "an upper bound" : "exact", nats.total(), result.standard_error,
                       is_bound ? terms : "", result.tokens, result.rows));
    results_.boolean("perplexity_is_bound", is_bound)
        .number("nats", nats.total())
        .number("nats_standard_error", result.standard_error)
        .integer("scored_tokens", result.tokens);
    if (is_bound)
      results_.number("prior_nats", nats.prior)
          .number("reconstruction_nats", nats.reconstruction)
          .number("diffusion_nats", nats.diffusion);
  }

  std::vector<std::string> write(const std::vector<std::string>& prompts, int64_t repeats) {
    std::vector<std::string> texts;
    double calls = 0;
    run_.write(prompts, repeats, [&](const std::string&, const std::string& text, const Sample& sample) {
      texts.push_back(text);
      calls += sample.calls;
    });
    report("nfe", calls / texts.size(),
           concat("forward passes for each of ", texts.size(), " samples, with the ",
                  run_.recipe.sample.sampler, " sampler"));
    return texts;
  }

  void report_rewrites(const std::vector<Record>& pairs) {
    const bool is_built_in = run_.recipe.data.files.empty();
    std::vector<std::string> sources, answers;
    std::vector<std::vector<std::string>> references;
    for (const Record& pair : pairs) {
      sources.push_back(pair.source);
      references.push_back(pair.targets);
      answers.push_back(is_built_in ? fmt::format("{}", evaluate_program(pair.targets.front()).value())
                                    : pair.targets.front());
      if (programs_ && !expected_number(answers.back()))
        throw InputError(concat("--programs: the target of source ", answers.size(), " holds no number"));
    }
    const std::vector<std::string> texts = write(sources, 1);
    // Grading may take longer than any rank would wait.
    run_.job.ranks().leave();
    if (!run_.job.ranks().leads()) return;
    int64_t solved = 0;
    for (int64_t i = 0; i < std::ssize(texts); ++i) {
      std::string shown = concat(sources[i], "\n", texts[i], "\n");
      if (is_built_in) {
        const std::optional<double> result = evaluate_program(texts[i]),
                                    expected = expected_number(answers[i]);
        solved += result == expected ? 1 : 0;
        shown += result ? fmt::format("= {}, which is {}\n", *result, result == expected ? "right" : "wrong")
                        : "is not a valid program\n";
      }
      if (i < examples_ && !json_) print_result(shown);
    }
    if (programs_) {
      report(pass_at_1(grade_programs(texts, answers, program_options_)));
    } else if (is_built_in) {
      report("pass_at_1", 100.0 * solved / texts.size(),
             concat(solved, " of ", texts.size(), " unseen problems of the built-in task"));
    } else {
      for (const Score& score : reference_scores(texts, references, metric_options_)) report(score);
      report(diversity(texts));
    }
  }

  TrainedRun run_;
  DataFlags data_flags_;
  MetricOptions metric_options_;
  ProgramOptions program_options_;
  std::optional<int64_t> limit_;
  int64_t examples_ = 0;
  bool programs_ = false, json_ = false;
  JsonLine results_;
  std::string table_;
};

const bool registered = add_command<EvalCommand>(
    {"eval", "Measure a trained model on text that it has not seen", "dlm eval run --data test.tsv --json"});

}  // namespace
}  // namespace dlm
