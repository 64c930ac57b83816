#include <algorithm>

#include "cli/flags.h"
#include "cli/sweep.h"
#include "cli/tables.h"
#include "cli/terminal.h"
#include "engine/error.h"
#include "eval/saved.h"

namespace dlm {
namespace {

class ScoreCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add(
        "--hyp", files_.hypotheses,
        "Texts to score: one a line, a table, or the output of `dlm sample --json` (- is standard input)",
        Flags::kRequired);
    flags.add("--hyp-field", files_.field, "The column or JSON field of --hyp that holds the text (text)");
    flags.add(
        "--ref", files_.references,
        "References, line for line; each file is an alternative. Without any, only diversity is scored");
    flags.add("--target", files_.reference_columns,
              "Read --ref as tables, with the references in these columns");
    flags.add("--source", files_.source_column,
              "The column of --ref with the sources, whose own score is shown too");
    flags.add("--baseline", files_.baseline, "Another system's texts, to compare with by a paired bootstrap");
    flags.add("--programs", files_.are_programs,
              "The texts are Python and the references are answers: score pass@1");
    flags.add("--json", json_, "Print one JSON object, or one for each setting of a sweep's outputs");
    declare_metric_flags(flags, metric_options_);
    declare_program_flags(flags, program_options_);
  }

  int run() override {
    check_flags();
    std::optional<OutputFile> verdicts;
    if (program_options_.verdicts_path)
      verdicts.emplace("--verdicts", *program_options_.verdicts_path, kVerdictsFile);
    auto [settings, results] = grade_saved(files_, metric_options_, program_options_.sandbox, print_notice);
    const bool is_swept = results.size() > 1;
    for (size_t i = 0; i < results.size(); ++i) {
      JsonLine& line = results[i].facts;
      if (is_swept) add_value(line, "setting", settings[i]);
      results[i].sheet.add_to(line);
      print_part(json_ ? line.str() + '\n'
                       : concat(is_swept ? concat("setting ", settings[i], "\n") : "",
                                score_lines(results[i].sheet)));
    }
    if (verdicts) verdicts->write(verdict_lines(results, is_swept));
    return 0;
  }

 private:
  void check_flags() const {
    if (files_.are_programs && files_.references.size() != 1)
      throw InputError("--programs needs one --ref, with the answers");
    if (!files_.are_programs) refuse(kProgramFlags, "needs --programs");
    if (files_.are_programs) refuse(kMetricFlags, "has no effect with --programs");
    if (files_.references.empty()) {
      refuse({"--source", "--target", "--baseline"}, "needs --ref");
      refuse(kMetricFlags, "needs --ref");
    }
    check_metric_options(metric_options_);
    if (std::ranges::count(files_.references, "-") + (files_.hypotheses == "-") + (files_.baseline == "-") >
        1)
      throw InputError("only one file can be standard input");
  }

  SavedFiles files_;
  bool json_ = false;
  MetricOptions metric_options_;
  ProgramOptions program_options_;
};

const bool registered =
    add_command<ScoreCommand>({"score", "Score saved texts: BLEU, ROUGE and diversity, or pass@1 of programs",
                               "dlm score --hyp samples.jsonl --ref references.txt"});

}  // namespace
}  // namespace dlm
