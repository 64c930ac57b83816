#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "cli/held_out.h"
#include "cli/metric_flags.h"
#include "cli/sweep.h"
#include "cli/terminal.h"
#include "cli/trained_run.h"
#include "data/json_log.h"
#include "data/word_problems.h"
#include "engine/profiler.h"
#include "eval/perplexity.h"
#include "train/facts.h"

namespace dlm {
namespace {

constexpr FileKind kOutputsFile{"a file that --outputs wrote", [](std::string_view bytes) {
                                  return lines_have_keys(bytes, {"text", "setting"});
                                }};

// What one setting of the sampler wrote, and its scores.
struct Outcome {
  Setting setting;
  SampleConfig config;
  std::vector<std::string> texts;
  std::vector<Score> calls, quality, speed;
};

class EvalCommand : public Command {
 public:
  void declare(Flags& flags) override {
    run_.declare(flags);
    data_flags_.declare(flags, "Files to evaluate on (default: the rows kept out of training)");
    flags.add_count(
        "-n", limit_, 1, INT32_MAX,
        "Use at most this many rows and sources; for plain text, also score this many samples' diversity");
    flags.add_count("--examples", examples_, 0, INT32_MAX,
                    "Show this many outputs beside their sources, from a sweep's first setting");
    flags.add("--programs", programs_,
              "Run the outputs as Python, and grade them against the targets' numbers");
    declare_metric_flags(flags, metric_options_);
    declare_program_flags(flags, program_options_);
    flags.add_repeated(
        "--sweep", sweeps_,
        "KEY=A,B,…: a row of results for each value of sampler, eta, steps, delta or a sample.* key");
    flags.add("--copy", copy_, "Score the sources themselves, which is the baseline to beat");
    flags.add("--save", save_, "Also append the results to the run's evaluations.jsonl, for dlm report");
    flags.add("--outputs", outputs_path_,
              "Write the texts to this file, as JSON lines with text and setting");
    flags.add("--json", json_, "Print the results as a JSON object, or one for each setting of a sweep");
  }

  int run() override {
    return run_.job.run([this] { return evaluate(); });
  }

 private:
  int evaluate() {
    run_.open();
    check_metric_options(metric_options_);
    if (programs_) run_programs({}, program_options_.sandbox);
    if (programs_ && !run_.recipe.run.conditional)
      throw InputError("--programs needs a model that was trained on pairs");
    if (!programs_ && program_options_.verdicts_path) throw InputError("--verdicts goes with --programs");
    if (copy_ && (!run_.recipe.run.conditional || !sweeps_.empty()))
      throw InputError("--copy needs a model that was trained on pairs, and takes no --sweep");
    std::vector<Outcome> outcomes;
    for (const Setting& setting : expand_sweeps(sweeps_, run_.recipe.model.reads_embeddings()))
      outcomes.push_back({setting, run_.sampling_with(setting.assignments())});
    Split split = held_out(run_, data_flags_);
    Ranks& ranks = run_.job.ranks();
    expect_agreement(ranks, {{"the number of rows", concat(split.rows->size())},
                             {"-n", concat(limit_.value_or(0))},
                             {"--sweep", fmt::format("{}", fmt::join(sweeps_, " "))}});
    std::optional<OutputFile> outputs, verdicts;
    if (!outputs_path_.empty() && ranks.leads()) outputs.emplace("--outputs", outputs_path_, kOutputsFile);
    if (program_options_.verdicts_path && ranks.leads())
      verdicts.emplace("--verdicts", *program_options_.verdicts_path, kVerdictsFile);
    results_.integer("step", run_.step);
    if (!programs_ && !copy_) report_likelihood(*split.rows);
    if (limit_ && *limit_ < std::ssize(split.pairs)) split.pairs.resize(*limit_);
    const std::vector<std::string> answers = answers_of(split.pairs);
    for (Outcome& outcome : outcomes) write(split.pairs, outcome, &outcome == outcomes.data());
    // Grading may take longer than any rank would wait.
    ranks.leave();
    if (!ranks.leads()) return 0;
    if (outputs) keep_texts(outcomes, *outputs);
    for (Outcome& outcome : outcomes)
      grade(split.pairs, answers, outcome, &outcome == outcomes.data() ? examples_ : 0);
    if (verdicts) verdicts->write(verdicts_);
    print(outcomes);
    return 0;
  }

  static void keep_texts(const std::vector<Outcome>& outcomes, const OutputFile& file) {
    std::string lines;
    for (int64_t setting = 0; setting < std::ssize(outcomes); ++setting) {
      for (const std::string& text : outcomes[setting].texts)
        lines += (JsonLine().text("text", text).integer("setting", setting).str() + '\n');
    }
    file.write(lines);
  }

  static void report(const Score& score, JsonLine& line, std::string& text) {
    line.number(score.key, score.value).text(score.key + "_protocol", score.protocol);
    text += fmt::format("{:11} {:8.{}f}  {}\n", score.key, score.value, decimals(score), score.protocol);
  }
  static int decimals(const Score& score) {
    return score.key == "bits_per_byte" || score.key == "first_token_seconds" ? 4 : 2;
  }

  void report_likelihood(const Corpus& rows) {
    const Perplexity result = measure_perplexity(*run_.model, rows, limit_.value_or(INT64_MAX),
                                                 static_cast<int>(run_.batch), run_.seed, run_.job.ranks());
    const Likelihood& nats = result.per_token;
    if (run_.model->measure() == Measure::kLoss) {
      return report({"loss", nats.total(),
                     concat("the training loss over ", result.rows, " rows; this method has no likelihood")},
                    results_, text_);
    }
    const bool is_bound = run_.model->measure() == Measure::kBound;
    const char* kind = is_bound ? "an upper bound" : "exact";
    const std::string terms = fmt::format(" (prior {:.4f}, reconstruction {:.4f}, diffusion {:.4f})",
                                          nats.prior, nats.reconstruction, nats.diffusion);
    report(
        {"perplexity", result.value(),
         fmt::format("{}: {:.4f} ± {:.4f} nats a token{}, over {} target and end tokens in {} rows", kind,
                     nats.total(), result.standard_error, is_bound ? terms : "", result.tokens, result.rows)},
        results_, text_);
    const int64_t bytes = scored_bytes(rows, result.rows, run_.tokenizer);
    report({"bits_per_byte", nats.total() * result.tokens / (M_LN2 * bytes),
            concat(kind, ", over the ", bytes, " bytes of UTF-8 that those targets decode to")},
           results_, per_byte_);
    results_.boolean("perplexity_is_bound", is_bound)
        .number("nats", nats.total())
        .number("nats_standard_error", result.standard_error)
        .integer("scored_tokens", result.tokens)
        .integer("scored_bytes", bytes);
    if (is_bound) {
      results_.number("prior_nats", nats.prior)
          .number("reconstruction_nats", nats.reconstruction)
          .number("diffusion_nats", nats.diffusion);
    }
  }

  bool is_built_in() const { return run_.recipe.data.files.empty(); }

  std::vector<std::string> answers_of(const std::vector<Record>& pairs) const {
    std::vector<std::string> answers;
    for (const Record& pair : pairs) {
      answers.push_back(is_built_in() ? fmt::format("{}", evaluate_program(pair.targets.front()).value())
                                      : pair.targets.front());
      if (programs_ && !expected_number(answers.back()))
        throw InputError(concat("--programs: the target of source ", answers.size(), " holds no number"));
    }
    return answers;
  }

  void write(const std::vector<Record>& pairs, Outcome& outcome, bool is_first) {
    constexpr int64_t kSweptSamples = 100;
    const int64_t repeats = !pairs.empty() ? 1 : limit_.value_or(sweeps_.empty() ? 0 : kSweptSamples);
    if (repeats == 0) return;
    std::vector<std::string> prompts(std::max<size_t>(1, pairs.size()));
    std::ranges::transform(pairs, prompts.begin(), &Record::source);
    if (copy_) {
      outcome.texts = prompts;
      outcome.config.sampler = "copy";
      return;
    }
    run_.recipe.sample = outcome.config;
    // Warms the caches and the arena, or the first setting alone would pay for that.
    if (is_first && !sweeps_.empty()) run_.write({prompts.front()}, 1, [](const auto&...) {});

    double calls = 0, tokens = 0, waits = 0;
    const double start = now();
    run_.write(prompts, repeats, [&](const std::string&, const std::string& text, const Sample& sample) {
      outcome.texts.push_back(text);
      calls += sample.calls;
      tokens += sample.tokens.size() + (sample.ended ? 1 : 0);
      waits += sample.first_token_seconds;
    });
    const double seconds = now() - start;
    const size_t count = outcome.texts.size();
    outcome.calls = {{"nfe", calls / count,
                      concat("forward passes for each of ", count, " samples, with the ",
                             outcome.config.sampler, " sampler")}};
    outcome.speed = {
        {"tokens_per_second", tokens / seconds,
         concat("written, end tokens included, with --batch ", run_.batch)},
        {"first_token_seconds", waits / count, "the mean, from when a sample takes its place in the batch"}};
  }

  void grade(const std::vector<Record>& pairs, const std::vector<std::string>& answers, Outcome& outcome,
             int64_t examples) {
    const std::vector<std::string>& texts = outcome.texts;
    if (texts.empty()) return;
    std::vector<std::vector<std::string>> references;
    int64_t solved = 0;
    for (int64_t i = 0; i < std::ssize(pairs); ++i) {
      references.push_back(pairs[i].targets);
      std::string shown = concat(pairs[i].source, "\n", texts[i], "\n");
      if (is_built_in()) {
        const std::optional<double> result = evaluate_program(texts[i]),
                                    expected = expected_number(answers[i]);
        solved += result == expected ? 1 : 0;
        shown += result ? fmt::format("= {}, which is {}\n", *result, result == expected ? "right" : "wrong")
                        : "is not a valid program\n";
      }
      if (i < examples && !json_) print_result(shown);
    }
    if (programs_) {
      const std::vector<Verdict> verdicts = grade_programs(texts, answers, program_options_.sandbox);
      verdicts_ += verdict_lines(verdicts);
      outcome.quality = {pass_at_1(verdicts)};
    } else if (is_built_in()) {
      outcome.quality = {{"pass_at_1", 100.0 * solved / texts.size(),
                          concat(solved, " of ", texts.size(), " unseen problems of the built-in task")}};
    } else {
      if (!pairs.empty()) outcome.quality = reference_scores(texts, references, metric_options_);
      outcome.quality.push_back(diversity(texts));
    }
  }

  void print(const std::vector<Outcome>& outcomes) const {
    std::string lines, listed;
    std::vector<std::vector<std::string>> table{outcomes.front().setting.keys};
    for (const Outcome& outcome : outcomes) {
      JsonLine line = results_;
      if (!outcome.texts.empty()) line.text("sampler", outcome.config.sampler).integer("batch", run_.batch);
      outcome.setting.add_to(line);
      table.push_back(outcome.setting.values);
      for (const std::vector<Score>* scores : {&outcome.calls, &outcome.quality, &outcome.speed}) {
        for (const Score& score : *scores) {
          report(score, line, listed);
          if (table.size() == 2) table.front().push_back(score.key);
          table.back().push_back(fmt::format("{:.{}f}", score.value, decimals(score)));
        }
      }
      lines += line.str() + '\n';
    }
    std::string output =
        json_ ? lines
              : text_ + (sweeps_.empty() ? listed + per_byte_
                                         : per_byte_ + "\n" + format_table(table, sweeps_.size()));
    output.pop_back();
    print_result(output);
    if (save_) append_lines(run_.path() + "/evaluations.jsonl", lines);
  }

  TrainedRun run_;
  DataFlags data_flags_;
  MetricOptions metric_options_;
  ProgramOptions program_options_;
  std::optional<int64_t> limit_;
  int64_t examples_ = 0;
  bool programs_ = false, copy_ = false, save_ = false, json_ = false;
  std::vector<std::string> sweeps_;
  std::string outputs_path_;
  JsonLine results_;  // these hold what no sampler changes
  std::string text_, per_byte_, verdicts_;
};

const bool registered =
    add_command<EvalCommand>({"eval", "Measure a trained model on text that it has not seen",
                              "dlm eval run --sampler confidence --sweep eta=0.7,0.9,0.99"});

}  // namespace
}  // namespace dlm
