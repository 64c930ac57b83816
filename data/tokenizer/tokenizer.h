#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace dlm {

using Token = int32_t;
constexpr Token kNoToken = -1;

// The tokens that frame a row: begin, source, separator, target, end. They may coincide, as in GPT-2.
struct SpecialTokens {
  Token begin = 0, separator = 0, end = 0;
};

// A Hugging Face tokenizer.json. Copies are cheap, and every method may be called from several threads.
class Tokenizer {
 public:
  // `name` is a tokenizer.json, a folder that holds one, or a model name.
  static Tokenizer load(const std::string& name);
  // `origin` names the text's source in error messages.
  static Tokenizer parse(std::string_view json, const std::string& origin);
  // A byte-level BPE of at most `vocabulary` tokens, with digits split. It has fewer when no pair of tokens
  // occurs twice any more. The order of `texts` does not matter.
  static Tokenizer train(std::span<const std::string> texts, int vocabulary);

  // Adds no special tokens. Their spellings inside `text` stay text.
  std::vector<Token> encode(std::string_view text) const;
  // Skips special tokens and ids outside the vocabulary. The result is valid UTF-8.
  std::string decode(std::span<const Token> tokens) const;

  int size() const;
  // Throws InputError if the tokenizer has no token that could end a row.
  SpecialTokens special() const;
  // The token for text that the vocabulary cannot spell, or kNoToken.
  Token unknown() const;
  const std::string& json() const;

 private:
  struct Model;
  std::shared_ptr<const Model> model_;
};

// The ids in decimal, with a space between two.
std::string format_tokens(std::span<const Token> tokens);

}  // namespace dlm
