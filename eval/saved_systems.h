#pragma once

#include "eval/grader.h"

// The grading of texts that were written earlier, by dlm or by any other system.
namespace dlm {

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
