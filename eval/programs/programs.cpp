#include "eval/programs/programs.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "data/io/files.h"
#include "data/io/json.h"
#include "data/task/word_problems.h"
#include "engine/error.h"

namespace dlm {

constexpr double kTolerance = 1e-3;

bool Verdict::correct() const { return result.value && std::abs(*result.value - expected) <= kTolerance; }

const char* Verdict::name() const {
  if (result.value) return correct() ? "correct" : "wrong";
  return result.timed_out ? "timeout" : "error";
}

std::optional<double> expected_number(std::string_view answer) {
  constexpr std::string_view kMarker = "####";
  if (const size_t at = answer.rfind(kMarker); at != std::string_view::npos) {
    answer.remove_prefix(at + kMarker.size());
  }
  std::string digits(answer.substr(0, answer.find_last_not_of(" \t\r\n") + 1));
  std::erase_if(digits, [](char c) { return c == ',' || c == '$'; });
  char* end = nullptr;
  const double value = std::strtod(digits.c_str(), &end);
  if (digits.empty() || end != digits.c_str() + digits.size() || !std::isfinite(value)) return std::nullopt;
  return value;
}

std::vector<Verdict> grade_programs(const std::vector<std::string>& programs,
                                    const std::vector<std::string>& answers, const SandboxOptions& options) {
  expect(programs.size() == answers.size(), programs.size(), " programs have ", answers.size(), " answers");
  std::vector<Verdict> verdicts;
  for (size_t i = 0; i < programs.size(); ++i) {
    const std::optional<double> expected = expected_number(answers[i]);
    if (!expected)
      throw InputError(concat("problem ", i + 1, ": the answer is not a number, alone or after ####"));
    verdicts.push_back({programs[i], *expected});
  }
  std::vector<ProgramResult> results = run_programs(programs, options);
  for (size_t i = 0; i < results.size(); ++i) verdicts[i].result = std::move(results[i]);
  return verdicts;
}

Score pass_at_1(const std::vector<Verdict>& verdicts) {
  const auto count = [&](std::string_view name) {
    return std::ranges::count(verdicts, name, &Verdict::name);
  };
  Statistics statistics = Statistics::ratio(100);
  for (const Verdict& verdict : verdicts) statistics.add({verdict.correct() ? 1.0 : 0.0, 1});
  return {"pass_at_1", statistics.of_all(),
          concat("one Python program a problem, within 0.001 of the answer: ", count("correct"), " correct, ",
                 count("wrong"), " wrong, ", count("error"), " failed, ", count("timeout"), " out of time"),
          "run by Python", statistics};
}

Score built_in_pass_at_1(const std::vector<std::string>& programs, const std::vector<std::string>& answers) {
  Statistics statistics = Statistics::ratio(100);
  int64_t solved = 0;
  for (size_t i = 0; i < programs.size(); ++i) {
    const bool is_right = evaluate_program(programs[i]) == expected_number(answers[i]);
    statistics.add({is_right ? 1.0 : 0.0, 1});
    solved += is_right;
  }
  return {"pass_at_1", statistics.of_all(),
          concat(solved, " of ", programs.size(), " unseen problems of the built-in task"),
          "by the built-in evaluator", statistics};
}

std::string verdict_lines(const std::vector<Verdict>& verdicts, std::optional<int64_t> setting) {
  using Json = nlohmann::ordered_json;
  std::string lines;
  for (size_t i = 0; i < verdicts.size(); ++i) {
    const Verdict& verdict = verdicts[i];
    const std::optional<double>& value = verdict.result.value;
    Json line = {{"problem", i + 1},
                 {"verdict", verdict.name()},
                 {"expected", verdict.expected},
                 {"result", value ? Json(*value) : Json()},
                 {"detail", verdict.result.failure},
                 {"program", verdict.program}};
    if (setting) line["setting"] = *setting;
    lines += line.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
  }
  return lines;
}

const FileKind kVerdictsFile{"a file of verdicts", [](std::string_view bytes) {
                               return lines_have_keys(
                                   bytes, {"problem", "verdict", "expected", "result", "detail", "program"},
                                   {"setting"});
                             }};
const bool is_no_data = add_output_kind(kVerdictsFile);

}  // namespace dlm
