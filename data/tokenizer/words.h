#pragma once

#include <functional>
#include <string_view>

// Pre-tokenisation: cutting text into the words that no token crosses.
namespace dlm::tokenizer {

constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwenPattern = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                          R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// Digits are cut out first, and the pattern then divides each part.
struct WordRule {
  enum Digits { kKept, kSingly, kInRuns } digits = kKept;
  enum Pattern { kWhole, kGpt2, kQwen, kBert, kWhitespace, kWhitespaceSplit } pattern = kWhole;
};

constexpr WordRule kTrainedWords{WordRule::kSingly, WordRule::kGpt2};

void for_each_word(std::string_view text, WordRule rule, const std::function<void(std::string_view)>& take);

// `text` is not empty.
bool ends_in_space(std::string_view text);

// Every pattern starts a word at a blank that follows no other white space. The stretches between those
// places, such as " said,", recur so often that each needs the pattern only once.
template <class Take>
void for_each_stretch(std::string_view text, WordRule rule, Take take) {
  constexpr size_t kBlock = 512;
  size_t start = 0;
  for (size_t i = 1; rule.pattern != WordRule::kWhole && i < text.size();) {
    size_t blanks[kBlock], count = 0;
    for (const size_t end = std::min(i + kBlock, text.size()); i < end; ++i) {
      blanks[count] = i;
      count += text[i] == ' ';  // without a branch, which would be mispredicted at every word
    }
    for (size_t k = 0; k < count; ++k) {
      const std::string_view stretch(&text[start], blanks[k] - start);
      if (static_cast<signed char>(stretch.back()) <= ' ' && ends_in_space(stretch)) continue;
      take(stretch);
      start = blanks[k];
    }
  }
  if (start < text.size()) take(text.substr(start));
}

}  // namespace dlm::tokenizer
