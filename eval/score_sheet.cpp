#include "eval/score_sheet.h"

#include <algorithm>

#include "engine/error.h"

namespace dlm {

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
    Entry& entry = entries.emplace_back(Entry{score, rival_in(copied), rival_in(baseline)});
    if (!score.error && score.statistics.examples() > 1)
      entry.score.error = bootstrap_error(score.statistics);
    entry.score.statistics = {};
  }
}

void ScoreSheet::add_to(JsonLine& line) const {
  for (const auto& [score, copied, baseline] : entries) {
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

}  // namespace dlm
