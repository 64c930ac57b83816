#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/readers/reading.h"

namespace dlm {

// A row lists its values; a JSON list gives several for one column.
struct Cell {
  size_t column = 0;
  std::string text;
};
using Cells = std::vector<Cell>;

// Turns the rows of a table or of JSON into records, by the columns that the user chose or that are plain.
class Columns {
 public:
  // `names` are "1", "2", ... where the file has none. `line` is where errors point.
  Columns(const std::vector<std::string>& names, bool named, std::span<const Cells> sample,
          const TextStream& stream, int64_t line, Reading& reading);

  void take(const Cells& row, int64_t line, std::vector<Turn> turns = {}) const;

 private:
  using Joined = std::vector<size_t>;  // the columns that make one text

  const std::string& file_;
  Reading& reading_;
  Joined source_;
  std::vector<Joined> targets_;
};

// The names by which the options choose columns, for readers that must know them before they have rows.
class ChosenNames {
 public:
  explicit ChosenNames(const ReadOptions& options);

  bool empty() const { return folded_.empty(); }
  bool has(std::string_view name) const;
  // "b.c" for the key "a", if a.b.c is chosen.
  std::optional<std::string> path_below(std::string_view key) const;
  bool reaches(std::string_view key) const { return has(key) || path_below(key); }

 private:
  std::vector<std::string> folded_;
};

// A name without its letter case, spaces, underscores and hyphens.
std::string fold_name(std::string_view name);
// Whether the options choose a column by name and not by number.
bool names_columns(const ReadOptions& options);
// Whether `names` hold every column that the options choose.
bool holds_columns(const std::vector<std::string>& names, const ReadOptions& options);

}  // namespace dlm
