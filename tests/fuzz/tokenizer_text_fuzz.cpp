#include "data/tokenizer/bpe.h"
#include "data/tokenizer/pipeline.h"
#include "data/tokenizer/tokenizer.h"
#include "data/tokenizer/unicode.h"
#include "tests/fuzz/fuzz.h"

// Any bytes, valid UTF-8 or not, through each stage that sees users' text.
void dlm::check(std::string_view input) {
  using namespace tokenizer;
  static const Tokenizer trained =
      Tokenizer::train(std::vector<std::string>(2, "the theme  aaaaa, été!\n\n"), 300);
  const std::string valid = valid_utf8(input);
  expect(trained.decode(trained.encode(input)) == valid, "the text does not come back");

  for (const auto& [left, right] : train_merges(std::vector{std::string(input)}, 20)) {
    expect(input.find(left + right) != std::string_view::npos, "a learned token is not in the text");
  }

  std::string joined, once, twice;
  for_each_word(input, {.pattern = WordRule::kQwen}, [&](std::string_view word) { joined += word; });
  expect(joined == input, "the words do not make up the text");

  const Normalizer nfc{{Normalizer::kNfc}}, bert{{Normalizer::kBertClean, Normalizer::kBertSpaceIdeographs,
                                                  Normalizer::kBertStripAccents, Normalizer::kLowercase}};
  const std::string_view composed = nfc.apply(valid, once);
  expect(nfc.apply(composed, twice) == composed, "NFC is not settled");
  for_each_word(bert.apply(input, once), {.pattern = WordRule::kBert}, [](std::string_view word) {
    expect(word.find(' ') == std::string_view::npos, "a word holds a space");
  });
}
