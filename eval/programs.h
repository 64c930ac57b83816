#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/files.h"
#include "eval/sandbox.h"
#include "eval/score.h"

// pass@1 of generated Python. A program defines simple_math_problem(), or sets `ans`.
namespace dlm {

struct Verdict {
  std::string program;
  double expected = 0;
  ProgramResult result;

  bool correct() const;
  const char* name() const;  // "correct", "wrong", "error" or "timeout"
};

// The number in an answer such as "18", "$2,125" or GSM8K's "... #### 2,125", or nothing if it is not one.
std::optional<double> expected_number(std::string_view answer);

std::vector<Verdict> grade_programs(const std::vector<std::string>& programs,
                                    const std::vector<std::string>& answers, const SandboxOptions& options);

Score pass_at_1(const std::vector<Verdict>& verdicts);
// For the built-in task, whose programs need no Python.
Score built_in_pass_at_1(const std::vector<std::string>& programs, const std::vector<std::string>& answers);

// A JSON line for each problem: problem (from 1), verdict, expected, result, detail, program, and the setting
// if it is one of a sweep.
std::string verdict_lines(const std::vector<Verdict>& verdicts, std::optional<int64_t> setting = {});
extern const FileKind kVerdictsFile;

}  // namespace dlm
