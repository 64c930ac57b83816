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

// What Unicode 16 added, and for the digits also later versions.
constexpr const char* kNewLetters =
    R"(\x{1c89}\x{1c8a}\x{a7cb}-\x{a7cd}\x{a7da}-\x{a7dc}\x{105c0}-\x{105f3}\x{10d4a}-\x{10d65})"
    R"(\x{10d6f}-\x{10d85}\x{10ec2}-\x{10ec4}\x{11380}-\x{11389}\x{1138b}\x{1138e}\x{11390}-\x{113b5})"
    R"(\x{113b7}\x{113d1}\x{113d3}\x{11bc0}-\x{11be0}\x{13460}-\x{143fa}\x{16100}-\x{1611d})"
    R"(\x{16d40}-\x{16d6c}\x{18cff}\x{1e5d0}-\x{1e5ed}\x{1e5f0}\x{2ebf0}-\x{2ee5d})";
constexpr const char* kNewNumbers =
    R"(\x{10d40}-\x{10d49}\x{116d0}-\x{116e3}\x{11bf0}-\x{11bf9}\x{16130}-\x{16139}\x{16d70}-\x{16d79})"
    R"(\x{1ccf0}-\x{1ccf9}\x{1e5f1}-\x{1e5fa})";
constexpr const char* kNewDigits =
    R"(\x{11de0}-\x{11de9}\x{1246f}\x{12475}-\x{1247f}\x{12550}-\x{12686}\x{16ff4}-\x{16ff6})";
constexpr const char* kNewMarks =
    R"(\x{897}\x{10d69}-\x{10d6d}\x{10efc}\x{113b8}-\x{113c0}\x{113c2}\x{113c5}\x{113c7}-\x{113ca})"
    R"(\x{113cc}-\x{113d2}\x{113e1}\x{113e2}\x{11f5a}\x{1611e}-\x{1612f}\x{1e5ee}\x{1e5ef})";
constexpr const char* kNewPunctuation = R"(\x{1b4e}\x{1b4f}\x{1b7f}\x{10d6e}\x{113d4}\x{113d5}\x{113d7})"
                                        R"(\x{113d8}\x{11be1}\x{16d6d}-\x{16d6f}\x{1e5ff})";

// A character class for PCRE2, which tries its ranges in order: the large and early ones are the likeliest.
std::string class_of(const icu::UnicodeSet& set) {
  std::vector<std::pair<UChar32, UChar32>> all(set.getRangeCount());
  for (int i = 0; i < set.getRangeCount(); ++i) all[i] = {set.getRangeStart(i), set.getRangeEnd(i)};
  std::ranges::stable_sort(all, {}, [](auto range) { return (range.first + 1.0) / (range.second + 2.0); });
  std::string listed;
  for (const auto& [first, last] : all) listed += fmt::format(R"(\x{{{:x}}}-\x{{{:x}}})", first, last);
  return "[" + listed + "]";
}

std::string class_of(std::string_view known, std::string_view newer = "") {
  return class_of(character_set(known, "15.0", newer));
}

std::string class_without(std::string_view known, std::string_view newer = "") {
  return class_of(
      icu::UnicodeSet(0, 0x10ffff).remove(0xd800, 0xdfff).removeAll(character_set(known, "15.0", newer)));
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
  return {class_of("[:N:]", concat(kNewNumbers, kNewDigits)) + (rule == WordRule::kSingly ? "" : "+"), true};
}

Splitter splitter_of(WordRule::Pattern pattern) {
  const std::string space = "[:White_Space:]";
  if (pattern == WordRule::kWhitespaceSplit) return {class_without(space) + "+", false};
  if (pattern == WordRule::kWhitespace) {
    const std::string word = "[:Alphabetic:][:M:][:Nd:][:Pc:][:Join_Control:]",
                      newer = concat(kNewLetters, kNewNumbers, kNewMarks);
    return {concat(class_of(word, newer), "+|", class_without(word + space, newer), "+"), false};
  }
  if (pattern == WordRule::kBert) {
    const std::string marks = "[:P:][[:ASCII:]&[:S:]]";
    return {concat(class_without(marks + space, kNewPunctuation), "+|", class_of(marks, kNewPunctuation)),
            false};
  }
  // kGpt2Pattern, kQwenPattern and kLlamaPattern, with their classes spelt out.
  const char* words =
      pattern == WordRule::kGpt2
          ? R"('s|'t|'re|'ve|'m|'ll|'d| ?{L}+| ?{N}+| ?{other}+|{s}+(?!{S})|{s}+)"
          : R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|{before}?{L}+|{N}{run}| ?{other}+[\r\n]*|{s}*[\r\n]+|{s}+(?!{S})|{s}+)";
  const std::string newer = concat(kNewLetters, kNewNumbers);
  return {fmt::format(fmt::runtime(words), fmt::arg("L", class_of("[:L:]", kNewLetters)),
                      fmt::arg("N", class_of("[:N:]", kNewNumbers)),
                      fmt::arg("run", pattern == WordRule::kLlama ? "{1,3}" : ""),
                      fmt::arg("s", class_of(space)), fmt::arg("S", class_without(space)),
                      fmt::arg("other", class_without("[:L:][:N:]" + space, newer)),
                      fmt::arg("before", class_without(R"([:L:][:N:][\r\n])", newer))),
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
