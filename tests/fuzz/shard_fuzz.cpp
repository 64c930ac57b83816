#include "data/corpus/shard.h"
#include "tests/fuzz/fuzz.h"

void dlm::check(std::string_view input) {
  const Shard shard({nullptr, input}, "input");
  std::vector<Token> tokens;
  for (int64_t text = 0; text < shard.texts(); ++text)
    shard.read(shard.start(text), shard.length(text), tokens);
  expect(std::ssize(tokens) == shard.tokens(), "the texts do not make up the shard");
  for (const Token token : tokens)
    expect(token >= 0 && token < shard.vocabulary(), "a token is out of range");
}
