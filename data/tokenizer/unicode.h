#pragma once

#include <unicode/uniset.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "engine/error.h"

namespace dlm::tokenizer {

// UTF-8.

constexpr char32_t kReplacement = 0xfffd;

struct Character {
  char32_t code;
  size_t size;  // in bytes
};

// `text` is not empty. A broken sequence reads as one U+FFFD.
Character first_character(std::string_view text);
void append_character(char32_t code, std::string& text);
std::string valid_utf8(std::string_view bytes);

static_assert(U_ICU_VERSION_MAJOR_NUM >= 72, "the tokenizers need Unicode 15");

// The characters of Unicode `version` that are in `known`, and those in `others`; both are ICU patterns. Each
// stage of the `tokenizers` package follows a version of its own, and ids must not depend on the system's.
inline icu::UnicodeSet character_set(std::string_view known, const char* version,
                                     std::string_view others = "") {
  UErrorCode status = U_ZERO_ERROR;
  const std::string pattern = concat("[[[", known, "]&[:age=", version, ":]]", others, "]");
  icu::UnicodeSet set(icu::UnicodeString::fromUTF8(pattern), status);
  expect(U_SUCCESS(status), pattern, ": ", u_errorName(status));
  set.freeze();
  return set;
}

}  // namespace dlm::tokenizer
