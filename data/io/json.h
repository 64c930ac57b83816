#pragma once

#include <functional>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "data/readers/records.h"
#include "engine/error.h"

namespace dlm {

struct JsonLimits {
  size_t mebibytes;
  int nesting;
  size_t values;  // bounds the memory of the parsed tree, which can be many times that of its text
};

// Calls `read`, and puts `place` before the cause of whatever it refuses.
auto read_at(std::string_view place, const auto& read) {
  try {
    return read();
  } catch (const InputError& error) {
    throw InputError(concat(place, ": ", error.what()));
  }
}

// Parses a JSON object from a file of unknown origin. Messages lack the file's name: the caller adds it.
nlohmann::json parse_json_object(std::string_view text, const JsonLimits& limits);
// The same for a whole file, which its messages name.
nlohmann::json read_json_object(const std::string& path, const JsonLimits& limits);

// Files of flat JSON objects, one a line, as dlm writes them.

// Hands over each whole line of a log that `append_lines` wrote, parsed and as text. An absent file has none.
// A torn line costs only itself. An InputError from `take` is given the line's place.
void read_json_log(const std::string& path, const Notice& notice,
                   const std::function<void(const nlohmann::json& line, std::string_view text)>& take);

// For a FileKind: whether every line is an object with all the keys `needed`, and no others but `optional`.
bool lines_have_keys(std::string_view bytes, std::initializer_list<std::string_view> needed,
                     std::initializer_list<std::string_view> optional = {});

}  // namespace dlm
