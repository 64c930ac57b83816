#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "engine/error.h"

namespace dlm {

struct JsonLimits {
  size_t mebibytes;
  int nesting;
  size_t values;  // bounds the memory of the parsed tree, which can be many times that of its text
};

// Parses a JSON object from a file of unknown origin. Messages lack the file's name: the caller adds it.
nlohmann::json parse_json_object(std::string_view text, const JsonLimits& limits);
// The same for a whole file, which its messages name.
nlohmann::json read_json_object(const std::string& path, const JsonLimits& limits);

}  // namespace dlm
