#include "eval/score.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "data/io/stable_hash.h"
#include "engine/error.h"

namespace dlm {
namespace {

template <class Pick>
double score_of(const Statistics& statistics, const Pick& pick) {
  std::vector<double> sums(statistics.width);
  for (int64_t i = 0; i < statistics.examples(); ++i) {
    const double* example = &statistics.values[pick(i) * statistics.width];
    for (size_t column = 0; column < sums.size(); ++column) sums[column] += example[column];
  }
  return statistics.score(sums);
}

// Resample r takes the same examples of any system, which pairs them.
std::vector<double> resampled(const Statistics& statistics) {
  std::vector<double> scores(kResamples);
  const auto examples = static_cast<uint64_t>(statistics.examples());
#pragma omp parallel for if (examples > 10000)
  for (int r = 0; r < kResamples; ++r) {
    const uint64_t start = scramble(r + 1);
    scores[r] = score_of(statistics, [&](int64_t i) { return (scramble(start + i) >> 32) * examples >> 32; });
  }
  return scores;
}

}  // namespace

Statistics Statistics::ratio(double scale) {
  return {
      2, {}, [scale](std::span<const double> sums) { return sums[1] > 0 ? scale * sums[0] / sums[1] : 0; }};
}

double Statistics::of_all() const {
  return score_of(*this, [](int64_t i) { return i; });
}

std::vector<Score> with_unseen(const std::vector<Score>& scores, const std::vector<bool>& seen,
                               const char* what) {
  const int64_t count = std::ranges::count(seen, false);
  if (count == 0 || count == std::ssize(seen)) return scores;
  const std::string protocol = concat("the same on the ", count, " of ", seen.size(), " ", what,
                                      " unseen in training"),
                    which = concat(", unseen ", stable_hash(std::string(seen.begin(), seen.end())));
  std::vector<Score> all;
  for (const Score& score : scores) {
    all.push_back(score);
    const auto& [width, values, function] = score.statistics;
    if (values.empty()) continue;
    Statistics part{width, {}, function};
    for (size_t i = 0; i < values.size(); ++i) {
      if (!seen.at(i / width)) part.values.push_back(values[i]);
    }
    all.push_back({"unseen_" + score.key, part.of_all(), protocol,
                   score.basis.empty() ? "" : score.basis + which, part, std::nullopt, score.is_bound});
  }
  return all;
}

double bootstrap_error(const Statistics& statistics) {
  const std::vector<double> scores = resampled(statistics);
  const double mean = std::reduce(scores.begin(), scores.end()) / kResamples;
  double squares = 0;
  for (const double score : scores) squares += (score - mean) * (score - mean);
  return std::sqrt(squares / (kResamples - 1));
}

// The p-value is the share of resamples whose gap, less the mean gap, reaches the real one.
Difference paired_bootstrap(const Statistics& ours, const Statistics& theirs) {
  expect(ours.examples() == theirs.examples(), "a paired bootstrap needs the same examples twice");
  std::vector<double> gaps = resampled(ours);
  std::ranges::transform(gaps, resampled(theirs), gaps.begin(), std::minus());
  std::ranges::sort(gaps);
  const double real = ours.of_all() - theirs.of_all();
  double mean = 0;
  for (const double gap : gaps) mean += std::abs(gap) / kResamples;
  const auto as_large =
      std::ranges::count_if(gaps, [&](double gap) { return std::abs(gap) - mean >= std::abs(real); });
  constexpr int kTail = kResamples / 40;
  return {real, gaps[kTail], gaps[kResamples - 1 - kTail], (as_large + 1.0) / (kResamples + 1)};
}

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
