#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// UTF-8.
namespace dlm::tokenizer {

constexpr char32_t kReplacement = 0xfffd;

struct Character {
  char32_t code;
  size_t size;  // in bytes
};

// `text` is not empty. A broken sequence reads as one U+FFFD.
Character first_character(std::string_view text);
void append_character(char32_t code, std::string& text);
std::string valid_utf8(std::string_view bytes);

}  // namespace dlm::tokenizer
