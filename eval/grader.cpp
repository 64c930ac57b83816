#include "eval/grader.h"

#include <fmt/format.h>

#include "data/task/word_problems.h"
#include "engine/error.h"

namespace dlm {
namespace {

// An example's samples depend on each other, so the bootstrap must draw them together.
void join_samples(Statistics& statistics, size_t samples) {
  const size_t width = statistics.width;
  std::vector<double> sums(statistics.values.size() / samples);
  for (size_t i = 0; i < statistics.values.size(); ++i)
    sums[i / width / samples * width + i % width] += statistics.values[i];
  statistics.values = std::move(sums);
}

}  // namespace

Grader::Grader(Kind kind, std::span<const Record> pairs, MetricOptions metrics, SandboxOptions sandbox)
    : kind_(kind), metrics_(std::move(metrics)), sandbox_(std::move(sandbox)) {
  check_metric_options(metrics_);
  if (kind == kPython) run_programs({}, sandbox_);
  for (const Record& pair : pairs) {
    const std::vector<std::string>& targets = pair.targets;
    sources_.push_back(pair.source);
    references_.push_back(targets);
    if (kind == kText) continue;
    // The built-in task's targets are programs, and other tasks' are numbers.
    const std::optional<double> number = expected_number(targets.front()),
                                answer = number ? number : evaluate_program(targets.front());
    if (!answer)
      throw InputError(concat("--programs: the target of source ", sources_.size(), " holds no number"));
    answers_.push_back(fmt::format("{}", *answer));
  }
}

std::vector<Score> Grader::operator()(const std::vector<std::string>& texts,
                                      std::vector<Verdict>* verdicts) const {
  if (texts.empty()) return {};
  const size_t samples = references_.empty() ? 0 : texts.size() / references_.size();
  std::vector<std::string> kept, answers;
  std::vector<std::vector<std::string>> references;
  for (size_t i = 0; i < samples * references_.size(); ++i) {
    if (references_[i / samples].empty()) continue;
    kept.push_back(texts[i]);
    references.push_back(references_[i / samples]);
    if (kind_ != kText) answers.push_back(answers_[i / samples]);
  }
  std::vector<Score> scores;
  if (kind_ == kBuiltIn) {
    scores = {built_in_pass_at_1(kept, answers)};
  } else if (kind_ == kPython) {
    const std::vector<Verdict> graded = grade_programs(kept, answers, sandbox_);
    if (verdicts != nullptr) *verdicts = graded;
    scores = {pass_at_1(graded)};
  } else if (!kept.empty()) {
    scores = reference_scores(kept, references, metrics_);
  }
  for (Score& score : scores) join_samples(score.statistics, samples);
  if (const std::optional<Score> variety = kind_ == kText ? diversity(texts) : std::nullopt)
    scores.push_back(*variety);
  return scores;
}

std::string Grader::example(size_t i, const std::string& text) const {
  if (sources_.empty()) return text + "\n";
  std::string shown = concat(sources_[i], "\n", text, "\n");
  if (kind_ != kBuiltIn) return shown;
  const std::optional<double> result = evaluate_program(text);
  if (!result) return shown + "is not a valid program\n";
  return fmt::format("{}= {}, which is {}\n", shown, *result,
                     result == expected_number(answers_[i]) ? "right" : "wrong");
}

std::string verdict_lines(std::span<const Graded> systems, bool is_swept) {
  std::string lines;
  for (int64_t i = 0; i < std::ssize(systems); ++i)
    lines += verdict_lines(systems[i].verdicts, is_swept ? std::optional(i) : std::nullopt);
  return lines;
}

}  // namespace dlm
