#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/io/files.h"
#include "eval/score.h"

namespace dlm {

struct SandboxOptions {
  std::string python = "python3";
  double seconds = 5;             // of processor time, for each program
  int64_t mebibytes = 512;        // of address space, the interpreter's included
  bool allow_unconfined = false;  // run even where files and the network cannot be shut off
};

struct ProgramResult {
  std::optional<double> value;
  std::string failure;  // why there is no value
  bool timed_out = false;
};

// Runs each untrusted Python program in a process of its own, which can compute and report a number and
// nothing else. Throws InputError where that cannot be enforced.
std::vector<ProgramResult> run_programs(const std::vector<std::string>& programs,
                                        const SandboxOptions& options);

// pass@1 of generated Python. A program defines simple_math_problem(), or sets `ans`.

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
