#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// How each metric divides text into words. The quirks are those of the standard packages, and scores
// are comparable only because they are kept.
namespace dlm {

std::u32string code_points(std::string_view text);

// The standard packages see no words, or too few, in most scripts.
struct Letters {
  int64_t latin = 0, other = 0;
  int64_t unspaced = 0;  // of the others: Chinese, Japanese, Thai and their like

  void count(std::string_view text);
};

// mteval-v13a, sacrebleu's default: case is kept, and punctuation is split off except inside numbers. With
// `any_script`, each character of an unspaced script is a word too.
std::vector<std::string> bleu_words(std::string_view text, bool any_script);

// As rouge-score: lower-case runs of ASCII letters and digits, those longer than three optionally stemmed.
// With `any_script`, the letters of other scripts than Latin count too, and each unspaced one is a word.
std::vector<std::string> rouge_words(std::string_view text, bool stem, bool any_script);

// Porter's algorithm (1980) with NLTK's amendments, for a lower-case word of three letters or more.
std::string porter_stem(std::string word);

}  // namespace dlm
