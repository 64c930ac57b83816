// CSV and TSV: finds the table among what spreadsheets put around it, and streams its rows.
#include <algorithm>
#include <cctype>

#include "data/readers/columns.h"
#include "data/readers/delimited.h"
#include "engine/error.h"

namespace dlm {
namespace {

constexpr size_t kSampleRows = 200, kMostTitleRows = 20;
constexpr size_t kDialectSampleBytes = size_t{8} << 20;  // quotes can be rare, and the vote needs some
using Rows = std::span<const DelimitedRow>;

Dialect find_dialect(TextStream& stream, char delimiter, Reading& reading) {
  const std::string_view start = stream.ahead(kDialectSampleBytes);
  const std::string_view first_line = start.substr(0, start.find('\n'));
  const bool declared = first_line.starts_with("sep=") && first_line.size() > 4 &&
                        std::string_view("\t,;|").find(first_line[4]) != std::string_view::npos &&
                        trimmed(first_line.substr(5)).empty();  // Excel's way to name the delimiter
  if (declared) {
    delimiter = first_line[4];
    stream.skip(std::min(first_line.size() + 1, start.size()));
  }
  const std::string& quoting = reading.options().quoting;
  const auto has_few_lines = [](std::string_view text) {
    return std::count(text.begin(), text.end(), '\n') < 2;
  };
  while (!stream.holds_the_rest() && has_few_lines(stream.ahead(0))) stream.further("the row");
  const bool fixed = declared || reading.options().format == "tsv";
  const Dialect dialect =
      guess_dialect(stream.ahead(0), stream.holds_the_rest(), delimiter, fixed, reading.options());
  if (dialect.delimiter != delimiter) {
    const std::string shown = dialect.delimiter == '\t' ? "tabs" : std::string{'"', dialect.delimiter, '"'};
    reading.guess(stream.name(), concat("dividing columns at ", shown));
  }
  if (dialect.quoting == Quoting::kNone && quoting == "auto") {
    reading.guess(stream.name(), concat("taking quotes as text; to change that, set ", setting("quoting")));
  }
  if (dialect.backslashes && quoting == "auto") {
    reading.guess(stream.name(), concat("taking \\\" as a quote; to change that, set ", setting("quoting")));
  }
  return dialect;
}

// The rows above the table: blank ones, lone titles, and narrow blocks that a blank row sets apart.
size_t count_title_rows(Rows rows) {
  std::vector<size_t> widths;
  for (const DelimitedRow& row : rows) {
    if (row.filled() > 0) widths.push_back(row.filled());
  }
  if (widths.empty()) return rows.size();
  std::sort(widths.begin(), widths.end());
  const size_t usual = widths[widths.size() / 2];
  size_t titles = 0;
  for (size_t i = 0; i < rows.size() && rows[i].filled() < usual; ++i) {
    if (rows[i].filled() == 0 || (rows[i].filled() == 1 && titles == i)) titles = i + 1;
  }
  return titles;
}

bool looks_like_name(const std::string& field) {
  if (field.empty()) return true;
  return field.size() <= 40 && std::count(field.begin(), field.end(), ' ') <= 2 &&
         std::isdigit(static_cast<unsigned char>(field[0])) == 0 &&
         field.find_first_of("!?,\n") == std::string::npos && field.back() != '.';
}

bool looks_like_header(const DelimitedRow& row) {
  return row.filled() > 0 && std::all_of(row.fields.begin(), row.fields.end(), looks_like_name);
}

// Whether the first row is a header, or nothing when the rows below look just the same.
std::optional<bool> guess_header(Rows rows) {
  if (!looks_like_header(rows[0])) return false;
  for (const std::string& field : rows[0].fields) {
    const std::string name = fold_name(field);
    for (const char* usual :
         {"text", "id", "source", "target", "src", "trg", "input", "output", "question", "prompt"}) {
      if (name == usual) return true;
    }
  }
  const size_t alike = std::count_if(rows.begin() + 1, rows.end(), looks_like_header);
  if (alike * 2 < rows.size() - 1) return true;
  return std::nullopt;
}

// R leaves the column of its row names out of the header. They are numbers, or in quotes like the header.
bool has_row_names(const DelimitedRow& header, Rows rows) {
  std::set<std::string> names;
  bool overflows = false;
  for (const DelimitedRow& row : rows) {
    if (row.filled() == 0) continue;
    const std::string& name = row.fields[0];
    const bool is_name =
        (header.all_quoted() && row.quoted > 0) || name.find_first_not_of("0123456789") == std::string::npos;
    if (row.fields.size() != header.fields.size() + 1 || !is_name || !names.insert(name).second) return false;
    overflows |= row.filled() == row.fields.size();
  }
  return overflows;
}

Cells cells_of(std::vector<std::string> fields) {
  Cells cells;
  cells.reserve(fields.size());
  for (std::string& field : fields) cells.push_back({cells.size(), std::move(field)});
  return cells;
}

class Table {
 public:
  Table(TextStream& stream, char delimiter, Reading& reading)
      : stream_(stream), reading_(reading), dialect_(find_dialect(stream, delimiter, reading)) {}

  void read() {
    while (!stream_.ahead(1).empty()) {  // blank rows may fill any sample
      const DelimitedRow row = peek_row();
      if (row.filled() > 0) break;
      skip_row(row, "blank rows skipped");
    }
    stream_.ahead(kSampleBytes);
    const auto sample = split_rows(stream_.ahead(0), stream_.holds_the_rest(), dialect_, kSampleRows);
    if (sample.empty()) return reading_.count(stream_.name(), 0, "empty files skipped");
    const Columns columns = read_head(sample);
    while (!stream_.ahead(1).empty()) read_row(columns);
  }

 private:
  DelimitedRow peek_row() {
    for (std::string_view text = stream_.ahead(1);;
         text = stream_.further("the row, or a quote left open in it,")) {
      std::optional<DelimitedRow> row = split_row(text, stream_.holds_the_rest(), dialect_);
      if (row) return std::move(*row);
    }
  }

  void skip_row(const DelimitedRow& row, const std::string& why) {
    reading_.count(stream_.name(), stream_.line(), why);
    stream_.skip(row.bytes);
  }

  // Passes the titles and the header.
  Columns read_head(Rows rows) {
    const ReadOptions& options = reading_.options();
    const bool by_name = names_columns(options) && options.header != "no";
    size_t titles = count_title_rows(rows);
    for (size_t i = 0; by_name && i < std::min(rows.size(), kMostTitleRows); ++i) {
      if (!holds_columns(rows[i].fields, options)) continue;
      titles = i;
      break;
    }
    for (const DelimitedRow& title : rows.first(titles)) skip_row(title, "rows skipped above the table");
    rows = rows.subspan(titles);
    const int64_t line = stream_.line();
    if (!rows[0].fault.empty()) stream_.fail(line, rows[0].fault);

    const bool named = has_header(rows, by_name);
    std::vector<std::string> names;
    if (named) {
      const DelimitedRow& header = rows[0];
      names = header_ = header.fields;
      stream_.skip(header.bytes);
      rows = rows.subspan(1);
      row_names_ = has_row_names(header, rows);
      if (row_names_)
        reading_.guess(stream_.name(), "taking each row's first field as its name, as R writes it");
    } else {
      names.resize(std::max(rows[0].fields.size(), dialect_.width));
      for (size_t column = 0; column < names.size(); ++column) names[column] = concat(column + 1);
    }
    std::vector<Cells> cells;
    for (const DelimitedRow& row : rows)
      cells.push_back(cells_of({row.fields.begin() + row_names_, row.fields.end()}));
    dialect_.width = names.size();
    return {names, named, cells, stream_, line, reading_};
  }

  bool has_header(Rows rows, bool by_name) {
    const ReadOptions& options = reading_.options();
    if (options.header != "auto") return options.header == "yes";
    if (by_name) return holds_columns(rows[0].fields, options) || looks_like_header(rows[0]);
    const std::optional<bool> named = guess_header(rows);
    if (!named) {
      stream_.fail(stream_.line(),
                   concat("this row may be a header or data; set ", setting("header"), " to yes or no"));
    }
    reading_.guess(stream_.name(), concat("taking the first row as ", *named ? "a header" : "data",
                                          "; to change that, set ", setting("header")));
    return *named;
  }

  void read_row(const Columns& columns) {
    DelimitedRow row = peek_row();
    const int64_t line = stream_.line();
    if (!row.fault.empty()) stream_.fail(line, row.fault);
    if (row.filled() == 0 && !(reading_.aligned && (row.fields.size() >= dialect_.width)))
      return skip_row(row, "blank rows skipped");
    if (row.fields == header_) return skip_row(row, "repeats of the header skipped");
    if (row_names_) row.fields.erase(row.fields.begin());
    if (row.filled() > dialect_.width) {
      stream_.fail(line, concat("the row has ", row.filled(), " fields and the table ", dialect_.width,
                                dialect_.quoting == Quoting::kNone
                                    ? concat("; if fields are quoted, set ", setting("quoting"), " to csv")
                                    : "; a field that holds the delimiter must be in quotes"));
    }
    if (row.fields.size() < dialect_.width) {
      reading_.count(stream_.name(), line, "short rows, whose missing fields were taken as empty");
      row.fields.resize(dialect_.width);
    }
    if (dialect_.quoting == Quoting::kLenient && row.quoted > 0) {
      reading_.guess(stream_.name(),
                     concat("taking quotes as in CSV; to change that, set ", setting("quoting")));
    }
    stream_.skip(row.bytes);
    columns.take(cells_of(std::move(row.fields)), line);
  }

  TextStream& stream_;
  Reading& reading_;
  Dialect dialect_;
  std::vector<std::string> header_;
  bool row_names_ = false;
};

}  // namespace

// A sentence has a space after its commas, and a header that a program wrote has none.
bool is_header_with_columns(std::string_view line, const ReadOptions& options) {
  return names_columns(options) && std::ranges::any_of(std::string_view("\t,;"), [&](char delimiter) {
           const std::optional<DelimitedRow> row = split_row(line, true, {delimiter});
           return row && row->fields.size() > 1 &&
                  line.find(std::string{delimiter, ' '}) == std::string_view::npos &&
                  looks_like_header(*row) && holds_columns(row->fields, options);
         });
}

void read_table(TextStream& stream, char delimiter, Reading& reading) {
  Table(stream, delimiter, reading).read();
}

}  // namespace dlm
