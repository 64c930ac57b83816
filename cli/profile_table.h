#pragma once

#include "ops/check/roofline.h"

namespace dlm {

// The peaks, as a line or two of text.
std::string peaks_text(const Peaks& peaks);

// Seconds in an earlier profile, by op and shapes.
using Baseline = std::map<std::pair<std::string, std::string>, double>;

// A line for each row, one for `outside_seconds` if that is not 0, and their total.
std::string op_table(const std::vector<OpRow>& rows, double outside_seconds, const Baseline& baseline = {});

}  // namespace dlm
