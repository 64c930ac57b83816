#pragma once

#include <random>

#include "data/corpus/dataset.h"
#include "tests/catch.h"
#include "tests/scratch_folder.h"

// What the tests of datasets and of shards share.
namespace dlm::small_corpora {

using Tokens = std::vector<Token>;
using Texts = std::vector<std::string>;

// No merges, so a token is a byte and lengths are easy to read.
inline const Tokenizer& bytes() {
  static const Tokenizer tokenizer = Tokenizer::train(Texts{"a"}, 300);
  return tokenizer;
}

// The same with one token as begin, separator and end, as in GPT-2.
inline const Tokenizer& bytes_with_one_special() {
  static const Tokenizer tokenizer = [] {
    std::string json = bytes().json();
    for (const std::string name : {"<|begin|>", "<|separator|>"}) {
      for (size_t at = 0; (at = json.find(name)) != std::string::npos;) json[at + 2] = '_';
    }
    return Tokenizer::parse(json, "one special token");
  }();
  REQUIRE(tokenizer.special().begin == tokenizer.special().end);
  return tokenizer;
}

inline Tokens operator+(Tokens left, const Tokens& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

inline std::vector<Tokens> all_rows(const Corpus& corpus) {
  std::vector<Tokens> rows;
  bool shapes_agree = true;
  for (int64_t row = 0; row < corpus.size(); ++row) {
    const Example example = corpus.at(row);
    const RowShape shape = corpus.shape(row);
    shapes_agree &= shape.prompt >= 1 && shape.target >= 1 &&
                    shape.prompt + shape.target == std::ssize(example.tokens) &&
                    shape.prompt == example.shape.prompt && shape.closed == example.shape.closed;
    rows.push_back(example.tokens);
  }
  REQUIRE(shapes_agree);
  return rows;
}

inline Texts random_words(int count, unsigned seed) {
  std::mt19937 random(seed);
  Texts words(count);
  for (std::string& word : words) {
    for (unsigned length = 1 + random() % 40; length > 0; --length)
      word += static_cast<char>('a' + random() % 26);
  }
  return words;
}

inline std::string as_lines(const Texts& texts) {
  std::string lines;
  for (const std::string& text : texts) lines += text + '\n';
  return lines;
}

struct Files {
  ScratchFolder folder;
  Tokenizer tokenizer = bytes();
  std::string notices;
  Notice notice = [this](const std::string& line) { notices += line + '\n'; };

  DataOptions documents(const Texts& texts) {
    return {.files = {folder.write("documents.txt", as_lines(texts))}, .valid_share = 0};
  }
  DataOptions pairs(const std::string& rows) {
    return {.files = {folder.write("pairs.tsv", "in\tout\tother\n" + rows)},
            .read = {.source = "in", .targets = {"out", "other"}},
            .valid_share = 0};
  }
  Dataset load(const DataOptions& options) { return load_dataset(options, tokenizer, notice); }
};

}  // namespace dlm::small_corpora
