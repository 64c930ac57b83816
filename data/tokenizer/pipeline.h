#pragma once

#include <bitset>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "data/tokenizer/bpe.h"
#include "data/tokenizer/normalizer.h"
#include "data/tokenizer/trie.h"
#include "data/tokenizer/word_piece.h"
#include "data/tokenizer/words.h"

namespace dlm::tokenizer {

// Tokens that are found in the text by their spelling, before it is cut into words.
struct AddedTokens {
  Trie spellings;  // special ones too: they stay text, and so does whatever they contain
  std::bitset<256> first_bytes;
  bool any_ordinary = false;
};

// What decoding writes for a token.
struct Piece {
  std::string first, later;  // at the start of the text, and after another token
  bool special = false;
};

// The stages of a tokenizer, in the order in which text passes them.
struct Pipeline {
  AddedTokens added;
  Normalizer normalizer;
  AddedTokens added_after_normalizing;
  bool prefix_space = false;
  WordRule words;
  std::variant<Bpe, CharacterBpe, WordPiece> model;

  std::vector<Piece> pieces;  // by token
  std::optional<SpecialTokens> special;
  Token unknown = kNoToken;
  uint64_t serial = next_serial();  // tells this pipeline's cached words from another's

  std::vector<Token> encode(std::string_view text) const;
  std::string decode(std::span<const Token> tokens) const;

  static uint64_t next_serial();
};

}  // namespace dlm::tokenizer
