#include "data/tokenizer/pipeline.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/format.h>
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "data/tokenizer/unicode.h"

namespace dlm::tokenizer {
namespace {

// A character class for PCRE2, which tries its ranges in order: the large and early ones are the likeliest.
std::string class_of(const icu::UnicodeSet& set) {
  std::vector<std::pair<UChar32, UChar32>> all(set.getRangeCount());
  for (int i = 0; i < set.getRangeCount(); ++i) all[i] = {set.getRangeStart(i), set.getRangeEnd(i)};
  std::ranges::stable_sort(all, {}, [](auto range) { return (range.first + 1.0) / (range.second + 2.0); });
  std::string listed;
  for (const auto& [first, last] : all) listed += fmt::format(R"(\x{{{:x}}}-\x{{{:x}}})", first, last);
  return "[" + listed + "]";
}

std::string class_of(std::string_view known) { return class_of(character_set(known, "15.0")); }

std::string class_without(std::string_view known) {
  return class_of(
      icu::UnicodeSet(0, 0x10ffff).remove(0xd800, 0xdfff).removeAll(character_set(known, "15.0")));
}

class Splitter {
 public:
  // Each match is a word, and with `keeps_gaps` so is what lies between two.
  Splitter(const std::string& pattern, bool keeps_gaps) : keeps_gaps_(keeps_gaps) {
    int error = 0;
    size_t offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                              PCRE2_UTF | PCRE2_MATCH_INVALID_UTF, &error, &offset, nullptr));
    expect(code_ != nullptr, "PCRE2 cannot compile a tokenizer's pattern: error ", error);
    pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
  }

  template <class Take>
  void split(std::string_view text, const Take& take) const {
    thread_local const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
        pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    const size_t* found = pcre2_get_ovector_pointer(match.get());
    for (size_t done = 0; done < text.size();) {
      const int status = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                                     done, 0, match.get(), nullptr);
      if (status < PCRE2_ERROR_NOMATCH)
        throw InputError(concat("cannot cut a text into words: PCRE2 error ", status));
      const size_t start = status < 0 ? text.size() : found[0], end = status < 0 ? text.size() : found[1];
      if (keeps_gaps_ && start > done) take(text.substr(done, start - done));
      if (end > start) take(text.substr(start, end - start));
      done = end;
    }
  }

 private:
  std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code_{nullptr, pcre2_code_free};
  bool keeps_gaps_;
};

Splitter splitter_of(WordRule::Digits rule) {
  return {class_of("[:N:]") + (rule == WordRule::kSingly ? "" : "+"), true};
}

Splitter splitter_of(WordRule::Pattern pattern) {
  const std::string space = "[:White_Space:]";
  if (pattern == WordRule::kWhitespaceSplit) return {class_without(space) + "+", false};
  if (pattern == WordRule::kWhitespace) {
    const std::string word = "[:Alphabetic:][:M:][:Nd:][:Pc:][:Join_Control:]";
    return {concat(class_of(word), "+|", class_without(word + space), "+"), false};
  }
  if (pattern == WordRule::kBert) {
    const std::string marks = "[:P:][[:ASCII:]&[:S:]]";
    return {concat(class_without(marks + space), "+|", class_of(marks)), false};
  }
  // kGpt2Pattern, kQwenPattern and kLlamaPattern, with their classes spelt out.
  const char* words =
      pattern == WordRule::kGpt2
          ? R"('s|'t|'re|'ve|'m|'ll|'d| ?{L}+| ?{N}+| ?{other}+|{s}+(?!{S})|{s}+)"
          : R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|{before}?{L}+|{N}{run}| ?{other}+[\r\n]*|{s}*[\r\n]+|{s}+(?!{S})|{s}+)";
  return {
      fmt::format(fmt::runtime(words), fmt::arg("L", class_of("[:L:]")), fmt::arg("N", class_of("[:N:]")),
                  fmt::arg("run", pattern == WordRule::kLlama ? "{1,3}" : ""), fmt::arg("s", class_of(space)),
                  fmt::arg("S", class_without(space)), fmt::arg("other", class_without("[:L:][:N:]" + space)),
                  fmt::arg("before", class_without(R"([:L:][:N:][\r\n])"))),
      true};
}

// Compiled when it is first needed.
template <auto kRule>
const Splitter& compiled() {
  static const Splitter splitter = splitter_of(kRule);
  return splitter;
}

}  // namespace

void for_each_word(std::string_view text, WordRule rule, const std::function<void(std::string_view)>& take) {
  static constexpr std::array kPatterns = {
      compiled<WordRule::kGpt2>, compiled<WordRule::kQwen>,       compiled<WordRule::kLlama>,
      compiled<WordRule::kBert>, compiled<WordRule::kWhitespace>, compiled<WordRule::kWhitespaceSplit>};
  const auto divide = [&](std::string_view part) {
    if (rule.pattern == WordRule::kWhole) return take(part);
    kPatterns[rule.pattern - WordRule::kGpt2]().split(part, take);
  };
  if (rule.digits == WordRule::kKept) return divide(text);
  (rule.digits == WordRule::kSingly ? compiled<WordRule::kSingly>() : compiled<WordRule::kInRuns>())
      .split(text, divide);
}

}  // namespace dlm::tokenizer
