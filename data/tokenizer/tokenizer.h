#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace dlm {

struct Record;

using Token = int32_t;
constexpr Token kNoToken = -1;

// The tokens that frame a row: begin, source, separator, target, end. They may coincide, as in GPT-2.
struct SpecialTokens {
  Token begin = 0, separator = 0, end = 0;
};

// A Hugging Face tokenizer.json, with a published model's end tokens and chat template if it has been given
// them. Copies are cheap, and every method may be called from several threads.
class Tokenizer {
 public:
  static constexpr const char* kPublishedFile = "published.json";  // beside a tokenizer.json that we wrote

  // `name` is a tokenizer.json, a folder that holds one, or a model name.
  static Tokenizer load(const std::string& name);
  // `origin` names the text's source in error messages.
  static Tokenizer parse(std::string_view json, const std::string& origin);
  // A byte-level BPE of at most `vocabulary` tokens, with digits split. It has fewer when no pair of tokens
  // occurs twice any more. The order of `texts` does not matter.
  static Tokenizer train(std::span<const std::string> texts, int vocabulary);

  // Adds no special tokens. Their spellings inside `text` stay text.
  std::vector<Token> encode(std::string_view text) const;
  // The parts as one text. Special tokens are found by their spelling only in those that are raw.
  struct Part {
    std::string_view text;
    bool is_raw;
  };
  std::vector<Token> encode_parts(std::span<const Part> parts) const;
  // A pair's sides, less `frame(true)`. Turns stand in the template, or else have a separator between them.
  std::vector<Token> encode_source(const Record& record) const;
  std::vector<Token> encode_answer(std::string_view text) const;
  // Skips special tokens and ids outside the vocabulary. The result is valid UTF-8.
  // WordPiece text loses the spaces around apostrophes, so a later token may take a space from what came
  // before.
  std::string decode(std::span<const Token> tokens, bool joins_apostrophes = true) const;

  int size() const;
  // Throws InputError if the tokenizer has no token that could end a row.
  SpecialTokens special() const;
  // The same, except that a chat template frames pairs in its own way.
  SpecialTokens frame(bool of_pairs) const;
  // Each of these ends a sample. The first is the one that ends an answer.
  std::vector<Token> ends() const;
  // The token for text that the vocabulary cannot spell, or kNoToken.
  Token unknown() const;
  const std::string& json() const;

  // With what `published_json` made, or with the folder's kPublishedFile if it has one.
  Tokenizer with_published(std::string json, const std::string& origin) const;
  Tokenizer with_published_in(const std::string& folder) const;
  void save_published_in(const std::string& folder) const;
  std::string published() const;  // empty without one
  bool has_template() const;
  bool has_template_of(const Tokenizer& other) const;  // or neither has any

 private:
  struct Model;
  struct Published;
  std::shared_ptr<const Model> model_;
  std::shared_ptr<const Published> published_;
};

// The ids in decimal, with a space between two.
std::string format_tokens(std::span<const Token> tokens);

}  // namespace dlm
