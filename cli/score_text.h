#pragma once

#include "eval/score_sheet.h"

// Scores as a reader sees them.
namespace dlm {

// A line for each score, and one for each of its rivals.
std::string score_lines(const ScoreSheet& sheet, int key_width = 10);
// Column names and cells, for a row of a sweep's table.
std::vector<std::pair<std::string, std::string>> score_cells(const ScoreSheet& sheet);

}  // namespace dlm
