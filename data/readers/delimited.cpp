#include "data/readers/delimited.h"

#include <algorithm>
#include <array>
#include <map>

#include "data/readers/reading.h"
#include "engine/error.h"

namespace dlm {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

size_t skip_spaces(std::string_view text, size_t at, const Dialect& dialect) {
  while (at < text.size() && (text[at] == ' ' || text[at] == '\r') && text[at] != dialect.delimiter) ++at;
  return at;
}

// Whether `text` starts with two characters that stand for the second.
bool starts_escape(std::string_view text, const Dialect& dialect) {
  return dialect.backslashes ? text.starts_with("\\\"") || text.starts_with("\\\\")
                             : text.starts_with("\"\"");
}

size_t closing_quote(std::string_view text, size_t opening, const Dialect& dialect) {
  for (size_t at = opening + 1;; at += starts_escape(text.substr(at), dialect) ? 2 : 1) {
    at = dialect.backslashes ? text.find_first_of("\"\\", at) : text.find('"', at);
    if (at == kNowhere || (text[at] == '"' && !starts_escape(text.substr(at), dialect))) return at;
  }
}

std::string unescaped(std::string_view text, const Dialect& dialect) {
  std::string plain;
  plain.reserve(text.size());
  for (size_t i = 0; i < text.size(); ++i) {
    i += (text[i] == '"' || text[i] == '\\') && starts_escape(text.substr(i), dialect);
    plain += text[i];
  }
  return plain;
}

// The first line, and the next that is not blank.
std::array<std::string_view, 2> two_lines(std::string_view text) {
  const std::string_view first = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(text.find_first_not_of('\n', first.size()), text.size()));
  return {first, text.substr(0, text.find('\n'))};
}

// Stray quotes can look like one field that spans rows. They are stray if the lines are whole rows.
bool are_rows(std::array<std::string_view, 2> lines, const Dialect& dialect) {
  return dialect.width > 1 && std::all_of(lines.begin(), lines.end(), [&](std::string_view line) {
           return static_cast<size_t>(std::count(line.begin(), line.end(), dialect.delimiter)) + 1 ==
                  dialect.width;
         });
}

struct Shape {
  size_t width = 1;  // the commonest number of fields above one
  size_t rows = 0, regular_rows = 0, divided_rows = 0;
};

// A sample that stops inside a row must not wait for a closing quote: the quote may be stray.
template <class Visit>
void visit_sample(std::string_view sample, bool whole, const Dialect& dialect, Visit visit) {
  while (!sample.empty()) {
    const std::optional<DelimitedRow> row = split_row(sample, true, dialect);
    if (!row || (!whole && row->bytes == sample.size()) || !visit(*row)) return;
    sample.remove_prefix(row->bytes);
  }
}

Shape shape_of(std::string_view sample, bool whole, const Dialect& dialect) {
  constexpr size_t kMostRows = 200;
  Shape shape;
  std::map<size_t, size_t> rows_by_width;
  visit_sample(sample, whole, dialect, [&](const DelimitedRow& row) {
    if (row.filled() == 0) return true;
    if (row.fields.size() > 1) {
      ++shape.divided_rows;
      const size_t alike = ++rows_by_width[row.fields.size()];
      if (alike > shape.regular_rows) shape.width = row.fields.size();
      shape.regular_rows = std::max(shape.regular_rows, alike);
    }
    return ++shape.rows < kMostRows;
  });
  return shape;
}

// A program that quotes does so for every field that holds a quote, so each such field is a vote. Where
// bare quotes are too common to be strays and no row depends on quoting, the text is left as it is.
bool quotes_are_text(std::string_view sample, bool whole, const Dialect& dialect) {
  int64_t literal = 0, quoted = 0;
  bool rows_need_quotes = false;
  visit_sample(sample, whole, dialect, [&](const DelimitedRow& row) {
    const bool all_quoted = row.quoted > 1 && row.all_quoted();
    literal += row.literal_quotes;
    quoted += all_quoted ? row.quoted : row.needed_quotes;
    for (const std::string& field : row.fields) rows_need_quotes |= field.find_first_of("\t\n") != kNowhere;
    return true;
  });
  return literal > quoted || (literal >= 5 && literal * 4 > quoted && !rows_need_quotes);
}

// Whether the sample is flawless under the dialect's way to quote, and has something in quotes.
bool fits_strictly(std::string_view sample, bool whole, Dialect dialect) {
  dialect.quoting = Quoting::kStrict;
  bool flawless = true, quoted = false;
  visit_sample(sample, whole, dialect, [&](const DelimitedRow& row) {
    quoted |= row.quoted > 0;
    return flawless = row.fault.empty() && row.literal_quotes == 0;
  });
  return flawless && quoted;
}

// R quotes every name of its header, as it does every text below.
bool has_quoted_header(std::string_view sample, const Dialect& dialect) {
  const std::vector<DelimitedRow> rows = split_rows(sample, true, dialect, 2);
  return rows.size() == 2 && rows[0].all_quoted() && rows[1].quoted > 0;
}

}  // namespace

size_t DelimitedRow::filled() const {
  size_t count = fields.size();
  while (count > 0 && fields[count - 1].empty()) --count;
  return count;
}

std::optional<DelimitedRow> split_row(std::string_view text, bool whole, const Dialect& dialect) {
  const auto ends_field = [&](char c) { return c == dialect.delimiter || c == '\n'; };
  DelimitedRow row;
  for (size_t start = 0;;) {
    size_t end = kNowhere;
    const size_t opening = skip_spaces(text, start, dialect);
    if (dialect.quoting != Quoting::kNone && text.substr(opening, 1) == "\"") {
      const size_t closing = closing_quote(text, opening, dialect);
      const size_t after = closing == kNowhere ? text.size() : skip_spaces(text, closing + 1, dialect);
      const std::string_view inside = text.substr(opening + 1, closing - opening - 1);
      bool stray = false;
      if (dialect.quoting == Quoting::kLenient && inside.find('\n') != kNowhere &&
          inside.find(dialect.delimiter) != kNowhere) {
        const auto lines = two_lines(text);
        if (!whole && lines[1].end() == text.end()) return std::nullopt;
        stray = are_rows(lines, dialect);
      }
      if (!whole && !stray && after == text.size()) return std::nullopt;
      const bool quoted = !stray && closing != kNowhere && (after == text.size() || ends_field(text[after]));
      if (quoted) {
        end = after;
        row.fields.push_back(unescaped(field_text(inside), dialect));
        row.quoted += 1;
        row.needed_quotes +=
            std::any_of(inside.begin(), inside.end(), [&](char c) { return c == '"' || ends_field(c); });
      } else if (dialect.quoting == Quoting::kStrict && row.fault.empty()) {
        row.fault =
            concat("field ", row.fields.size() + 1,
                   " opens with a quote and does not close with one; double the quotes inside it, or set ",
                   setting("quoting"), " to backslash or none");
      }
    }
    if (end == kNowhere) {
      end = std::find_if(text.begin() + start, text.end(), ends_field) - text.begin();
      if (!whole && end == text.size()) return std::nullopt;
      row.fields.emplace_back(trimmed(text.substr(start, end - start)));
      if (dialect.bare_na_is_empty && row.fields.back() == "NA") row.fields.back().clear();
      row.literal_quotes += row.fields.back().find('"') != kNowhere;
    }
    start = end + 1;
    const bool too_wide = row.fields.size() > kMostColumns;
    if (too_wide) row.fault = concat("the row is over the limit of ", kMostColumns, " columns");
    if (too_wide || end == text.size() || text[end] == '\n') {
      row.bytes = std::min(start, text.size());
      return row;
    }
  }
}

std::vector<DelimitedRow> split_rows(std::string_view text, bool whole, const Dialect& dialect, size_t most) {
  std::vector<DelimitedRow> rows;
  while (!text.empty() && rows.size() < most) {
    std::optional<DelimitedRow> row = split_row(text, whole, dialect);
    if (!row) break;
    text.remove_prefix(row->bytes);
    rows.push_back(std::move(*row));
  }
  return rows;
}

Dialect guess_dialect(std::string_view sample, bool whole, char suggested, bool fixed,
                      const ReadOptions& options) {
  const std::string& quoting = options.quoting;
  const bool may_guess = quoting == "auto";
  // Backslashes are taken only where they explain every quote, and doubling does not.
  const auto with_escapes = [&](char delimiter) {
    Dialect doubled{delimiter, quoting == "none" ? Quoting::kNone : Quoting::kLenient};
    const Dialect escaped{delimiter, Quoting::kStrict, 0, true};
    const bool fits = may_guess && sample.find("\\\"") != kNowhere && fits_strictly(sample, whole, escaped) &&
                      !fits_strictly(sample, whole, doubled);
    return fits || quoting == "backslash" ? escaped : doubled;
  };
  constexpr size_t kUndividedTitles = 3;
  const Dialect spaced = with_escapes(' ');  // R's default
  const auto is_regular = [](const Shape& shape) {
    return shape.width > 1 && shape.regular_rows + 1 >= shape.rows;
  };
  const bool is_spaced = !fixed && has_quoted_header(sample, spaced) &&
                         fits_strictly(sample, whole, spaced) && is_regular(shape_of(sample, whole, spaced));
  Dialect dialect = is_spaced ? spaced : with_escapes(suggested);
  Shape best = shape_of(sample, whole, dialect);
  for (const char delimiter : {'\t', ',', ';', '|'}) {
    // Prose is full of commas and has no tabs, so tabs that divide most rows settle it.
    if (fixed || is_spaced || (dialect.delimiter == '\t' && best.divided_rows * 2 > best.rows)) break;
    const Dialect other = with_escapes(delimiter);
    const Shape shape = shape_of(sample, whole, other);
    const bool fits =
        shape.regular_rows * 2 > shape.rows && shape.divided_rows + kUndividedTitles >= shape.rows;
    if (fits && (shape.regular_rows > best.regular_rows || delimiter == '\t')) {
      dialect = other;
      best = shape;
    }
  }
  dialect.width = best.width;
  if (quoting == "none") return dialect;
  dialect.bare_na_is_empty = has_quoted_header(sample, dialect);
  if (quoting == "csv" || dialect.backslashes || dialect.delimiter != '\t') {
    dialect.quoting = Quoting::kStrict;
  } else if (quotes_are_text(sample, whole, dialect)) {
    dialect.quoting = Quoting::kNone;
  }
  return dialect;
}

}  // namespace dlm
