#pragma once

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "train/run/plan.h"
#include "train/run/run_folder.h"

// The data of `dlm report`, which the scripts in cli/report/ draw.
namespace dlm {

using Json = nlohmann::json;

// To five digits, which keeps the page small.
inline double rounded(double value) { return std::strtod(fmt::format("{:.5g}", value).c_str(), nullptr); }

struct ReportOptions {
  DeviceChoice device;
  std::optional<std::string> prompt;
  std::vector<std::string> assignments;  // of sample.* keys
  int64_t seed = 0;
  bool no_replay = false, no_profile = false;
};

// With the options' keys, for each sampler that is replayed.
std::vector<Recipe> replayed_recipes(const RunFolder& folder, const ReportOptions& options);

// What only the model can tell: its size, mask, clock and schedule, a sample's replay and a step's profile.
Json model_figures(const RunFolder& folder, const ReportOptions& options);

}  // namespace dlm
