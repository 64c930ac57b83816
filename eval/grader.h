#pragma once

#include "data/corpus/dataset.h"
#include "eval/metrics/metrics.h"
#include "eval/programs/programs.h"
#include "eval/score.h"

namespace dlm {

// Scores what was written for the sources of some pairs, or with no pairs a plain model's samples.
class Grader {
 public:
  enum Kind { kText, kPython, kBuiltIn };

  // The built-in task, which has no files, is graded by its own evaluator.
  static Kind kind_for(const DataOptions& data, bool runs_programs) {
    return runs_programs ? kPython : data.files.empty() ? kBuiltIn : kText;
  }

  // Throws now what grading would throw after the long work of sampling.
  Grader(Kind kind, std::span<const Record> pairs, MetricOptions metrics, SandboxOptions sandbox);

  // Each pair has as many texts, in a row. Those of one with no target count only for diversity.
  // A program's verdicts go to `verdicts`, if that is given.
  std::vector<Score> operator()(const std::vector<std::string>& texts,
                                std::vector<Verdict>* verdicts = nullptr) const;
  // What a reader is shown of output i.
  std::string example(size_t i, const std::string& text) const;

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
  MetricOptions metrics_;
  SandboxOptions sandbox_;
  std::vector<std::string> sources_, answers_;
  std::vector<std::vector<std::string>> references_;
};

// The result for the texts of one system, or of one setting of a sweep.
struct Graded {
  JsonLine facts;  // what was scored
  ScoreSheet sheet;
  std::vector<Verdict> verdicts;
};

// The lines of a file of verdicts.
std::string verdict_lines(std::span<const Graded> systems, bool is_swept);

}  // namespace dlm
