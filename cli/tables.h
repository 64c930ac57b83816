#pragma once

#include "eval/score.h"
#include "ops/check/roofline.h"
#include "train/tools/forecast.h"

namespace dlm {

// The peaks, as a line or two of text.
std::string peaks_text(const Peaks& peaks);

// Seconds in an earlier profile, by op and shapes.
using Baseline = std::map<std::pair<std::string, std::string>, double>;

// A line for each row, one for `outside_seconds` if that is not 0, and their total.
std::string op_table(const std::vector<OpRow>& rows, double outside_seconds, const Baseline& baseline = {});

// What `dlm profile --dry-run` prints. Neither ends with a newline.
std::string dry_run_table(const DryRun& run);
std::string dry_run_json(const DryRun& run);

// What `dlm train --dry-run` prints.

std::string forecast_text(const Forecast& forecast, const MemoryPlan& plan, const Workload& workload);
std::string forecast_json(const Forecast& forecast, const MemoryPlan& plan);

// Scores as a reader sees them.

// A line for each score, and one for each of its rivals.
std::string score_lines(const ScoreSheet& sheet, int key_width = 10);
// Column names and cells, for a row of a sweep's table.
std::vector<std::pair<std::string, std::string>> score_cells(const ScoreSheet& sheet);

}  // namespace dlm
