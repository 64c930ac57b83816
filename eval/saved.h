#pragma once

#include "data/io/files.h"
#include "data/readers/records.h"
#include "eval/grader.h"

namespace dlm {

// Texts on their way from `dlm sample` or `dlm eval --outputs` to `dlm score`.

extern const FileKind kOutputsFile;
// `pairs` has one for each text, or none.
std::string output_lines(const std::vector<std::string>& texts, int64_t setting,
                         std::span<const Record> pairs);

// `dlm sample --input` spells a line break as \n. This undoes that for a Python program, in whose short
// strings no line can break.
std::string program_from_line(std::string_view line);

// The grading of texts that were written earlier, by dlm or by any other system.

struct SavedFiles {
  std::string hypotheses;
  std::optional<std::string> field, baseline;
  std::vector<std::string> references;         // each file is an alternative
  std::vector<std::string> reference_columns;  // any make the references tables
  std::string source_column;
  bool are_programs = false;
};

// A sweep's outputs hold a system for each setting.
struct GradedSystems {
  std::vector<std::string> settings;
  std::vector<Graded> results;
};

GradedSystems grade_saved(const SavedFiles& files, const MetricOptions& metrics,
                          const SandboxOptions& sandbox, const Notice& notice);

}  // namespace dlm
