#include "sample/best_of.h"

#include <algorithm>

namespace dlm {
namespace {

using Grams = std::vector<std::pair<Token, Token>>;

// Sorted. A single token is paired with kNoToken.
Grams grams_of(const std::vector<Token>& tokens) {
  Grams grams;
  for (size_t i = 0; i < tokens.size(); ++i) {
    grams.emplace_back(tokens[i], kNoToken);
    if (i > 0) grams.emplace_back(tokens[i - 1], tokens[i]);
  }
  std::ranges::sort(grams);
  return grams;
}

// An empty text agrees with none, not even itself, so any other is preferred to it.
double agreement(const Grams& one, const Grams& other) {
  Grams shared;
  std::ranges::set_intersection(one, other, std::back_inserter(shared));
  return shared.empty() ? 0 : 2.0 * shared.size() / (one.size() + other.size());
}

}  // namespace

Sample most_agreed(std::span<const Sample> draws) {
  std::vector<Grams> grams;
  for (const Sample& draw : draws) grams.push_back(grams_of(draw.tokens));
  std::vector<double> totals(draws.size());
  for (size_t i = 0; i < draws.size(); ++i) {
    for (const Grams& other : grams) totals[i] += agreement(grams[i], other);
  }
  Sample best = draws[std::ranges::max_element(totals) - totals.begin()];
  best.calls = 0;
  for (const Sample& draw : draws) {
    best.calls += draw.calls;
    best.first_token_seconds = std::max(best.first_token_seconds, draw.first_token_seconds);
  }
  return best;
}

}  // namespace dlm
