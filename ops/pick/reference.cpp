#include "engine/reference.h"

#include <algorithm>
#include <numeric>

#include "ops/check/cases.h"
#include "ops/pick/pick.h"

namespace dlm {
namespace {

std::vector<double> penalised_logits(const Pick& op, int64_t n) {
  const FilterRule<In>& filters = op.filters;
  std::vector<double> logits(op.h.cols);
  for (int64_t v = 0; v < op.h.cols; ++v) {
    double h = op.cap > 0 ? op.cap * std::tanh(at(op.h, n, v) / op.cap) : at(op.h, n, v);
    for (int32_t i = filters.seen_ranges.integer(n, 0); i < filters.seen_ranges.integer(n, 1); ++i) {
      if (filters.seen.integer(i) == v) h = h < 0 ? h * filters.repetition : h / filters.repetition;
    }
    const double growth = at(filters.end_growth, n);
    if (v == filters.end) h = growth == kForbidEnd ? kNever : h + std::abs(h) * growth;
    for (int64_t d = 0; d < op.table.cols; ++d) h += at(op.query, n, d) * at(op.table, v, d);
    logits[v] = h;
  }
  return logits;
}

double least_kept(const Pick& op, std::vector<double> logits) {
  std::sort(logits.rbegin(), logits.rend());
  if (op.filters.top_k > 0 && op.filters.top_k < op.h.cols) logits.resize(op.filters.top_k);
  std::vector<double> masses;
  masses.reserve(logits.size());
  for (const double logit : logits)
    masses.push_back((masses.empty() ? 0 : masses.back()) + std::exp((logit - logits[0]) * op.sharpness()));
  if (op.filters.top_p == 1) return logits.back();
  return logits[std::ranges::lower_bound(masses, op.filters.top_p * masses.back()) - masses.begin()];
}

void pick(Reference&, const Pick& op) {
  begin_sums({op.estimate});
  for (int64_t n = 0; n < op.h.rows; ++n) {
    const std::vector<double> logits = penalised_logits(op, n);
    const double largest = std::ranges::max(logits), least = least_kept(op, logits);
    double all = 0, kept = 0, best = -std::numeric_limits<double>::infinity();
    for (const double logit : logits) {
      all += std::exp(logit - largest);
      kept += logit >= least ? std::exp(logit - largest) : 0;
    }
    at(op.confidence, n) = 1 / all;
    for (int32_t v = 0; v < op.h.cols; ++v) {
      if (logits[v] < least) continue;
      for (int64_t d = 0; d < op.table.cols; ++d)
        add_to(op.estimate, n, d, std::exp(logits[v] - largest) / kept * at(op.table, v, d));
      double score = logits[v];
      if (op.draw.temperature > 0) {
        const double u = op.draw.stream.uniform(op.draw.ids.integer(n, 0), op.draw.ids.integer(n, 1), v);
        score -= op.draw.temperature * std::log(-std::log(u));
      }
      if (score > best) op.token.integer(n) = v;
      best = std::max(best, score);
    }
  }
}

// Row n has seen the odd tokens below 2n, and every third row may not end.
Case picked(int rows, int vocabulary, int latent, float temperature, int top_k, float top_p,
            bool large = false) {
  const auto run = [=](Trial& t) {
    constexpr int64_t kWidth = 16;
    Logits logits{t.constant(rows, kWidth, DType::kF32), t.constant(vocabulary, kWidth, DType::kF32, {-2, 2}),
                  t.constant(1, vocabulary, DType::kF32), latent > 0 ? 9.f : 0.f};
    if (latent > 0) {
      logits.query = t.constant(rows, latent, DType::kF32, {-2, 2});
      logits.table = t.constant(vocabulary, latent, DType::kF32, {-0.5f, 0.5f});
    }
    std::vector<int32_t> seen, ranges;
    std::vector<float> growth;
    for (int32_t n = 0; n < rows; ++n) {
      seen.push_back(2 * n + 1);
      ranges.insert(ranges.end(), {0, std::min(n, vocabulary / 2)});
      growth.push_back(n % 3 == 0 ? kForbidEnd : 0.1f * (n % 20));
    }
    const Choice choice = empty_choice(logits, 1);
    pick_tokens(logits, {temperature, Trial::stream(), t.row_ids(rows)},
                {upload(t.device(), seen), upload(t.device(), ranges, 2), 1.2f, 0, upload(t.device(), growth),
                 top_k, top_p},
                choice);
    t.output("token", choice.token);
    t.output("confidence", choice.confidence);
    if (latent > 0) t.output("estimate", choice.estimate);
  };
  return {concat(rows, "x", vocabulary, ", top ", top_k, ", ", std::lround(top_p * 100), "%"), run, large};
}

std::vector<Case> cases() {
  return {picked(2, 2, 0, 0, 0, 1),
          picked(131, 13, 3, 0, 0, 1),
          picked(5, 301, 16, 1.5f, 7, 1),
          picked(4, 1003, 0, 0.7f, 0, 0.9f),
          picked(3, 70, 5, 2, 20, 0.6f),
          picked(2, 4500, 3, 1, 900, 0.8f),  // more tokens than one block of a GPU takes
          picked(2, 9, 2, 1, 50, 0.01f),
          picked(32, 50257, 16, 1, 50, 0.9f, true)};
}

Case sized(Sizes& sizes) {
  const int rows = sizes.count("rows", 32, 1, 1 << 16), vocabulary = sizes.count("vocabulary", 50257, 2),
            latent = sizes.count("latent", 16, 0, kLargestLatent), top_k = sizes.count("top_k", 50, 0);
  return picked(rows, vocabulary, latent, 1, top_k, sizes.count("top_percent", 90, 1, 100) / 100.f);
}

const bool registered = add_kernels<pick>(Reference::kKernels) && add_cases({"pick", cases, false, sized});

}  // namespace
}  // namespace dlm
