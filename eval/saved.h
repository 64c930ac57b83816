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

// A file's records, empty ones included.
struct SavedTexts {
  std::vector<Record> records;
  bool are_lines = false;  // of plain text
};
// A folder gives its test split, as it does to `dlm eval`.
SavedTexts read_saved_texts(const std::string& path, const ReadOptions& options, const Notice& notice);

// `dlm sample --input` spells a line break as \n, and leaves a backslash as it is. If that is what the plain
// lines among these files hold, then all their texts are read so, which keeps equal texts equal.
// Returns whether they were.
bool restore_line_breaks(std::span<SavedTexts* const> files);

// The same for a Python program, in whose short strings no line can break.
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
