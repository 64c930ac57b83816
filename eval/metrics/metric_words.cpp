#include "eval/metrics/metric_words.h"

#include <unicode/uchar.h>
#include <unicode/uscript.h>

#include <algorithm>
#include <cctype>

#include "data/tokenizer/unicode.h"

namespace dlm {
namespace {

using Text = std::u32string;

bool is_digit(char32_t c) { return c >= '0' && c <= '9'; }
bool is_stop(char32_t c) { return c == '.' || c == ','; }

// Python's str.isspace, which unlike Unicode's White_Space counts the four ASCII separators.
bool is_space(char32_t c) {
  if (c >= ' ' && c <= '~') return c == ' ';
  const UCharDirection direction = u_charDirection(static_cast<UChar32>(c));
  return u_charType(static_cast<UChar32>(c)) == U_SPACE_SEPARATOR || direction == U_WHITE_SPACE_NEUTRAL ||
         direction == U_BLOCK_SEPARATOR || direction == U_SEGMENT_SEPARATOR;
}

enum class Script { kNone, kLatin, kSpaced, kUnspaced };

// Of a letter, a digit or a vowel sign. What all scripts share, such as 0 to 9, has none.
Script script_of(char32_t c) {
  const auto code = static_cast<UChar32>(c);
  if ((U_GET_GC_MASK(code) & (U_GC_L_MASK | U_GC_M_MASK | U_GC_ND_MASK)) == 0) return Script::kNone;
  UErrorCode status = U_ZERO_ERROR;
  const UScriptCode script = uscript_getScript(code, &status);
  if (script == USCRIPT_LATIN) return Script::kLatin;
  const bool is_shared = script == USCRIPT_COMMON || script == USCRIPT_INHERITED;
  // Such a character may still belong to a few other scripts alone, as Arabic's vowel signs do.
  if (is_shared && (c < 0x370 || uscript_hasScript(code, script) != 0)) return Script::kNone;
  const int breaks = u_getIntPropertyValue(code, UCHAR_LINE_BREAK);
  return breaks == U_LB_IDEOGRAPHIC || breaks == U_LB_CONDITIONAL_JAPANESE_STARTER ||
                 breaks == U_LB_COMPLEX_CONTEXT || script == USCRIPT_TIBETAN
             ? Script::kUnspaced
             : Script::kSpaced;
}

Text isolate(const Text& text, const auto& stands_alone) {
  Text result;
  for (const char32_t c : text) {
    if (stands_alone(c)) {
      result += {' ', c, ' '};
    } else {
      result += c;
    }
  }
  return result;
}

Text isolate_unspaced(const Text& text) {
  return isolate(text, [](char32_t c) { return script_of(c) == Script::kUnspaced; });
}

Text replace_all(std::u32string_view text, std::u32string_view from, std::u32string_view to) {
  Text result;
  for (size_t at = text.find(from); at != Text::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

bool is_symbol(char32_t c) {
  return c < 0x80 && std::ispunct(static_cast<int>(c)) != 0 && !is_stop(c) && c != '\'' && c != '-';
}

// Puts spaces around one member of each matching pair of neighbours. As in a regular expression's
// substitution, pairs do not overlap, which decides how a run such as "1...2" divides.
enum Member { kFirst, kSecond };
Text isolate_in_pairs(const Text& text, Member member, bool (*matches)(char32_t, char32_t)) {
  Text result;
  for (size_t i = 0; i < text.size(); ++i) {
    if (i + 1 < text.size() && matches(text[i], text[i + 1])) {
      result +=
          member == kFirst ? Text{' ', text[i], ' ', text[i + 1]} : Text{text[i], ' ', text[i + 1], ' '};
      ++i;
    } else {
      result += text[i];
    }
  }
  return result;
}

std::vector<std::string> split_on_spaces(const Text& text) {
  std::vector<std::string> words;
  for (size_t i = 0; i < text.size(); ++i) {
    if (is_space(text[i])) continue;
    if (i == 0 || is_space(text[i - 1])) words.emplace_back();
    tokenizer::append_character(text[i], words.back());
  }
  return words;
}

}  // namespace

std::u32string code_points(std::string_view text) {
  Text codes;
  while (!text.empty()) {
    const tokenizer::Character character = tokenizer::first_character(text);
    codes += character.code;
    text.remove_prefix(character.size);
  }
  return codes;
}

void Letters::count(std::string_view text) {
  for (const char32_t c : code_points(text)) {
    const Script script = script_of(c);
    latin += script == Script::kLatin;
    other += script == Script::kSpaced || script == Script::kUnspaced;
    unspaced += script == Script::kUnspaced;
  }
}

std::vector<std::string> bleu_words(std::string_view text, bool any_script) {
  constexpr std::u32string_view kRewrites[][2] = {{U"<skipped>", U""}, {U"-\n", U""},   {U"&quot;", U"\""},
                                                  {U"&amp;", U"&"},    {U"&lt;", U"<"}, {U"&gt;", U">"}};
  Text line = code_points(text);
  while (!line.empty() && is_space(line.back())) line.pop_back();
  for (const auto& [from, to] : kRewrites) line = replace_all(line, from, to);
  line = isolate(U' ' + line + U' ', is_symbol);
  line = isolate_in_pairs(line, kSecond, [](char32_t a, char32_t b) { return !is_digit(a) && is_stop(b); });
  line = isolate_in_pairs(line, kFirst, [](char32_t a, char32_t b) { return is_stop(a) && !is_digit(b); });
  line = isolate_in_pairs(line, kSecond, [](char32_t a, char32_t b) { return is_digit(a) && b == '-'; });
  return split_on_spaces(any_script ? isolate_unspaced(line) : line);
}

std::vector<std::string> rouge_words(std::string_view text, bool stem, bool any_script) {
  // Python lowers U+0130 to two characters, of which the second ends the word.
  Text line = replace_all(code_points(text), U"\u0130", U"i ");
  for (char32_t& c : line) {
    c = static_cast<char32_t>(u_tolower(static_cast<UChar32>(c)));
    if (!is_digit(c) && (c < 'a' || c > 'z') && (!any_script || script_of(c) <= Script::kLatin)) c = ' ';
  }
  std::vector<std::string> words = split_on_spaces(any_script ? isolate_unspaced(line) : line);
  for (std::string& word : words) {
    if (stem && word.size() > 3 && std::ranges::all_of(word, [](unsigned char c) { return c < 0x80; }))
      word = porter_stem(word);
  }
  return words;
}

}  // namespace dlm
