#include "data/io/json_line.h"

#include <nlohmann/json.hpp>

namespace dlm {
namespace {

// In ASCII, so that no control character reaches a terminal.
std::string spell(const nlohmann::json& value) {
  return value.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

}  // namespace

JsonLine& JsonLine::text(std::string_view key, std::string_view value) { return member(key, spell(value)); }
JsonLine& JsonLine::integer(std::string_view key, int64_t value) { return member(key, spell(value)); }
JsonLine& JsonLine::number(std::string_view key, double value) { return member(key, spell(value)); }
JsonLine& JsonLine::boolean(std::string_view key, bool value) { return member(key, spell(value)); }

JsonLine& JsonLine::member(std::string_view key, const std::string& value) {
  members_ += (members_.empty() ? "" : ",") + spell(key) + ":" + value;
  return *this;
}

}  // namespace dlm
