#pragma once

#include <string>
#include <vector>

#include "data/io/json_line.h"

namespace dlm {

// One point of a sweep: a value for each swept key.
struct Setting {
  std::vector<std::string> keys, values;

  std::vector<std::string> assignments() const;
  void add_to(JsonLine& line) const;
};

// As a number, a boolean or text, whichever it spells.
void add_value(JsonLine& line, const std::string& key, const std::string& value);

// Every combination of some `KEY=A,B,…` lists, with the last changing fastest. No lists give one empty
// setting. A key is one of the [sample] table's, with or without "sample.", or the name of the flag that sets
// it, which for "steps" is `steps_key`.
std::vector<Setting> expand_sweeps(const std::vector<std::string>& sweeps, const std::string& steps_key);

// Columns as wide as their widest cell. The first `labels` are aligned left, and the rest right.
std::string format_table(const std::vector<std::vector<std::string>>& rows, size_t labels);

}  // namespace dlm
