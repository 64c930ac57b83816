#include "sample/prompt.h"

#include "data/readers/text_stream.h"

namespace dlm {

// White space divides into tokens by what follows it: a space joins the next word, and a run of line feeds
// gives up its last. So other white space is encoded before a letter, whose token is then dropped.
Prompt make_prompt(std::string text, bool conditional, const DataOptions& options, const Tokenizer& tokenizer,
                   const Notice& notice) {
  Prompt prompt{.text = std::move(text)};
  prompt.holds_back_space = !conditional && prompt.text.ends_with(' ');
  const bool is_open = !conditional && (prompt.text.ends_with('\n') || prompt.text.ends_with('\t'));
  const std::string encoded =
      conditional ? std::string(field_text(prompt.text)) : prompt.lead() + (is_open ? "a" : "");
  prompt.tokens = encode_prompt(encoded, conditional, options, tokenizer, notice);
  prompt.tokens_cut =
      std::ssize(tokenizer.encode(encoded)) + (conditional ? 2 : 1) - std::ssize(prompt.tokens);
  if (is_open && prompt.tokens.size() > 1) prompt.tokens.pop_back();
  return prompt;
}

// Half a character decodes as U+FFFD, which a sample that completed it would take back.
std::span<const Token> continued(std::span<const Token> prompt, const Tokenizer& tokenizer) {
  const bool starts_anew =
      prompt.back() == tokenizer.special().separator || tokenizer.decode(prompt).ends_with("\xef\xbf\xbd");
  return starts_anew ? std::span<const Token>() : prompt;
}

std::string decode_after(std::span<const Token> prompt, std::span<const Token> sample,
                         const Tokenizer& tokenizer) {
  const std::span<const Token> lead = continued(prompt, tokenizer);
  std::vector<Token> whole(lead.begin(), lead.end());
  whole.insert(whole.end(), sample.begin(), sample.end());
  return tokenizer.decode(whole).substr(tokenizer.decode(lead).size());
}

}  // namespace dlm
