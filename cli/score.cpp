#include <fmt/format.h>

#include <algorithm>

#include "cli/metric_flags.h"
#include "cli/score_sheet.h"
#include "cli/sweep.h"
#include "cli/terminal.h"
#include "data/readers/text_stream.h"
#include "data/stable_hash.h"
#include "engine/error.h"
#include "eval/saved_texts.h"

namespace dlm {
namespace {

using Texts = std::vector<std::string>;

bool is_blank(const std::string& text) { return trimmed(text).empty(); }

// What one system wrote. A sweep's outputs hold one for each setting.
struct System {
  std::string setting;
  Texts texts;
};

std::vector<System> systems_in(const SavedTexts& file, const std::string& path, bool are_programs) {
  std::vector<System> systems;
  for (const Record& record : file.records) {
    if (record.targets.size() != 1)
      throw InputError(concat(path, ": a row holds ", record.targets.size(), " texts, not one"));
    auto system = std::ranges::find(systems, record.source, &System::setting);
    if (system == systems.end()) system = systems.insert(system, {record.source});
    system->texts.push_back(are_programs && file.are_lines ? program_from_line(record.targets[0])
                                                           : record.targets[0]);
  }
  if (systems.empty()) throw InputError(concat(path, ": no text to score"));
  return systems;
}

class ScoreCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add(
        "--hyp", hypothesis_path_,
        "Texts to score: one a line, a table, or the output of `dlm sample --json` (- is standard input)",
        Flags::kRequired);
    flags.add("--hyp-field", hypothesis_field_,
              "The column or JSON field of --hyp that holds the text (text)");
    flags.add(
        "--ref", reference_paths_,
        "References, line for line; each file is an alternative. Without any, only diversity is scored");
    flags.add("--target", reference_columns_, "Read --ref as tables, with the references in these columns");
    flags.add("--source", source_column_,
              "The column of --ref with the sources, whose own score is shown too");
    flags.add("--baseline", baseline_path_, "Another system's texts, to compare with by a paired bootstrap");
    flags.add("--programs", programs_, "The texts are Python and the references are answers: score pass@1");
    flags.add("--json", json_, "Print one JSON object, or one for each setting of a sweep's outputs");
    declare_metric_flags(flags, metric_options_);
    declare_program_flags(flags, program_options_);
  }

  int run() override {
    check_flags();
    std::optional<OutputFile> verdicts;
    if (program_options_.verdicts_path)
      verdicts.emplace("--verdicts", *program_options_.verdicts_path, kVerdictsFile);
    const std::vector<System> systems = read();
    const std::vector<Score> baseline = baseline_.empty() ? std::vector<Score>() : scores_of(baseline_),
                             copied = sources_.empty() ? std::vector<Score>() : scores_of(sources_);
    std::string output, verdict_text;
    for (int64_t i = 0; i < std::ssize(systems); ++i) {
      const auto& [setting, texts] = systems[i];
      const bool is_swept = systems.size() > 1;
      ScoreSheet sheet;
      sheet.add(scores_of(texts), copied, baseline);
      verdict_text += verdict_lines(verdicts_, is_swept ? std::optional(i) : std::nullopt);
      JsonLine line = facts_of(texts);
      if (is_swept) add_value(line, "setting", setting);
      sheet.add_to(line);
      if (systems.size() == 1 && sheet.text().empty())
        throw InputError(hypothesis_path_ +
                         (references_.empty()
                              ? ": diversity is undefined, since most texts have under 4 words"
                              : ": these texts are too short to score"));
      output +=
          json_ ? line.str() + '\n' : concat(is_swept ? concat("setting ", setting, "\n") : "", sheet.text());
    }
    print_part(output);
    if (verdicts) verdicts->write(verdict_text);
    return 0;
  }

 private:
  void check_flags() const {
    if (programs_ && reference_paths_.size() != 1)
      throw InputError("--programs needs one --ref, with the answers");
    if (!programs_) refuse(kProgramFlags, "needs --programs");
    if (programs_) refuse(kMetricFlags, "has no effect with --programs");
    if (programs_ || reference_columns_.empty()) refuse({"--source"}, "needs --target, and no --programs");
    if (reference_paths_.empty()) {
      refuse({"--target", "--baseline"}, "needs --ref");
      refuse(kMetricFlags, "needs --ref");
    }
    check_metric_options(metric_options_);
    if (std::ranges::count(reference_paths_, "-") + (hypothesis_path_ == "-") + (baseline_path_ == "-") > 1)
      throw InputError("only one file can be standard input");
  }

  std::vector<System> read() {
    ReadOptions written{.source = "setting"};
    if (hypothesis_field_) written.targets = {*hypothesis_field_};
    SavedTexts hypotheses = read_saved_texts(hypothesis_path_, written, print_notice), baseline;
    if (baseline_path_) baseline = read_saved_texts(*baseline_path_, written, print_notice);
    std::vector<SavedTexts> references;
    references.reserve(reference_paths_.size());
    std::vector<SavedTexts*> all{&hypotheses, &baseline};
    for (const std::string& path : reference_paths_)
      all.push_back(&references.emplace_back(
          read_saved_texts(path, {source_column_, reference_columns_}, print_notice)));
    if (!programs_ && restore_line_breaks(all))
      print_notice("reading \\n as a line break, as dlm sample --input spells it");

    std::vector<System> systems = systems_in(hypotheses, hypothesis_path_, programs_);
    const auto expect_aligned = [&](const std::string& path, size_t count, const char* what) {
      for (const System& system : systems) {
        if (count == system.texts.size()) continue;
        throw InputError(concat(path, " has ", count, what, " but ", hypothesis_path_, " has ",
                                system.texts.size(), " texts: they must agree line for line"));
      }
    };
    for (size_t i = 0; i < references.size(); ++i) {
      expect_aligned(reference_paths_[i], references[i].records.size(), " references");
      add_references(references[i].records);
    }
    if (baseline_path_) {
      const std::vector<System> others = systems_in(baseline, *baseline_path_, programs_);
      if (others.size() > 1)
        throw InputError(
            concat(*baseline_path_, ": holds ", others.size(), " settings, and a baseline is one"));
      baseline_ = others.front().texts;
      expect_aligned(*baseline_path_, baseline_.size(), " texts");
    }
    if (!source_column_.empty()) {
      for (const Record& record : references.front().records) sources_.emplace_back(trimmed(record.source));
      if (std::ranges::all_of(sources_, is_blank))
        throw InputError(concat(reference_paths_.front(), ": no source in a column named ", source_column_));
    }
    check_references();
    return systems;
  }

  void add_references(const std::vector<Record>& records) {
    references_.resize(records.size());
    for (size_t i = 0; i < records.size(); ++i) {
      for (const std::string& text : records[i].targets) {
        if (!is_blank(text)) references_[i].emplace_back(reference_columns_.empty() ? text : trimmed(text));
      }
    }
  }

  void check_references() {
    for (size_t i = 0; i < references_.size(); ++i) {
      if (programs_ && (references_[i].size() != 1 || !expected_number(references_[i].front()))) {
        throw InputError(
            concat(reference_paths_.front(), ": answer ", i + 1, " is not one number, alone or after ####"));
      }
      unreferenced_ += references_[i].empty();
      hash_ = scramble(hash_ + stable_hash(json_line({"", references_[i]})));
    }
    if (unreferenced_ == 0) return;
    if (unreferenced_ == std::ssize(references_))
      throw InputError(concat(reference_paths_.front(), ": every reference is empty"));
    print_notice(concat(unreferenced_, " of ", references_.size(),
                        " texts have no reference, and are left out of BLEU and ROUGE"));
  }

  std::vector<Score> scores_of(const Texts& texts) {
    Texts kept;
    std::vector<Texts> references;
    for (size_t i = 0; i < references_.size(); ++i) {
      if (references_[i].empty()) continue;
      kept.push_back(texts[i]);
      references.push_back(references_[i]);
    }
    std::vector<Score> scores;
    if (programs_) {
      Texts answers;
      for (const Texts& row : references) answers.push_back(row.front());
      verdicts_ = grade_programs(texts, answers, program_options_.sandbox);
      scores = {pass_at_1(verdicts_)};
    } else if (!kept.empty()) {
      scores = reference_scores(kept, references, metric_options_);
    }
    for (Score& score : scores) score.basis += fmt::format(", references {:016x}", hash_);
    if (const std::optional<Score> variety = programs_ ? std::nullopt : diversity(texts))
      scores.push_back(*variety);
    return scores;
  }

  JsonLine facts_of(const Texts& texts) const {
    JsonLine line = JsonLine()
                        .integer("count", std::ssize(texts) - unreferenced_)
                        .integer("empty_texts", std::ranges::count_if(texts, is_blank));
    if (!references_.empty())
      line.integer("without_reference", unreferenced_).text("references_hash", fmt::format("{:016x}", hash_));
    return line;
  }

  std::string hypothesis_path_, source_column_;
  std::optional<std::string> hypothesis_field_, baseline_path_;
  Texts reference_paths_, reference_columns_;
  bool programs_ = false, json_ = false;
  MetricOptions metric_options_;
  ProgramOptions program_options_;

  std::vector<Texts> references_;  // each text's alternatives
  Texts sources_, baseline_;
  int64_t unreferenced_ = 0;
  uint64_t hash_ = 0;
  std::vector<Verdict> verdicts_;  // of the texts that were scored last
};

const bool registered =
    add_command<ScoreCommand>({"score", "Score saved texts: BLEU, ROUGE and diversity, or pass@1 of programs",
                               "dlm score --hyp samples.jsonl --ref references.txt"});

}  // namespace
}  // namespace dlm
