#include "cli/score_text.h"

#include <fmt/format.h>

#include "engine/error.h"

namespace dlm {
namespace {

std::string spelt(const Score& score, double value, bool with_sign = false) {
  const int decimals =
      score.key == "bits_per_byte" || score.key == "loss" || score.key == "first_token_seconds" ? 4 : 2;
  return fmt::format("{}{:.{}f}", with_sign && value >= 0 ? "+" : "", value, decimals);
}

}  // namespace

std::string score_lines(const ScoreSheet& sheet, int key_width) {
  std::string text;
  for (const auto& [score, copied, baseline] : sheet.entries) {
    std::string error = score.error > 1e-9 ? "± " + spelt(score, *score.error) : "";
    if (!error.empty() && error.find_first_of("123456789") == std::string::npos)
      error = fmt::format("± {:.1g}", *score.error);
    text += fmt::format("{:{}} {:>8} {:8}  {}\n", score.key, key_width, spelt(score, score.value), error,
                        score.protocol);
    for (const auto& [name, rival] : {std::pair{"copying", copied}, {"baseline", baseline}}) {
      if (!rival) continue;
      text += fmt::format("{:{}} {:>8}", concat("  ", name), key_width,
                          (rival->is_bound ? "≤ " : "") + spelt(score, rival->value));
      if (const std::optional<Difference>& gain = rival->gain) {
        text += fmt::format("{:11}difference {}, 95% from {} to {}, p = {:.3f}", "",
                            spelt(score, gain->value, true), spelt(score, gain->low, true),
                            spelt(score, gain->high, true), gain->p_value);
      }
      text += '\n';
    }
  }
  return text;
}

std::vector<std::pair<std::string, std::string>> score_cells(const ScoreSheet& sheet) {
  std::vector<std::pair<std::string, std::string>> cells;
  for (const auto& [score, copied, baseline] : sheet.entries) {
    cells.emplace_back(score.key, spelt(score, score.value));
    if (baseline && baseline->gain) {
      cells.emplace_back(score.key + "_over_baseline", concat(spelt(score, baseline->gain->low, true), " to ",
                                                              spelt(score, baseline->gain->high, true)));
    }
  }
  return cells;
}

}  // namespace dlm
