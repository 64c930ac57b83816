#include <algorithm>

#include "cli/evaluation.h"
#include "cli/metric_flags.h"
#include "cli/score_sheet.h"
#include "cli/terminal.h"
#include "eval/grader.h"
#include "eval/saved_texts.h"

namespace dlm {
namespace {

constexpr int64_t kSweptSamples = 100;
constexpr int kKeyWidth = 21;

class EvalCommand : public Command {
 public:
  void declare(Flags& flags) override {
    run_.declare(flags);
    data_flags_.declare(flags, "Files to evaluate on (default: the rows kept out of training)");
    flags.add_count(
        "-n", limit_, 1, INT32_MAX,
        "Use at most this many rows and sources; for plain text, also score this many samples' diversity");
    flags.add("--each", each_,
              "Print each record's likelihood, in order, in place of the scores of them all");
    flags.add("--error", error_,
              "Draw noise until a bound's error is this share of it (default: 0.02, or 0.05 with --each)");
    flags.add_count("--examples", examples_, 0, INT32_MAX,
                    "Show this many outputs beside their sources, from a sweep's first setting");
    flags.add("--programs", programs_,
              "Run the outputs as Python, and grade them against the targets' numbers");
    declare_metric_flags(flags, metric_options_);
    declare_program_flags(flags, program_options_);
    flags.add_repeated(
        "--sweep", sweeps_,
        "KEY=A,B,…: a row of results for each value of sampler, eta, steps, delta or a sample.* key");
    flags.add("--baseline", baseline_path_,
              "Another run, to evaluate alike and compare with by a paired bootstrap");
    flags.add("--copy", copy_, "Score only the sources themselves");
    flags.add("--save", save_, "Also append the results to the run's evaluations.jsonl, for dlm report");
    flags.add("--outputs", outputs_path_,
              "Write the texts to this file, as JSON lines with text and setting");
    flags.add("--json", json_, "Print the results as a JSON object, or one for each setting or record");
  }

  int run() override {
    return run_.job.run([this] {
      const bool has_pairs = RunFolder(run_.path()).recipe().run.conditional;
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

  void evaluate_each() {
    if (run_.model->measure() == Measure::kLoss)
      throw InputError(concat("--each: the method ", run_.recipe.model.method, " has no likelihood"));
    DataOptions& data = run_.recipe.data;
    if (data_flags_.has_files()) data.pack = data.drop_long = false;
    if ((data.pack && !run_.recipe.run.conditional) || data.drop_long)
      throw InputError("--each needs --data, since this run packs or drops its records");
    Evaluation(run_, data_flags_, limit_, error_).print_each(json_);
  }

  void evaluate(bool samples) {
    Evaluation ours(run_, data_flags_, limit_, error_);
    std::optional<Evaluation> theirs;
    if (other_run_) theirs.emplace(*other_run_, data_flags_, limit_, error_);
    if (theirs && theirs->provenance.data_hash != ours.provenance.data_hash)
      throw InputError(concat("--baseline ", *baseline_path_,
                              ": its test text is not this run's; give both the same with --data"));
    const Grader grader(programs_                        ? Grader::kPython
                        : run_.recipe.data.files.empty() ? Grader::kBuiltIn
                                                         : Grader::kText,
                        ours.pairs(), metric_options_, program_options_.sandbox);
    if (grader.kind() != Grader::kText) refuse(kMetricFlags, "has no effect on programs");
    for (Evaluation* one : {&ours, theirs ? &*theirs : nullptr}) {
      if (one != nullptr && !programs_ && !copy_) one->measure_likelihood();
      if (one != nullptr && samples) one->write(limit_.value_or(kSweptSamples));
    }
    if (copy_) ours.copy();
    // Grading may take longer than any rank would wait.
    run_.job.ranks().leave();
    if (!run_.job.ranks().leads()) return;
    if (outputs_) {
      std::string lines;
      for (int64_t i = 0; i < std::ssize(ours.written); ++i) lines += output_lines(ours.written[i].texts, i);
      outputs_->write(lines);
    }
    for (int64_t i = 0; i < examples_ && i < std::ssize(ours.written.front().texts); ++i)
      print_result(grader.example(i, ours.written.front().texts[i]));
    report(ours, theirs, grader);
  }

  void report(const Evaluation& ours, const std::optional<Evaluation>& theirs, const Grader& grader) const {
    JsonLine common = ours.fields;
    ours.provenance.add_to(common);
    std::string text = concat("data: ", one_line(ours.provenance.describe()), "\n");
    if (theirs) {
      theirs->provenance.add_to(common.text("baseline", *baseline_path_), "baseline_");
      text += concat("baseline: ", one_line(theirs->provenance.describe()), "\n");
    }
    ScoreSheet likelihood;
    likelihood.add(ours.likelihood, {}, theirs ? theirs->likelihood : std::vector<Score>());
    likelihood.add_to(common);
    text += likelihood.text(kKeyWidth);

    const auto graded = [&](const std::vector<std::string>& texts, std::vector<Verdict>* verdicts = nullptr) {
      std::vector<Score> scores = grader(texts, verdicts);
      for (Score& score : scores) ours.provenance.place(score, true);
      return scores;
    };
    const std::vector<Score> copied =
        grader.kind() == Grader::kText && !copy_ ? graded(grader.sources()) : std::vector<Score>();
    std::string lines = ours.written.empty() ? common.str() + '\n' : "", verdict_text;
    std::vector<ScoreSheet> sheets;
    for (int64_t i = 0; i < std::ssize(ours.written); ++i) {
      const Evaluation::Written& written = ours.written[i];
      std::vector<Verdict> verdicts;
      ScoreSheet& sheet = sheets.emplace_back();
      sheet.add(written.calls);
      sheet.add(graded(written.texts, &verdicts), copied,
                theirs ? graded(theirs->written[i].texts) : std::vector<Score>());
      sheet.add(written.speed);
      verdict_text += verdict_lines(verdicts, sweeps_.empty() ? std::nullopt : std::optional(i));
      JsonLine line = common;
      line.text("sampler", written.sampler)
          .integer("batch", run_.batch)
          .integer("samples", std::ssize(written.texts))
          .integer("empty_samples", std::ranges::count(written.texts, ""));
      if (!copy_) line.integer("unended_samples", written.unended).text("sample_settings", written.settings);
      run_.samplings[i].setting.add_to(line);
      sheet.add_to(line);
      lines += line.str() + '\n';
    }
    print_part(json_ ? lines
                     : text + (!sweeps_.empty() ? "\n" + sweep_table(sheets, copied)
                               : sheets.empty() ? ""
                                                : sheets.front().text(kKeyWidth)));
    if (verdicts_) verdicts_->write(verdict_text);
    if (save_) append_lines(run_.path() + "/evaluations.jsonl", lines);
  }

  // A score may be undefined for some settings.
  std::string sweep_table(std::vector<ScoreSheet> sheets, const std::vector<Score>& copied) const {
    if (!copied.empty()) sheets.emplace_back().add(copied);
    std::vector<std::vector<std::string>> rows{run_.samplings.front().setting.keys};
    for (size_t i = 0; i < sheets.size(); ++i) {
      rows.push_back(i < run_.samplings.size() ? run_.samplings[i].setting.values
                                               : std::vector<std::string>{"copying"});
      for (const auto& [name, cell] : sheets[i].cells()) {
        const size_t column = std::ranges::find(rows.front(), name) - rows.front().begin();
        if (column == rows.front().size()) rows.front().push_back(name);
        rows.back().resize(rows.front().size(), "-");
        rows.back()[column] = cell;
      }
    }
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
  bool each_ = false, programs_ = false, copy_ = false, save_ = false, json_ = false;
  std::vector<std::string> sweeps_;
  std::optional<std::string> outputs_path_, baseline_path_;
  std::optional<OutputFile> outputs_, verdicts_;
};

const bool registered =
    add_command<EvalCommand>({"eval", "Measure a trained model on text that it has not seen",
                              "dlm eval run --sampler confidence --sweep eta=0.7,0.9,0.99"});

}  // namespace
}  // namespace dlm
