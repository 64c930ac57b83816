#pragma once

#include "data/corpus/dataset.h"

// From a user's text to tokens and back, so that a prompt and its continuation join as one text would.
namespace dlm {

struct Prompt {
  std::string text;  // as it was given
  std::vector<Token> tokens;
  bool holds_back_space = false;  // the text's last, which belongs to the next word's token
  int64_t tokens_cut = 0;         // to fit the context
  bool is_answered = false;       // what is written is a text of its own, and does not go on from this one

  // The text that the tokens' continuation follows.
  std::string lead() const { return text.substr(0, text.size() - (holds_back_space ? 1 : 0)); }
};

// For the source of `asked`. A chat model takes it as turns, unless there is none at all.
Prompt make_prompt(Record asked, bool conditional, const DataOptions& options, const Tokenizer& tokenizer,
                   const Notice& notice);

// Exactly the tokens that the text spells, special ones included.
Prompt raw_prompt(std::string text, bool conditional, const DataOptions& options, const Tokenizer& tokenizer);

// Each `marker` in the text is a gap, which takes the space before it.
Prompt prompt_with_gaps(std::string text, const std::string& marker, const Tokenizer& tokenizer);

// The tokens of a prompt that a sample goes on from: none after a separator, a gap or half a character.
std::span<const Token> continued(std::span<const Token> prompt, const Tokenizer& tokenizer);

// What `whole` adds to `lead`, which may have lost spaces to it.
std::string text_after(std::string_view lead, std::string_view whole);

// A sample's text, as it is spelt after its prompt's tokens.
std::string decode_after(std::span<const Token> prompt, std::span<const Token> sample,
                         const Tokenizer& tokenizer);

}  // namespace dlm
