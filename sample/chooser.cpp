#include "sample/chooser.h"

#include <unordered_set>

#include "ops/pick/pick.h"

namespace dlm {

Chosen Chooser::operator()(const Logits& logits, const Tensor& ids, std::span<const Site> sites) const {
  if (sites.empty()) return {};
  const Draw draw{static_cast<float>(config_.temperature), draws_, ids};
  const bool is_plain = config_.top_k == 0 && config_.top_p == 1 && config_.min_tokens == 0 &&
                        config_.repetition_penalty == 1 && config_.length_penalty == 1;
  const Choice choice = is_plain ? choose_tokens(logits, draw) : filtered(logits, draw, sites);
  return {read<Token>(choice.token), read<float>(choice.confidence),
          choice.estimate ? read<float>(choice.estimate) : std::vector<float>()};
}

// A text's rows come in order of position, so each one's seen tokens start with those of the row before.
Choice Chooser::filtered(const Logits& logits, const Draw& draw, std::span<const Site> sites) const {
  constexpr double kLargestGrowth = 1e6;
  std::vector<int32_t> seen{0}, ranges;  // never empty
  std::vector<float> growth;
  std::unordered_set<Token> distinct;
  const Token* text = nullptr;
  int32_t next = 0;
  for (const Site& site : sites) {
    if (site.known.data() != text) {
      text = site.known.data();
      next = config_.penalise_prompt ? 0 : site.prompt;
      distinct.clear();
    }
    for (; config_.repetition_penalty != 1 && next < std::min<int64_t>(site.position, std::ssize(site.known));
         ++next) {
      if (text[next] != end_ && distinct.insert(text[next]).second) seen.push_back(text[next]);
    }
    ranges.insert(ranges.end(),
                  {static_cast<int32_t>(seen.size() - distinct.size()), static_cast<int32_t>(seen.size())});
    const int written = site.position - site.prompt;
    const double power =
        std::pow(config_.length_penalty, std::max(0, written - config_.length_penalty_start));
    growth.push_back(written < config_.min_tokens ? kForbidEnd : std::min(power - 1, kLargestGrowth));
  }
  Device& device = logits.hidden.device();
  return pick_tokens(
      logits, draw,
      {upload(device, seen), upload(device, ranges, 2), static_cast<float>(config_.repetition_penalty), end_,
       upload(device, growth), config_.top_k, static_cast<float>(config_.top_p)});
}

}  // namespace dlm
