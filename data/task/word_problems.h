#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// The built-in task: grade-school word problems with short Python solutions, in the manner of TinyGSM.
namespace dlm {

enum class ProblemSet { kTrain, kValid, kTest };  // no question is in two of them

struct WordProblem {
  std::string question, program;
  int64_t answer = 0;
};

WordProblem word_problem(ProblemSet set, int64_t index);

// What a solution returns, or nothing if it is not a program in the task's subset of Python.
std::optional<double> evaluate_program(std::string_view program);

}  // namespace dlm
