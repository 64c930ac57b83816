#include "data/tokenizer/unicode.h"

#include <unicode/unistr.h>
#include <unicode/utf8.h>

namespace dlm::tokenizer {

Character first_character(std::string_view text) {
  Character first{};
  U8_NEXT_OR_FFFD(text, first.size, text.size(), first.code);
  return first;
}

void append_character(char32_t code, std::string& text) {
  char bytes[U8_MAX_LENGTH];
  size_t size = 0;
  U8_APPEND_UNSAFE(bytes, size, code);
  text.append(bytes, size);
}

std::string valid_utf8(std::string_view bytes) {
  std::string text;
  return icu::UnicodeString::fromUTF8(bytes).toUTF8String(text);
}

}  // namespace dlm::tokenizer
