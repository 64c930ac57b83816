#include "cli/sweep.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "engine/error.h"

namespace dlm {
namespace {

constexpr size_t kMostSettings = 10000;

std::string key_named(const std::string& name, const std::string& steps_key) {
  if (name == "eta") return "sample.threshold";
  if (name == "steps") return steps_key;
  if (name.find('.') == std::string::npos) return "sample." + name;
  if (!name.starts_with("sample."))
    throw InputError(concat("--sweep ", name, ": only sample.* keys can be swept"));
  return name;
}

}  // namespace

std::vector<std::string> Setting::assignments() const {
  std::vector<std::string> list;
  list.reserve(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) list.push_back(keys[i] + "=" + values[i]);
  return list;
}

void add_value(JsonLine& line, const std::string& key, const std::string& value) {
  char* end = nullptr;
  const double number = std::strtod(value.c_str(), &end);
  if (*end == 0 && !value.empty()) {
    line.number(key, number);
  } else if (value == "true" || value == "false") {
    line.boolean(key, value == "true");
  } else {
    line.text(key, value);
  }
}

void Setting::add_to(JsonLine& line) const {
  for (size_t i = 0; i < keys.size(); ++i) add_value(line, keys[i], values[i]);
}

std::vector<Setting> expand_sweeps(const std::vector<std::string>& sweeps, const std::string& steps_key) {
  std::vector<Setting> settings(1);
  for (const std::string& sweep : sweeps) {
    const size_t equals = sweep.find('=');
    if (equals == std::string::npos) throw InputError(concat("--sweep ", sweep, ": expected KEY=A,B,…"));
    const std::string key = key_named(sweep.substr(0, equals), steps_key);
    if (std::ranges::count(settings.front().keys, key) > 0)
      throw InputError(concat("--sweep: ", key, " is given twice"));
    std::vector<Setting> longer;
    for (const Setting& setting : settings) {
      for (size_t comma = equals; comma != std::string::npos;) {
        const size_t first = comma + 1;
        comma = sweep.find(',', first);
        std::string value = sweep.substr(first, comma - first);
        std::erase(value, ' ');
        if (value.empty()) throw InputError(concat("--sweep ", sweep, ": a value is empty"));
        if (longer.size() == kMostSettings)
          throw InputError(concat("--sweep: more than ", kMostSettings, " settings"));
        longer.push_back(setting);
        longer.back().keys.push_back(key);
        longer.back().values.push_back(value);
      }
    }
    settings = std::move(longer);
  }
  return settings;
}

std::string format_table(const std::vector<std::vector<std::string>>& rows, size_t labels) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      text +=
          i < labels ? fmt::format("{:<{}}", row[i], widths[i]) : fmt::format("{:>{}}", row[i], widths[i]);
      text += i + 1 < row.size() ? "  " : "\n";
    }
  }
  return text;
}

}  // namespace dlm
