#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "data/tokenizer/tokenizer.h"
#include "data/tokenizer/trie.h"

// Byte-pair encoding.
namespace dlm::tokenizer {

// tokenizer.json spells each byte as a visible character: a space is "Ġ".
std::string spell_bytes(std::string_view bytes);
// Nothing if a character of `spelling` stands for no byte.
std::optional<std::string> spelled_bytes(std::string_view spelling);

struct Merge {
  int32_t rank = INT32_MAX;  // the lowest is applied first
  Token result = kNoToken;
};

class Bpe {
 public:
  Bpe() = default;
  // A byte whose token is kNoToken is dropped from the text.
  Bpe(const std::array<Token, 256>& byte_tokens, PairTable<Merge> merges);

  // Writes at most a token for each byte, and returns their end.
  Token* encode(std::string_view word, Token* out) const;

  std::unordered_map<std::string, Token> whole_words;  // each is one token, whatever the merges say

 private:
  std::array<Token, 256> byte_tokens_{};
  PairTable<Merge> merges_;
  std::vector<Merge> byte_merges_;  // of every two bytes: the first look-ups of a word need no hashing
};

// The same, starting from a word's characters and not from its bytes.
struct CharacterBpe {
  Trie characters;
  Token unknown = kNoToken;  // without one, a character that has no token is dropped
  PairTable<Merge> merges;

  Token* encode(std::string_view word, Token* out) const;
};

// The bytes of the two tokens that each merge joins, in order of rank.
using MergeList = std::vector<std::pair<std::string, std::string>>;

MergeList train_merges(std::span<const std::string> texts, int most);

}  // namespace dlm::tokenizer
