#pragma once

#include <algorithm>
#include <bitset>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "data/io/json.h"
#include "data/tokenizer/bpe.h"
#include "data/tokenizer/tokenizer.h"
#include "data/tokenizer/trie.h"

namespace dlm::tokenizer {

// BERT's model: the longest token that fits, again and again. A word that cannot be finished is unknown.
struct WordPiece {
  Trie starts, continuations;  // the latter without their prefix, "##"
  Token unknown = kNoToken;
  size_t longest_word = 0;  // in characters

  // Writes at most a token for each byte, and returns their end.
  Token* encode(std::string_view word, Token* out) const {
    const auto starts_character = [](char byte) { return (byte & 0xc0) != 0x80; };
    const size_t characters = std::count_if(word.begin(), word.end(), starts_character);
    Token* end = out;
    while (!word.empty()) {
      const Trie::Match match = (end == out ? starts : continuations).longest(word);
      if (match.size == 0 || characters > longest_word) {
        *out = unknown;
        return out + 1;
      }
      *end++ = match.token;
      word.remove_prefix(match.size);
    }
    return end;
  }
};

struct Normalizer {
  enum Step { kNfc, kNfd, kLowercase, kStripAccents, kBertClean, kBertSpaceIdeographs, kBertStripAccents };
  std::vector<Step> steps;

  // Returns `text` if it stays as it is, or else a view of `storage`.
  std::string_view apply(std::string_view text, std::string& storage) const;
};

// Pre-tokenisation: cutting text into the words that no token crosses.

constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwenPattern = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                          R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kLlamaPattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// Digits are cut out first, and the pattern then divides each part.
struct WordRule {
  enum Digits { kKept, kSingly, kInRuns } digits = kKept;
  enum Pattern { kWhole, kGpt2, kQwen, kLlama, kBert, kWhitespace, kWhitespaceSplit } pattern = kWhole;
};

constexpr WordRule kTrainedWords{WordRule::kSingly, WordRule::kGpt2};

void for_each_word(std::string_view text, WordRule rule, const std::function<void(std::string_view)>& take);

// Cuts `text` where every pattern would. The stretches between, which are mostly words, recur so often that
// each needs the pattern only once. Gives them a few at a time.
constexpr size_t kMostStretches = 128;
void for_each_stretch(std::string_view text, WordRule rule,
                      const std::function<void(std::span<const std::string_view>)>& take);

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
  bool cleans_up = false;     // a WordPiece decoder's option
  std::optional<SpecialTokens> special;
  Token unknown = kNoToken;
  uint64_t serial = next_serial();  // tells this pipeline's cached words from another's

  std::vector<Token> encode(std::string_view text) const;
  std::string decode(std::span<const Token> tokens) const;

  static uint64_t next_serial();
};

// Reads and writes tokenizer.json.

constexpr JsonLimits kFileLimits{.mebibytes = 64, .nesting = 16, .values = 5'000'000};
constexpr int kMostTokens = 1 << 20;
constexpr int kTokensBeforeMerges = 3 + 256;  // in a trained tokenizer: the special tokens, then the bytes

// Messages lack the file's name: the caller adds it.
Pipeline read_pipeline(std::string_view json);
std::string trained_json(const MergeList& merges);

}  // namespace dlm::tokenizer
