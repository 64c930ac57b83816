#include <algorithm>

#include "data/tokenizer/tokenizer.h"
#include "data/tokenizer/unicode.h"
#include "tests/fuzz/fuzz.h"

// A tokenizer.json, then after a zero byte the text to encode.
void dlm::check(std::string_view input) {
  const size_t cut = std::min(input.find('\0'), input.size());
  const Tokenizer tokenizer = Tokenizer::parse(input.substr(0, cut), "input");
  const std::vector<Token> tokens = tokenizer.encode(concat("ab abb É<x>1 中\u0301", input.substr(cut)));
  for (const Token token : tokens) expect(token >= 0 && token < tokenizer.size(), "a token is out of range");
  const std::string text = tokenizer.decode(tokens);
  expect(text == tokenizer::valid_utf8(text), "decoding gave broken UTF-8");
  const SpecialTokens special = tokenizer.special();
  expect(std::max({special.begin, special.separator, special.end}) < tokenizer.size(),
         "a special token is out of range");
}
