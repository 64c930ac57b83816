#include <fmt/format.h>

#include <algorithm>

#include "cli/command.h"
#include "cli/metric_flags.h"
#include "cli/terminal.h"
#include "data/bounded_json.h"
#include "data/records.h"

namespace dlm {
namespace {

constexpr JsonLimits kLineLimits{.mebibytes = 256, .nesting = 64, .values = 1 << 22};

bool is_blank(const std::string& line) { return line.find_first_not_of(" \t\r\n") == std::string::npos; }

// By name, or else by the first line: a sample may well begin with a brace and still be plain text.
bool holds_samples(const std::string& path, const std::vector<std::string>& lines) {
  for (const char* ending : {".jsonl", ".jsonl.gz"}) {
    if (path.ends_with(ending)) return true;
  }
  try {
    return !lines.empty() && parse_json_object(lines.front(), kLineLimits).contains("text");
  } catch (const InputError&) {
    return false;
  }
}

std::string text_field(const std::string& line, const std::string& field) {
  nlohmann::json value = parse_json_object(line, kLineLimits).value(field, nlohmann::json());
  if (value.is_array() && value.size() == 1) value = nlohmann::json(value.front());
  if (!value.is_string()) throw InputError(concat("no text in a field named '", field, "'"));
  return value.get<std::string>();
}

// Plain lines, or one field of JSON lines.
std::vector<std::string> read_texts(const std::string& path, const std::optional<std::string>& field) {
  std::vector<std::string> lines = read_lines(path), texts;
  if (!field && !holds_samples(path, lines)) return lines;
  for (size_t i = 0; i < lines.size(); ++i) {
    try {
      if (!is_blank(lines[i])) texts.push_back(text_field(lines[i], field.value_or("text")));
    } catch (const InputError& error) {
      throw InputError(concat(path, ": line ", i + 1, ": ", error.what()));
    }
  }
  return texts;
}

class ScoreCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("--hyp", hypothesis_path_,
              "Texts to score: one a line, or the output of `dlm sample --json` (- is standard input)",
              Flags::kRequired);
    flags.add("--hyp-field", hypothesis_field_, "The JSON field of --hyp that holds the text (text)");
    flags.add(
        "--ref", reference_paths_,
        "References, line for line; each file is an alternative. Without any, only diversity is scored");
    flags.add("--target", reference_columns_, "Read --ref as tables, with the references in these columns");
    flags.add("--programs", programs_, "The texts are Python and the references are answers: score pass@1");
    flags.add("--json", json_, "Print one JSON object");
    declare_metric_flags(flags, metric_options_);
    declare_program_flags(flags, program_options_);
  }

  int run() override {
    check_flags();
    hypotheses_ = read_texts(hypothesis_path_, hypothesis_field_);
    if (hypotheses_.empty()) throw InputError(concat(hypothesis_path_, ": no text to score"));
    references_.resize(hypotheses_.size());
    for (const std::string& path : reference_paths_) add_references(path);
    print(programs_ ? std::vector{program_score()} : text_scores());
    return 0;
  }

 private:
  void check_flags() const {
    if (programs_ && reference_paths_.size() != 1)
      throw InputError("--programs needs one --ref, with the answers");
    if (!programs_ && program_options_.verdicts_path) throw InputError("--verdicts needs --programs");
    if (reference_paths_.empty() && !reference_columns_.empty()) throw InputError("--target needs --ref");
  }

  void add_references(const std::string& path) {
    std::vector<std::vector<std::string>> rows;
    if (reference_columns_.empty()) {
      for (const std::string& text : read_texts(path, std::nullopt)) rows.push_back({text});
    } else {
      read_records({path}, {.targets = reference_columns_}, print_notice,
                   [&](Record record) { rows.push_back(std::move(record.targets)); });
    }
    if (rows.size() != hypotheses_.size()) {
      throw InputError(concat(path, " has ", rows.size(), " references but ", hypothesis_path_, " has ",
                              hypotheses_.size(), " texts: they must agree line for line"));
    }
    for (size_t i = 0; i < rows.size(); ++i) {
      std::remove_copy_if(rows[i].begin(), rows[i].end(), std::back_inserter(references_[i]), is_blank);
    }
  }

  Score program_score() const {
    std::vector<std::string> answers;
    for (const std::vector<std::string>& row : references_) {
      if (row.size() != 1 || !expected_number(row.front())) {
        throw InputError(concat(reference_paths_.front(), ": answer ", answers.size() + 1,
                                " is not one number, alone or after ####"));
      }
      answers.push_back(row.front());
    }
    std::optional<OutputFile> file;
    if (program_options_.verdicts_path)
      file.emplace("--verdicts", *program_options_.verdicts_path, kVerdictsFile);
    const std::vector<Verdict> verdicts = grade_programs(hypotheses_, answers, program_options_.sandbox);
    if (file) file->write(verdict_lines(verdicts));
    return pass_at_1(verdicts);
  }

  std::vector<Score> text_scores() {
    const Score variety = diversity(hypotheses_);
    if (reference_paths_.empty()) return {variety};
    drop_texts_without_reference();
    std::vector<Score> scores = reference_scores(hypotheses_, references_, metric_options_);
    scores.push_back(variety);
    return scores;
  }

  void drop_texts_without_reference() {
    std::vector<std::string> kept;
    for (size_t i = 0; i < hypotheses_.size(); ++i) {
      if (!references_[i].empty()) kept.push_back(std::move(hypotheses_[i]));
    }
    if (kept.empty()) throw InputError(concat(reference_paths_.front(), ": every reference is empty"));
    const size_t dropped = std::erase_if(references_, [](const auto& row) { return row.empty(); });
    if (dropped > 0) {
      print_notice(concat(dropped, " of ", hypotheses_.size(),
                          " texts have no reference, and are left out of BLEU and ROUGE"));
    }
    hypotheses_ = std::move(kept);
  }

  void print(const std::vector<Score>& scores) const {
    nlohmann::json object = {{"count", hypotheses_.size()}};
    for (const auto& [key, value, protocol] : scores) {
      if (!json_) print_result(fmt::format("{:<9} {:6.2f}  {}", key, value, protocol));
      object[key] = value;
      object[key + "_protocol"] = protocol;
    }
    if (json_) print_result(object.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace));
  }

  std::string hypothesis_path_;
  std::optional<std::string> hypothesis_field_;
  std::vector<std::string> reference_paths_, reference_columns_;
  bool programs_ = false, json_ = false;
  MetricOptions metric_options_;
  ProgramOptions program_options_;

  std::vector<std::string> hypotheses_;
  std::vector<std::vector<std::string>> references_;
};

const bool registered =
    add_command<ScoreCommand>({"score", "Score saved texts: BLEU, ROUGE and diversity, or pass@1 of programs",
                               "dlm score --hyp samples.jsonl --ref references.txt"});

}  // namespace
}  // namespace dlm
