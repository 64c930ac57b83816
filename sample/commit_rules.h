#pragma once

#include <span>
#include <string_view>

// When Clock's sampler commits. To try a new rule, write a function and add it to the list: it is then a name
// for --sampler, on any run that exists.
namespace dlm {

// The window after a call, from left to right.
struct WindowState {
  std::span<const float> top_probabilities;
  std::span<const int> ages;  // the calls that each has had; but only S/N at a time count as spent
  int spent;                  // the age at which its clock has run out
  double threshold;           // η
};

// A rule says how many tokens to commit from the left. It must take those that are spent.
inline size_t commit_spent(const WindowState& window) {
  size_t count = 0;
  while (count < window.ages.size() && window.ages[count] >= window.spent) ++count;
  return count;
}

// Cache Grab's (Algorithms 4 and 5): also those whose top probability has reached η. A probability can round
// to 1, so η = 1 is taken as never.
inline size_t commit_confident(const WindowState& window) {
  size_t count = commit_spent(window);
  while (count < window.ages.size() && window.threshold < 1 &&
         window.top_probabilities[count] >= window.threshold)
    ++count;
  return count;
}

struct CommitRule {
  std::string_view name;
  size_t (*count)(const WindowState& window);
};
constexpr CommitRule kCommitRules[] = {{"standard", commit_spent}, {"confidence", commit_confident}};

}  // namespace dlm
