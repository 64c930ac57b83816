#pragma once

#include <string>
#include <string_view>
#include <vector>

// How each metric divides text into words. The quirks are those of the standard packages, and scores
// are comparable only because they are kept.
namespace dlm {

std::u32string code_points(std::string_view text);

// mteval-v13a, sacrebleu's default: case is kept, and punctuation is split off except inside numbers.
std::vector<std::string> bleu_words(std::string_view text);

// As rouge-score: lower-case runs of ASCII letters and digits, those longer than three optionally stemmed.
std::vector<std::string> rouge_words(std::string_view text, bool stem);

// Porter's algorithm (1980) with NLTK's amendments, for a lower-case word of three letters or more.
std::string porter_stem(std::string word);

}  // namespace dlm
