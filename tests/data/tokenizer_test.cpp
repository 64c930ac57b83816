#include "data/tokenizer/tokenizer.h"

#include <algorithm>
#include <map>
#include <random>
#include <thread>

#include "data/tokenizer/pipeline.h"
#include "engine/error.h"
#include "tests/catch.h"

// tests/cli/tokenize_test.py compares ids with the `tokenizers` package. Here is what it cannot see.
namespace dlm {
namespace {

using Texts = std::vector<std::string>;
using Tokens = std::vector<Token>;
constexpr Token kFirstMerge = 259;

Texts random_texts(int count, size_t longest, const Texts& parts) {
  std::mt19937 generator(1);
  Texts texts(count);
  for (std::string& text : texts) {
    for (size_t n = 1 + generator() % longest; n > 0; --n) text += parts[generator() % parts.size()];
  }
  return texts;
}

// BPE as it is defined: count all pairs afresh, then join the commonest everywhere.
Texts plainly_trained_tokens(const Texts& words) {
  std::vector<std::vector<int>> rows;
  for (const std::string& word : words) rows.emplace_back(word.begin(), word.end());
  Texts tokens;
  for (int byte = 0; byte < 256; ++byte) tokens.emplace_back(1, static_cast<char>(byte));
  while (true) {
    std::map<std::pair<int, int>, int> counts;
    for (const auto& row : rows) {
      for (size_t i = 1; i < row.size(); ++i) ++counts[{row[i - 1], row[i]}];
    }
    const auto best =
        std::max_element(counts.begin(), counts.end(), [](auto& a, auto& b) { return a.second < b.second; });
    if (best == counts.end() || best->second < 2) return {tokens.begin() + 256, tokens.end()};
    for (auto& row : rows) {
      for (size_t i = 1; i < row.size(); ++i) {
        if (std::pair(row[i - 1], row[i]) != best->first) continue;
        row[i - 1] = static_cast<int>(tokens.size());
        row.erase(row.begin() + i);
      }
    }
    tokens.push_back(tokens[best->first.first] + tokens[best->first.second]);
  }
}

// Ids 0 and 1 are "?" and "a"; the special tokens follow.
Tokenizer word_piece_with(const Texts& specials, const std::string& post_processor = "null") {
  std::string added;
  for (size_t i = 0; i < specials.size(); ++i) {
    added +=
        concat(i > 0 ? "," : "", R"({"special":true,"id":)", i + 2, R"(,"content":")", specials[i], "\"}");
  }
  return Tokenizer::parse(concat(R"({"model":{"type":"WordPiece","unk_token":"?","vocab":{"?":0,"a":1}},)",
                                 R"("added_tokens":[)", added, R"(],"post_processor":)", post_processor, "}"),
                          "t.json");
}

Tokens frame_of(const Tokenizer& tokenizer) {
  const SpecialTokens special = Tokenizer::parse(tokenizer.json(), "copy").special();
  return {special.begin, special.separator, special.end};
}

TEST_CASE("the trainer learns the merges that plain counting does, until they run out") {
  const Texts words = random_texts(300, 12, {"a", "a", "a", "b", "c"});
  const Tokenizer tokenizer = Tokenizer::train(words, 5000);
  Texts learned;
  for (Token token = kFirstMerge; token < tokenizer.size(); ++token)
    learned.push_back(tokenizer.decode({&token, 1}));
  CHECK(learned.size() > 50);
  CHECK(learned == plainly_trained_tokens(words));
}

TEST_CASE("a trained tokenizer has the size asked for, whatever the order of the texts") {
  Texts texts = random_texts(100, 40, {"a", "b", " ", "\"", "\\", "é", "\n", "12"});
  const Tokenizer tokenizer = Tokenizer::train(texts, 280);
  std::reverse(texts.begin(), texts.end());
  CHECK(tokenizer.size() == 280);
  CHECK(tokenizer.json() == Tokenizer::train(texts, 280).json());
  CHECK(tokenizer.encode("1212").size() == 4);
  CHECK(Tokenizer::train({}, 280).size() == kFirstMerge);
  CHECK_THROWS_WITH(Tokenizer::train(texts, 258), Mentions("at least 259"));
}

TEST_CASE("special spellings stay text, and special tokens decode to nothing") {
  const Texts texts(5, "<|begin|>a<|separator|>b<|end|>");
  const Tokenizer tokenizer = Tokenizer::train(texts, 400);
  Tokens tokens = tokenizer.encode(texts[0]);
  CHECK(frame_of(tokenizer) == Tokens{0, 1, 2});
  CHECK(*std::min_element(tokens.begin(), tokens.end()) > 2);
  tokens.insert(tokens.begin() + 1, {0, 1, 2, -1, tokenizer.size()});
  CHECK(tokenizer.decode(tokens) == texts[0]);
}

TEST_CASE("broken UTF-8 decodes as the Unicode standard advises") {
  const Tokenizer tokenizer = Tokenizer::train({}, 259);
  CHECK(tokenizer.decode(tokenizer.encode("x\xf1\x80\x80\xe1\x80\xc2y\x80z\xed\xa0\x80")) ==
        "x\ufffd\ufffd\ufffdy\ufffdz\ufffd\ufffd\ufffd");
}

TEST_CASE("each family gets its own framing tokens") {
  CHECK(frame_of(word_piece_with({"[PAD]", "[CLS]", "[SEP]"})) == Tokens{3, 4, 4});
  CHECK(frame_of(word_piece_with({"<|im_start|>", "<|endoftext|>"})) == Tokens{3, 3, 3});
  CHECK(frame_of(word_piece_with(
            {"B", "E"}, R"({"type":"RobertaProcessing","cls":["B",2],"sep":["E",3]})")) == Tokens{2, 3, 3});
  CHECK(frame_of(word_piece_with(
            {"E", "B"}, R"({"type":"TemplateProcessing","single":[{"ids":[3]},{"seq":"A"},{"ids":[2]}]})")) ==
        Tokens{3, 2, 2});
  CHECK(frame_of(word_piece_with({"E"}, R"({"type":"TemplateProcessing","special_tokens":{"E":{"ids":[2]}},
      "single":[{"Sequence":{"id":"A"}},{"SpecialToken":{"id":"E"}}]})")) == Tokens{2, 2, 2});
  CHECK(word_piece_with({}).encode("a") == Tokens{1});
  CHECK_THROWS_WITH(word_piece_with({}).special(), Mentions("t.json: no special token"));
}

TEST_CASE("threads and tokenizers do not see each other's cached words") {
  const Texts texts = random_texts(20, 200, {"a", "b", "c", " "});
  const Tokenizer merged = Tokenizer::train(texts, 300), plain = Tokenizer::train({}, 259);
  std::vector<int> right(3);
  std::vector<std::thread> threads;
  threads.reserve(right.size());
  for (int& count : right) {
    threads.emplace_back([&, tally = &count] {
      for (const std::string& text : texts) {
        *tally += merged.decode(merged.encode(text)) == text && plain.encode(text).size() == text.size();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(right == std::vector<int>(3, 20));
}

TEST_CASE("a word of a million letters is encoded whole") {
  const Texts texts{std::string(1'000'000, 'a')};
  const Tokenizer tokenizer = Tokenizer::train(texts, 262);
  CHECK(tokenizer.encode(texts[0]) == Tokens(125'000, 261));
}

TEST_CASE("a text's stretches have the words that the whole text has") {
  using tokenizer::WordRule;
  const WordRule rule{GENERATE(WordRule::kKept, WordRule::kSingly, WordRule::kInRuns),
                      GENERATE(WordRule::kGpt2, WordRule::kQwen, WordRule::kBert, WordRule::kWhitespace,
                               WordRule::kWhitespaceSplit)};
  const Texts parts = {" ", " ", " ",  "    ", "\n",  "\n", "\r", "\t", "'", "'",
                       "s", "S", "ll", "re",   "abc", "1",  "_",  "!",  "é", "\u3000"};
  for (const std::string& text : random_texts(200, 400, parts)) {
    std::vector<std::string_view> whole, by_stretch;
    for_each_word(text, rule, [&](std::string_view word) { whole.push_back(word); });
    for_each_stretch(text, rule, [&](std::span<const std::string_view> stretches) {
      for (const std::string_view stretch : stretches)
        for_each_word(stretch, rule, [&](std::string_view word) { by_stretch.push_back(word); });
    });
    INFO(text);
    REQUIRE(by_stretch == whole);
  }
}

TEST_CASE("a file that is no tokenizer is refused with the place and the cause") {
  const auto parse = [](const std::string& json) { return Tokenizer::parse(json, "t.json"); };
  CHECK_THROWS_AS(parse(""), InputError);
  CHECK_THROWS_WITH(parse("{}"), "t.json: not a tokenizer.json: it has no model");
  CHECK_THROWS_WITH(parse(R"({"model": x})"), "t.json: byte 10: not valid JSON");
  CHECK_THROWS_WITH(parse(std::string(100'000, '[')), "t.json: nested more than 16 deep");
  CHECK_THROWS_WITH(parse(R"({"model": {"type": 1}})"), "t.json: model.type: must be a string");
}

}  // namespace
}  // namespace dlm
