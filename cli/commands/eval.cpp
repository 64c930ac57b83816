#include <fmt/format.h>

#include <algorithm>

#include "cli/flags.h"
#include "cli/tables.h"
#include "cli/trained_run.h"
#include "eval/answers.h"
#include "eval/evaluation.h"
#include "eval/saved.h"
#include "train/run/run_data.h"
#include "train/run/run_folder.h"

namespace dlm {
namespace {

constexpr int64_t kSweptSamples = 100;
constexpr int kKeyWidth = 21;

std::vector<Writer> writers_of(TrainedRun& run) {
  std::vector<Writer> writers;
  for (const TrainedRun::Sampling& sampling : run.samplings) {
    Recipe recipe = run.recipe;
    recipe.sample = sampling.config;
    const auto write = [&run, &sampling](const auto&... request) {
      run.recipe.sample = sampling.config;
      run.start_again();
      run.write(request...);
    };
    writers.push_back({sampling.config.sampler, sample_settings(recipe), write});
  }
  return writers;
}

std::string record_line(const Evaluation::ScoredRecord& record) {
  const auto& [scored, source, is_seen, is_cut] = record;
  return fmt::format(
      "{:8.4f}{}{} {:5} tokens, {:8.3f} in all{}{}  {}", scored.nats,
      scored.is_bound ? fmt::format(" ± {:<7.2g}", scored.error) : "",
      scored.is_bound && scored.next_token_nats ? fmt::format(" (next-token {:.4f})", *scored.next_token_nats)
                                                : "",
      scored.tokens, scored.nats * scored.tokens, is_seen.value_or(false) ? ", seen in training" : "",
      is_cut ? ", cut" : "", one_line(source ? concat(*source, "  →  ", scored.text) : scored.text));
}

std::string record_json(const Evaluation::ScoredRecord& record) {
  const auto& [scored, source, is_seen, is_cut] = record;
  JsonLine line;
  line.integer("record", scored.record + 1)
      .number("nats", scored.nats)
      .number("nats_standard_error", scored.error)
      .number("total_nats", scored.nats * scored.tokens)
      .integer("scored_tokens", scored.tokens)
      .number("perplexity", std::exp(scored.nats))
      .boolean("perplexity_is_bound", scored.is_bound);
  if (scored.is_bound) line.integer("draws", scored.draws);
  if (const std::optional<double> nats = scored.next_token_nats)
    line.number("next_token_nats", *nats).number("next_token_total_nats", *nats * scored.tokens);
  is_seen ? line.boolean("seen_in_training", *is_seen) : line.number("seen_in_training", NAN);
  if (source) line.boolean("cut", is_cut).text("source", *source);
  return line.text("text", scored.text).str();
}

class EvalCommand : public Command {
 public:
  void declare(Flags& flags) override {
    run_.declare(flags);
    data_flags_.declare(flags, "Files to evaluate on (default: the rows kept out of training)");
    flags.add_count(
        "-n", limit_, 1, INT32_MAX,
        "Use at most this many rows and sources; for plain text, also score this many samples' diversity");
    flags.add("--each", each_,
              "Print each record's likelihood, in order; with --source, any model ranks answers");
    flags.add("--error", error_,
              "Draw noise until a bound's error is this share of it (default: 0.02, or 0.05 with --each)");
    flags.add_count("--examples", examples_, 0, INT32_MAX,
                    "Show this many outputs beside their sources, from a sweep's first setting");
    flags.add("--programs", programs_,
              "Run the outputs as Python, and grade them against the targets' numbers");
    declare_metric_flags(flags, metric_options_);
    flags.add("--decode-references", decodes_references_,
              "Score against the references as the model could write them: tokenised, cut and decoded");
    declare_program_flags(flags, program_options_);
    flags.add_repeated(
        "--sweep", sweeps_,
        "KEY=A,B,…: a row of results for each value of sampler, eta, steps, delta or a sample.* key");
    flags.add("--baseline", baseline_path_,
              "Another run, to evaluate alike and compare with by a paired bootstrap");
    flags.add("--copy", copy_, "Score only the sources themselves");
    flags.add("--save", save_, "Also append the results to the run's evaluations.jsonl, for dlm report");
    flags.add(
        "--outputs", outputs_path_,
        "Write the texts to this file, as JSON lines with text and setting, and any source and references");
    flags.add("--json", json_, "Print the results as a JSON object, or one for each setting or record");
  }

  int run() override {
    return run_.job.run([this] {
      DataOptions given;
      data_flags_.apply(given);
      const bool has_pairs = RunFolder(run_.path()).recipe().run.conditional || !given.read.source.empty();
      const bool samples = !each_ && !copy_ && (has_pairs || limit_ || !sweeps_.empty());
      check_flags(has_pairs, samples);
      if (outputs_path_ && run_.job.ranks().leads())
        outputs_.emplace("--outputs", *outputs_path_, kOutputsFile);
      if (program_options_.verdicts_path && run_.job.ranks().leads())
        verdicts_.emplace("--verdicts", *program_options_.verdicts_path, kVerdictsFile);
      if (baseline_path_) other_run_ = run_.with_path(*baseline_path_);
      const Use use{.reads_data = true, .writes_texts = samples};
      run_.open(use, sweeps_, data_flags_);
      if (other_run_) other_run_->open(use, sweeps_, data_flags_);
      if (run_.model->measure() == Measure::kExact && !other_run_)
        refuse({"--error"}, "has no effect: this model's likelihood is exact");
      each_ ? evaluate_each() : evaluate(samples);
      return 0;
    });
  }

 private:
  void check_flags(bool has_pairs, bool samples) const {
    if (error_ && !(*error_ > 0 && *error_ <= 1)) throw InputError("--error must be above 0 and at most 1");
    if (each_) {
      refuse({"--programs", "--sweep", "--baseline", "--copy", "--save", "--outputs", "--examples"},
             "does not go with --each");
      refuse(kMetricFlags, "does not go with --each");
    }
    if (each_ || programs_ || !has_pairs) refuse({"--decode-references"}, "goes with BLEU and ROUGE");
    if (!has_pairs) {
      refuse({"--programs", "--copy"}, "needs a model that was trained on pairs");
      refuse(kMetricFlags, "needs a model that was trained on pairs");
    }
    if (copy_)
      refuse({"--sweep", "--baseline", "--programs", "--weights", "--error"}, "has no effect with --copy");
    if (!samples && !copy_) refuse({"--outputs", "--examples"}, "needs samples; ask for them with -n");
    if (programs_) refuse({"--error"}, "has no effect with --programs");
    if (!programs_) refuse(kProgramFlags, "goes with --programs");
    if (json_) refuse({"--examples"}, "shows nothing with --json; --outputs keeps the texts");
  }

  Evaluation evaluation_of(TrainedRun& run) const {
    const RunFolder folder(run.path());
    const bool ranks_answers = each_ && !run.recipe.run.conditional && !run.recipe.data.read.source.empty();
    Split split = ranks_answers ? load_answers(run.recipe.data, run.tokenizer, print_notice)
                                : held_out(run, data_flags_);
    expect_agreement(run.job.ranks(), {{"the number of rows", concat(split.rows->size())},
                                       {"the data's hash", split.hash},
                                       {"-n", concat(limit_.value_or(0))},
                                       {"--error", fmt::format("{}", error_.value_or(0))}});
    Provenance provenance =
        provenance_of(folder, run.recipe, *run.device, run.weights(), data_flags_.has_files());
    provenance.step = run.step;
    if (decodes_references_ && run.recipe.data.is_built_in())
      throw InputError("--decode-references has no effect on programs");
    if (decodes_references_)
      provenance.references = decode_references(split.pairs, run_.tokenizer, run_.recipe.data.target_length);
    const LikelihoodOptions options{static_cast<uint64_t>(run.seed), static_cast<int>(run.batch), error_,
                                    ranks_answers && !error_};
    return Evaluation(*run.model, run.tokenizer, std::move(split), trained_texts(folder), provenance,
                      limit_.value_or(INT64_MAX), options, run.job.ranks());
  }

  void evaluate_each() {
    if (run_.model->measure() == Measure::kLoss)
      throw InputError(concat("--each: the method ", run_.recipe.model.method, " has no likelihood"));
    keep_records_apart(run_.recipe, data_flags_.has_files());
    evaluation_of(run_).score_records([&](const Evaluation::ScoredRecord& record) {
      print_result(json_ ? record_json(record) : record_line(record));
    });
  }

  void evaluate(bool samples) {
    Evaluation ours = evaluation_of(run_);
    std::optional<Evaluation> theirs;
    if (other_run_) theirs.emplace(evaluation_of(*other_run_));
    if (theirs && theirs->provenance().data_hash != ours.provenance().data_hash)
      throw InputError(concat("--baseline ", *baseline_path_,
                              ": its test text is not this run's; give both the same with --data"));
    const Grader grader(Grader::kind_for(run_.recipe.data, programs_), ours.pairs(), metric_options_,
                        program_options_.sandbox);
    if (grader.kind() != Grader::kText) refuse(kMetricFlags, "has no effect on programs");
    const auto measure = [&](Evaluation& one, TrainedRun& run) {
      if (!programs_ && !copy_) one.measure_likelihood();
      const Record none;
      const std::span<const Record> asked = one.pairs().empty() ? std::span(&none, 1) : one.pairs();
      if (samples) one.write(run.prompts_of(asked), writers_of(run), limit_.value_or(kSweptSamples));
    };
    measure(ours, run_);
    if (theirs) measure(*theirs, *other_run_);
    if (copy_) ours.copy();
    // Grading may take longer than any rank would wait.
    run_.job.ranks().leave();
    if (!run_.job.ranks().leads()) return;
    if (outputs_) {
      std::string lines;
      for (int64_t i = 0; i < std::ssize(ours.written()); ++i)
        lines += output_lines(ours.written()[i].texts, i, ours.pairs());
      outputs_->write(lines);
    }
    for (int64_t i = 0; i < examples_ && i < std::ssize(ours.written().front().texts); ++i)
      print_result(grader.example(i, ours.written().front().texts[i]));
    std::string heading = concat("data: ", one_line(ours.provenance().describe()), "\n");
    if (theirs) heading += concat("baseline: ", one_line(theirs->provenance().describe()), "\n");
    report(heading, ours.grade(grader, theirs ? &*theirs : nullptr, baseline_path_.value_or("")));
  }

  void report(const std::string& heading, const Evaluation::Results& results) const {
    const std::vector<Graded>& settings = results.settings;
    std::string lines = settings.empty() ? results.facts.str() + '\n' : "";
    for (size_t i = 0; i < settings.size(); ++i) {
      JsonLine line = settings[i].facts;
      run_.samplings[i].setting.add_to(line);
      settings[i].sheet.add_to(line);
      lines += line.str() + '\n';
    }
    const std::string scores = !sweeps_.empty()   ? "\n" + sweep_table(results)
                               : settings.empty() ? ""
                                                  : score_lines(settings.front().sheet, kKeyWidth);
    print_part(json_ ? lines : heading + score_lines(results.likelihood, kKeyWidth) + scores);
    if (verdicts_) verdicts_->write(verdict_lines(settings, !sweeps_.empty()));
    if (save_) append_lines(run_.path() + "/evaluations.jsonl", lines);
  }

  // A score may be undefined for some settings.
  std::string sweep_table(const Evaluation::Results& results) const {
    std::vector<std::vector<std::string>> rows{run_.samplings.front().setting.keys};
    const auto add_row = [&rows](const std::vector<std::string>& labels, const ScoreSheet& sheet) {
      rows.push_back(labels);
      for (const auto& [name, cell] : score_cells(sheet)) {
        const size_t column = std::ranges::find(rows.front(), name) - rows.front().begin();
        if (column == rows.front().size()) rows.front().push_back(name);
        rows.back().resize(rows.front().size(), "-");
        rows.back()[column] = cell;
      }
    };
    for (size_t i = 0; i < results.settings.size(); ++i)
      add_row(run_.samplings[i].setting.values, results.settings[i].sheet);
    if (!results.copying.entries.empty()) add_row({"copying"}, results.copying);
    for (std::vector<std::string>& row : rows) row.resize(rows.front().size(), "-");
    return format_table(rows, sweeps_.size());
  }

  TrainedRun run_;
  std::optional<TrainedRun> other_run_;
  DataFlags data_flags_;
  MetricOptions metric_options_;
  ProgramOptions program_options_;
  std::optional<int64_t> limit_;
  std::optional<double> error_;
  int64_t examples_ = 0;
  bool each_ = false, programs_ = false, copy_ = false, save_ = false, json_ = false,
       decodes_references_ = false;
  std::vector<std::string> sweeps_;
  std::optional<std::string> outputs_path_, baseline_path_;
  std::optional<OutputFile> outputs_, verdicts_;
};

const bool registered =
    add_command<EvalCommand>({"eval", "Measure a trained model on text that it has not seen",
                              "dlm eval run --sampler confidence --sweep eta=0.7,0.9,0.99"});

}  // namespace
}  // namespace dlm
