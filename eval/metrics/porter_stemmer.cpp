// M. F. Porter, "An algorithm for suffix stripping", 1980, whose step numbers are used here.
// Lines marked NLTK are where that library, and so rouge-score, departs from the paper.
#include <span>

#include "eval/metrics/metric_words.h"

namespace dlm {
namespace {

struct Rewrite {
  std::string_view from, to;
};

constexpr Rewrite kIrregularWords[] = {  // NLTK
    {"skies", "sky"},       {"dying", "die"},        {"lying", "lie"},       {"tying", "tie"},
    {"news", "news"},       {"innings", "inning"},   {"inning", "inning"},   {"outings", "outing"},
    {"outing", "outing"},   {"cannings", "canning"}, {"canning", "canning"}, {"howe", "howe"},
    {"proceed", "proceed"}, {"exceed", "exceed"},    {"succeed", "succeed"}, {"sky", "sky"}};
constexpr Rewrite kStep1a[] = {{"sses", "ss"}, {"ies", "i"}, {"ss", "ss"}, {"s", ""}};
constexpr Rewrite kStep2[] = {{"ational", "ate"}, {"tional", "tion"}, {"enci", "ence"},   {"anci", "ance"},
                              {"izer", "ize"},    {"bli", "ble"},     {"alli", "al"},     {"entli", "ent"},
                              {"eli", "e"},       {"ousli", "ous"},   {"ization", "ize"}, {"ation", "ate"},
                              {"ator", "ate"},    {"alism", "al"},    {"iveness", "ive"}, {"fulness", "ful"},
                              {"ousness", "ous"}, {"aliti", "al"},    {"iviti", "ive"},   {"biliti", "ble"},
                              {"fulli", "ful"}};
constexpr Rewrite kStep3[] = {{"icate", "ic"}, {"ative", ""}, {"alize", "al"}, {"iciti", "ic"},
                              {"ical", "ic"},  {"ful", ""},   {"ness", ""}};
constexpr Rewrite kStep4[] = {{"al"},   {"ance"}, {"ence"},  {"er"},   {"ic"},  {"able"},
                              {"ible"}, {"ant"},  {"ement"}, {"ment"}, {"ent"}, {"ou"},
                              {"ism"},  {"ate"},  {"iti"},   {"ous"},  {"ive"}, {"ize"}};

// 'v' for each vowel and 'c' for each consonant. A y is a vowel after a consonant.
std::string shape(std::string_view word) {
  std::string kinds;
  for (const char letter : word) {
    const bool vowel = std::string_view("aeiou").find(letter) != std::string::npos ||
                       (letter == 'y' && kinds.ends_with('c'));
    kinds += vowel ? 'v' : 'c';
  }
  return kinds;
}

// Porter's m: how often a consonant follows a vowel.
int measure(std::string_view stem) {
  const std::string kinds = shape(stem);
  int count = 0;
  for (size_t i = 1; i < kinds.size(); ++i) count += kinds[i - 1] == 'v' && kinds[i] == 'c';
  return count;
}

// Porter's *o, as in "hop". NLTK adds the two-letter stems.
bool ends_in_short_syllable(std::string_view stem) {
  const std::string kinds = shape(stem);
  return kinds == "vc" ||
         (kinds.ends_with("cvc") && stem.back() != 'w' && stem.back() != 'x' && stem.back() != 'y');
}

std::string_view without_last(std::string_view word, size_t count) {
  return word.substr(0, word.size() - count);
}

// Only the first rule whose suffix matches is tried.
void rewrite_suffix(std::string& word, std::span<const Rewrite> rules, int least_measure) {
  for (const auto& [from, to] : rules) {
    if (!word.ends_with(from)) continue;
    if (measure(without_last(word, from.size())) >= least_measure) {
      word.replace(word.size() - from.size(), from.size(), to);
    }
    return;
  }
}

void step_1b(std::string& word) {
  if (word.ends_with("ied")) {  // NLTK
    word.resize(word.size() == 4 ? 3 : word.size() - 2);
    return;
  }
  if (word.ends_with("eed")) {
    if (measure(without_last(word, 3)) > 0) word.pop_back();
    return;
  }
  const size_t suffix = word.ends_with("ed") ? 2 : word.ends_with("ing") ? 3 : 0;
  const std::string kinds = shape(without_last(word, suffix));
  if (suffix == 0 || kinds.find('v') == std::string::npos) return;
  word.resize(kinds.size());
  const char last = word.back();
  if (word.size() > 1 && last == word[word.size() - 2] && kinds.back() == 'c') {
    if (last != 'l' && last != 's' && last != 'z') word.pop_back();
  } else if (word.ends_with("at") || word.ends_with("bl") || word.ends_with("iz") ||
             (measure(word) == 1 && ends_in_short_syllable(word))) {
    word += 'e';
  }
}

void step_5(std::string& word) {
  if (word.ends_with('e')) {
    const std::string_view stem = without_last(word, 1);
    if (measure(stem) > 1 || (measure(stem) == 1 && !ends_in_short_syllable(stem))) word.pop_back();
  }
  if (word.ends_with("ll") && measure(word) > 1) word.pop_back();
}

}  // namespace

std::string porter_stem(std::string word) {
  for (const auto& [from, to] : kIrregularWords) {
    if (word == from) return std::string(to);
  }
  if (word.size() == 4 && word.ends_with("ies")) {  // NLTK
    word.pop_back();
  } else {
    rewrite_suffix(word, kStep1a, 0);
  }
  step_1b(word);
  if (word.size() > 2 && word.back() == 'y' && shape(word).ends_with("cv")) word.back() = 'i';  // 1c, as NLTK

  if (word.ends_with("alli") && measure(without_last(word, 4)) > 0) word.resize(word.size() - 2);  // NLTK
  if (word.ends_with("logi") && measure(without_last(word, 3)) > 0) word.pop_back();               // NLTK
  rewrite_suffix(word, kStep2, 1);
  rewrite_suffix(word, kStep3, 1);

  if (word.ends_with("sion") || word.ends_with("tion")) {
    if (measure(without_last(word, 3)) > 1) word.resize(word.size() - 3);
  } else {
    rewrite_suffix(word, kStep4, 2);
  }
  step_5(word);
  return word;
}

}  // namespace dlm
