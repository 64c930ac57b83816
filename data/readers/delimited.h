#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/readers/records.h"

// The syntax of CSV and TSV. General CSV libraries take one quoting rule for granted; TSV corpora come with
// CSV's quotes, with none, and with both.
namespace dlm {

enum class Quoting {
  kNone,     // quotes are text
  kStrict,   // a field that opens with a quote must close with one
  kLenient,  // a field that does not is text, quote and all
};

struct Dialect {
  char delimiter = ',';
  Quoting quoting = Quoting::kStrict;
  size_t width = 0;               // the fields in a usual row, where known
  bool backslashes = false;       // a quote inside quotes is \", as Spark and R write it, and not ""
  bool bare_na_is_empty = false;  // R quotes every text, and writes NA for a missing one
};

struct DelimitedRow {
  std::vector<std::string> fields;  // trimmed, or if in quotes as by field_text
  size_t bytes = 0;                 // with the line end
  std::string fault;                // why the row cannot be read
  int quoted = 0;                   // fields that were in quotes
  int needed_quotes = 0;            // those of them that could not do without
  int literal_quotes = 0;           // fields outside quotes that hold one

  bool all_quoted() const { return static_cast<size_t>(quoted) == fields.size(); }
  size_t filled() const;  // the fields up to the last that is not empty
};

// The first row of `text`, or nothing if `text` is not the `whole` rest of the file and more is needed.
std::optional<DelimitedRow> split_row(std::string_view text, bool whole, const Dialect& dialect);
std::vector<DelimitedRow> split_rows(std::string_view text, bool whole, const Dialect& dialect, size_t most);

// `suggested` is the delimiter that the file's name implies; unless `fixed`, the sample may overrule it.
Dialect guess_dialect(std::string_view sample, bool whole, char suggested, bool fixed,
                      const ReadOptions& options);

}  // namespace dlm
