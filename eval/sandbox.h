#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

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

}  // namespace dlm
