#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct UConverter;

namespace dlm {

// Turns a file's bytes into UTF-8, with ICU. The first chunk that is not plain ASCII settles the encoding.
class Decoder {
 public:
  // Appends to `text`, up to the first fault, and returns that fault.
  std::optional<std::string> decode(std::string_view bytes, bool last, std::string& text);
  const std::string& encoding() const { return encoding_; }

 private:
  std::optional<std::string> choose(std::string_view bytes);
  std::optional<std::string> convert(std::string_view bytes, bool last, std::string& text);

  std::string encoding_;
  std::string waiting_;  // the end of a chunk, which may be part of a character
  bool at_start_ = true;
  std::shared_ptr<UConverter> from_, to_;
};

}  // namespace dlm
