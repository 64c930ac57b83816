#include "data/embeddings/token_names.h"

#include <algorithm>

#include "engine/error.h"

namespace dlm {

std::string token_name(Token token, const Tokenizer& tokenizer) {
  const SpecialTokens special = tokenizer.special();
  if (token == special.end) return "<end>";
  if (token == special.begin) return "<begin>";
  if (token == special.separator) return "<separator>";
  const std::string text = tokenizer.decode(std::span(&token, 1));
  return text.empty() ? concat("<", token, ">") : text;
}

int64_t row_of(const std::string& word, const Embeddings& embeddings) {
  const auto& [tokenizer, table] = embeddings;
  const auto find = [&embeddings](const std::string& text) {
    const std::vector<Token>& tokens = embeddings.table.tokens;
    return std::ranges::find_if(
               tokens, [&](Token token) { return token_name(token, embeddings.tokenizer) == text; }) -
           tokens.begin();
  };
  for (const std::string& text : {" " + word, word}) {
    if (const int64_t row = find(text); row < table.rows()) return row;
  }
  // It may be spelt otherwise, as in lower case. The unknown token would stand for the doubled word too.
  const std::vector<Token> tokens = tokenizer.encode(" " + word);
  if (tokens.size() == 1 && tokens != tokenizer.encode(" " + word + word)) {
    const auto found = std::ranges::find(table.tokens, tokens[0]);
    if (found != table.tokens.end()) return found - table.tokens.begin();
  }
  std::string pieces;
  for (const Token token : tokens) pieces += concat(" \"", token_name(token, tokenizer), "\"");
  throw InputError(concat("--neighbours ", word, ": the table has no such row",
                          tokens.size() > 1 ? "; the tokenizer reads it as" + pieces : ""));
}

}  // namespace dlm
