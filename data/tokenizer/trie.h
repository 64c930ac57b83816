#pragma once

#include <string_view>
#include <vector>

#include "data/tokenizer/pair_table.h"
#include "data/tokenizer/tokenizer.h"

namespace dlm::tokenizer {

// Finds the longest of a set of spellings that a text starts with.
class Trie {
 public:
  struct Match {
    size_t size = 0;  // 0: none
    Token token = kNoToken;
  };

  void add(std::string_view spelling, Token token) {
    int32_t node = 0;
    for (const uint8_t byte : spelling) {
      int32_t& child = children_.at(node, byte);
      if (child == 0) {
        child = static_cast<int32_t>(tokens_.size());
        tokens_.push_back(kNoToken);
      }
      node = child;
    }
    tokens_[node] = token;
  }

  Match longest(std::string_view text) const {
    Match match;
    int32_t node = 0;
    for (size_t i = 0; i < text.size() && (node = children_.get(node, static_cast<uint8_t>(text[i]))) != 0;
         ++i) {
      if (tokens_[node] != kNoToken) match = {i + 1, tokens_[node]};
    }
    return match;
  }

 private:
  PairTable<int32_t> children_;  // by node and byte; the root, 0, is nobody's child
  std::vector<Token> tokens_{kNoToken};
};

}  // namespace dlm::tokenizer
