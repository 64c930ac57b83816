#include "sample/lookup.h"

namespace dlm {

// The longest, and of those the latest.
Lookup::Match Lookup::match(std::span<const Token> text) {
  const auto size = static_cast<int>(text.size());
  Match best;
  for (int next = size - 1; next > 0 && best.length < kLongest; --next) {
    int length = 0;
    while (length < std::min(next, kLongest) && text[next - 1 - length] == text[size - 1 - length]) ++length;
    const bool is_replaced = best.next == kNoToken && next > 1 && text[next - 2] == text[size - 2];
    if (length > best.length || is_replaced) best = {text[next], length};
  }
  return best;
}

Guess Lookup::guess(std::span<const Token> text) const {
  const auto [next, length] = match(text);
  return {next, 0, next == kNoToken ? 0 : hits_[length] / tries_[length]};
}

bool Lookup::learn(std::span<const Token> text) {
  const auto [next, length] = match(text.first(text.size() - 1));
  if (next == kNoToken) return false;
  tries_[length] += 1;
  hits_[length] += next == text.back() ? 1 : 0;
  return next == text.back();
}

}  // namespace dlm
