#include "ops/check/sizes.h"

#include <algorithm>
#include <charconv>

#include "engine/error.h"

namespace dlm {

Sizes::Sizes(const std::string& text) {
  for (size_t first = 0, end = 0; first < text.size(); first = end + 1) {
    end = std::min(text.find(',', first), text.size());
    const std::string part = text.substr(first, end - first);
    const size_t equals = part.find('=');
    if (equals == std::string::npos ||
        !given_.emplace(part.substr(0, equals), part.substr(equals + 1)).second)
      throw InputError(concat("--shape ", part, ": give each size once, as in rows=64,cols=128"));
  }
}

int32_t Sizes::count(const char* name, int64_t otherwise, int64_t least, int64_t most) {
  int64_t value = otherwise;
  if (const auto given = given_.extract(name)) {
    const std::string& text = given.mapped();
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || value < least || value > most)
      throw InputError(
          concat("--shape ", name, "=", text, ": not a whole number from ", least, " to ", most));
  }
  taken_ += concat(taken_.empty() ? "" : ",", name, "=", value);
  return static_cast<int32_t>(value);
}

std::string Sizes::word(const char* name, const std::vector<std::string>& choices) {
  const auto given = given_.extract(name);
  std::string value = given ? given.mapped() : choices.front();
  if (std::find(choices.begin(), choices.end(), value) == choices.end()) {
    std::string listed;
    for (const std::string& choice : choices) listed += concat(listed.empty() ? "" : ", ", choice);
    throw InputError(concat("--shape ", name, "=", value, ": not one of ", listed));
  }
  taken_ += concat(taken_.empty() ? "" : ",", name, "=", value);
  return value;
}

std::string Sizes::finish() const {
  if (!given_.empty())
    throw InputError(concat("--shape ", given_.begin()->first, ": no such size here; there are ", taken_));
  return taken_;
}

}  // namespace dlm
