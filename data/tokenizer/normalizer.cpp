#include "data/tokenizer/pipeline.h"

#include <unicode/normalizer2.h>
#include <unicode/uchar.h>

#include <algorithm>
#include <span>
#include <utility>

#include "data/tokenizer/unicode.h"

namespace dlm::tokenizer {
namespace {

// Newer characters stay as they are, whichever version the system's ICU has.
const icu::UnicodeSet& known_characters() {
  static const icu::UnicodeSet known = character_set("[:Any:]", "15.0");
  return known;
}

void normalize(std::u32string& codes, const icu::Normalizer2* (*form)(UErrorCode&)) {
  UErrorCode status = U_ZERO_ERROR;
  const auto text = icu::UnicodeString::fromUTF32(reinterpret_cast<UChar32*>(codes.data()),
                                                  static_cast<int32_t>(codes.size()));
  icu::UnicodeString normal;
  icu::FilteredNormalizer2(*form(status), known_characters()).normalize(text, normal, status);
  codes.resize(normal.countChar32());
  normal.toUTF32(reinterpret_cast<UChar32*>(codes.data()), static_cast<int32_t>(codes.size()), status);
}

void compose(std::u32string& codes) { normalize(codes, icu::Normalizer2::getNFCInstance); }
void decompose(std::u32string& codes) { normalize(codes, icu::Normalizer2::getNFDInstance); }

// A character at a time, as the package does it, so a final sigma is like any other.
void lower_case(std::u32string& codes) {
  for (const auto code : std::exchange(codes, {})) {
    const auto own = static_cast<UChar32>(code);
    codes += known_characters().contains(own) ? static_cast<char32_t>(u_tolower(own)) : code;
    if (code == U'\u0130') codes += U'\u0307';  // the one capital whose lower case is two characters
  }
}

void erase(std::u32string& codes, const icu::UnicodeSet& set) {
  std::erase_if(codes, [&](char32_t code) { return set.contains(static_cast<UChar32>(code)); });
}

void strip_accents(std::u32string& codes) {
  static const icu::UnicodeSet marks = character_set(R"([:M:]-[\x{111c9}])", "9.0", R"(\x{1cf2}\x{1cf3})");
  erase(codes, marks);
}

void strip_bert_accents(std::u32string& codes) {
  static const icu::UnicodeSet marks =
      character_set(R"([:Mn:]-[\x{1885}\x{1886}\x{a9bd}\x{111c9}])", "8.0", R"(\x{1734}\x{1171e})");
  decompose(codes);
  erase(codes, marks);
}

void clean(std::u32string& codes) {
  static const icu::UnicodeSet controls =
      character_set(R"([:Cc:][:Cf:][:Co:]-[\t\n\r])", "8.0", R"(\x{fffd})");
  erase(codes, controls);
  std::ranges::replace_if(
      codes, [](char32_t code) { return u_isUWhiteSpace(static_cast<UChar32>(code)); }, U' ');
}

void space_ideographs(std::u32string& codes) {
  static const icu::UnicodeSet ideographs =
      character_set("", "8.0",
                    R"(\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}\x{20000}-\x{2a6df})"
                    R"(\x{2a700}-\x{2b81f}\x{2b920}-\x{2ceaf}\x{2f800}-\x{2fa1f})");
  const auto is_ideograph = [](char32_t code) {
    return code >= 0x3400 && ideographs.contains(static_cast<UChar32>(code));
  };
  if (std::ranges::none_of(codes, is_ideograph)) return;
  for (const char32_t code : std::exchange(codes, {})) {
    if (is_ideograph(code)) {
      codes.append({U' ', code, U' '});
    } else {
      codes += code;
    }
  }
}

// ICU orders a run of marks in quadratic time, so a long text is taken in pieces. Only a run of over kPiece
// marks is cut.
bool ends_piece(size_t size, char32_t next) {
  constexpr size_t kPiece = 512;
  UErrorCode status = U_ZERO_ERROR;
  return size >= 2 * kPiece || (size >= kPiece && icu::Normalizer2::getNFCInstance(status)->hasBoundaryBefore(
                                                      static_cast<UChar32>(next)));
}

// In the order of Normalizer::Step.
constexpr void (*kSteps[])(std::u32string&) = {compose, decompose,        lower_case,        strip_accents,
                                               clean,   space_ideographs, strip_bert_accents};

}  // namespace

// Printable ASCII can only be lowered, or joined by the marks that follow it, so most text is merely copied.
std::string_view Normalizer::apply(std::string_view text, std::string& storage) const {
  if (steps.empty()) return text;
  const auto is_plain = [](char c) { return c >= ' ' && c <= '~'; };
  const bool lowers = std::ranges::count(steps, kLowercase) > 0;
  std::u32string codes;
  storage.clear();
  while (!text.empty()) {
    size_t plain = std::ranges::find_if_not(text, is_plain) - text.begin();
    if (plain > 0 && plain < text.size()) --plain;
    storage += text.substr(0, plain);
    if (lowers) {
      for (char& c : std::span(storage).last(plain))
        c = static_cast<char>(c + (c >= 'A' && c <= 'Z') * ('a' - 'A'));
    }
    text.remove_prefix(plain);
    for (codes.clear(); !text.empty() && (codes.empty() || !is_plain(text[0]));) {
      const Character next = first_character(text);
      if (ends_piece(codes.size(), next.code)) break;
      codes += next.code;
      text.remove_prefix(next.size);
    }
    for (const Step step : steps) kSteps[step](codes);
    for (const char32_t code : codes) append_character(code, storage);
  }
  return storage;
}

}  // namespace dlm::tokenizer
