#include "data/json_log.h"

#include <algorithm>

#include "data/bounded_json.h"
#include "data/files.h"
#include "data/readers/text_stream.h"

namespace dlm {
namespace {

// Null unless it is an object.
nlohmann::json parsed(std::string_view line) {
  try {
    return parse_json_object(line, {.mebibytes = 256, .nesting = 4, .values = 4096});
  } catch (const InputError&) {
    return {};
  }
}

// Another program may have appended straight after a torn line. Inside a string, a quote is escaped.
std::string_view last_object(std::string_view line) {
  for (size_t at = line.size(); at > 0 && (at = line.rfind("{\"", at - 1)) != std::string_view::npos;) {
    if (at + 2 < line.size() && std::isalpha(static_cast<unsigned char>(line[at + 2])) != 0)
      return line.substr(at);
  }
  return {};
}

}  // namespace

void read_json_log(const std::string& path, const Notice& notice,
                   const std::function<void(const nlohmann::json&, std::string_view)>& take) {
  if (!is_present(path)) return;
  const MappedFile file = map_file(path);
  int64_t number = 0, torn = 0, first_torn = 0;
  for (std::string_view rest = file.bytes; !rest.empty();) {
    ++number;
    std::string_view text = take_line(rest);
    if (text.empty()) continue;
    nlohmann::json line = parsed(text);
    if (line.is_null()) {
      const bool is_being_written = rest.empty() && !file.bytes.ends_with('\n');
      if (!is_being_written && torn++ == 0) first_torn = number;
      text = last_object(text);
      line = parsed(text);
    }
    try {
      if (!line.is_null()) take(line, text);
    } catch (const InputError& error) {
      throw InputError(concat(path, ":", number, ": ", error.what()));
    }
  }
  if (torn > 0 && notice)
    notice(concat(path, ":", first_torn, ": skipped a torn line", torn > 1 ? concat(", one of ", torn) : ""));
}

bool lines_have_keys(std::string_view bytes, std::initializer_list<std::string_view> needed,
                     std::initializer_list<std::string_view> optional) {
  while (!bytes.empty()) {
    const nlohmann::json line = parsed(take_line(bytes));
    const auto is_there = [&](std::string_view key) { return line.contains(std::string(key)); };
    if (!std::ranges::all_of(needed, is_there) ||
        line.size() != needed.size() + std::ranges::count_if(optional, is_there))
      return false;
  }
  return true;
}

}  // namespace dlm
