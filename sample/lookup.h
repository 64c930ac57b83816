#pragma once

#include <array>
#include <span>

#include "sample/sampler.h"

namespace dlm {

// Guesses that cost no call: where a text repeats an earlier span, it may well go on as that did. How well is
// counted on the text itself, so a rewrite soon trusts a short match, and a story does not.
class Lookup {
 public:
  // For the token after `text`. Its confidence is 0 if nothing matches.
  Guess guess(std::span<const Token> text) const;
  // Takes note of the text's last token, and returns whether it would have been guessed.
  bool learn(std::span<const Token> text);

 private:
  static constexpr int kLongest = 4;

  // Matches are told apart by their length. 0 stands for one whose last token was replaced by another.
  struct Match {
    Token next = kNoToken;
    int length = 0;
  };
  static Match match(std::span<const Token> text);

  std::array<float, kLongest + 1> hits_{0.4f, 0.6f, 1.0f, 1.3f, 1.6f}, tries_{2, 2, 2, 2, 2};
};

}  // namespace dlm
