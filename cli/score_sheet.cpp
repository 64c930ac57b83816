#include "cli/score_sheet.h"

#include <fmt/format.h>

#include <algorithm>

#include "engine/error.h"

namespace dlm {
namespace {

std::string spelt(const Score& score, double value, bool with_sign = false) {
  const int decimals =
      score.key == "bits_per_byte" || score.key == "loss" || score.key == "first_token_seconds" ? 4 : 2;
  return fmt::format("{}{:.{}f}", with_sign && value >= 0 ? "+" : "", value, decimals);
}

}  // namespace

void ScoreSheet::add(const std::vector<Score>& scores, const std::vector<Score>& copied,
                     const std::vector<Score>& baseline) {
  for (const Score& score : scores) {
    const auto rival_in = [&score](const std::vector<Score>& others) -> std::optional<Rival> {
      const auto other = std::ranges::find(others, score.key, &Score::key);
      if (other == others.end() || score.basis.empty() || other->basis != score.basis) return std::nullopt;
      const int64_t examples = score.statistics.examples();
      if (examples < kFewestPaired || other->statistics.examples() != examples)
        return Rival{other->value, other->is_bound};
      return Rival{other->value, other->is_bound, paired_bootstrap(score.statistics, other->statistics)};
    };
    Entry& entry = entries_.emplace_back(Entry{score, rival_in(copied), rival_in(baseline)});
    if (!score.error && score.statistics.examples() > 1)
      entry.score.error = bootstrap_error(score.statistics);
    entry.score.statistics = {};
  }
}

void ScoreSheet::add_to(JsonLine& line) const {
  for (const auto& [score, copied, baseline] : entries_) {
    const std::string& key = score.key;
    line.number(key, score.value).text(key + "_protocol", score.protocol);
    if (score.error) line.number(key + "_standard_error", *score.error);
    if (!score.basis.empty()) line.text(key + "_basis", score.basis);
    for (const auto& [name, rival] : {std::pair{"copy", copied}, {"baseline", baseline}}) {
      if (rival) line.number(concat(name, "_", key), rival->value);
      if (rival && rival->is_bound) line.boolean(concat(name, "_", key, "_is_bound"), true);
      if (!rival || !rival->gain) continue;
      const std::string gain = concat(key, "_over_", name);
      line.number(gain, rival->gain->value)
          .number(gain + "_low", rival->gain->low)
          .number(gain + "_high", rival->gain->high)
          .number(gain + "_p_value", rival->gain->p_value);
    }
  }
}

std::string ScoreSheet::text(int key_width) const {
  std::string text;
  for (const auto& [score, copied, baseline] : entries_) {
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

std::vector<std::pair<std::string, std::string>> ScoreSheet::cells() const {
  std::vector<std::pair<std::string, std::string>> cells;
  for (const auto& [score, copied, baseline] : entries_) {
    cells.emplace_back(score.key, spelt(score, score.value));
    if (baseline && baseline->gain) {
      cells.emplace_back(score.key + "_over_baseline", concat(spelt(score, baseline->gain->low, true), " to ",
                                                              spelt(score, baseline->gain->high, true)));
    }
  }
  return cells;
}

}  // namespace dlm
