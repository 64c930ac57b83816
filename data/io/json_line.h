#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace dlm {

// One flat JSON object, with its keys in the order they were added.
class JsonLine {
 public:
  JsonLine& text(std::string_view key, std::string_view value);
  JsonLine& integer(std::string_view key, int64_t value);
  JsonLine& number(std::string_view key, double value);  // null if it is not finite
  JsonLine& boolean(std::string_view key, bool value);
  std::string str() const { return "{" + members_ + "}"; }

 private:
  JsonLine& member(std::string_view key, const std::string& value);
  std::string members_;
};

}  // namespace dlm
