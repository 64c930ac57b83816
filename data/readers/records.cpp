#include "data/readers/records.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <utility>

#include "data/io/files.h"
#include "data/readers/columns.h"
#include "data/readers/reading.h"
#include "engine/error.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;

std::string format_by_name(const std::string& name) {
  fs::path path = fold_name(fs::path(name).filename().string());
  const std::set<fs::path> compressions = {".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4"};
  while (compressions.contains(path.extension())) path = path.stem();
  const fs::path extension = path.extension();
  if (extension == ".parquet" || extension == ".arrow" || extension == ".feather") return "arrow";
  if (extension == ".csv") return "csv";
  if (extension == ".tsv" || extension == ".tab") return "tsv";
  if (extension == ".jsonl" || extension == ".json" || extension == ".ndjson") return "jsonl";
  return "auto";
}

bool is_arrow(Input& input) {
  using namespace std::string_view_literals;
  const std::string_view start = input.peek(8);
  return format_by_name(input.name) == "arrow" || start.starts_with("PAR1\x15") ||
         start.starts_with("ARROW1\0"sv) || start.starts_with("\xFF\xFF\xFF\xFF");
}

void read_as(const std::string& format, TextStream& stream, Reading& reading) {
  if (format == "jsonl") return read_json(stream, JsonLayout::kAny, reading);
  read_table(stream, format == "csv" ? ',' : '\t', reading);
}

bool has_columns(const ReadOptions& options) { return !options.source.empty() || !options.targets.empty(); }

void read_input(Input& input, Reading& reading) {
  if (is_arrow(input)) return read_arrow(input, reading);
  TextStream stream(input);
  read_stream(stream, input.one_of_many, reading);
  if (stream.encoding() == "windows-1252")
    reading.guess(input.name, "it is not UTF-8, and was read as Windows-1252");
}

void read_data_file(const DataFile& file, Reading& reading) {
  unpack(
      file, [&](Input& input) { read_input(input, reading); },
      [&](const std::string& name, const std::string& why) { reading.count(name, 0, why); });
}

void read_aligned_stream(TextStream& stream, Reading& reading,
                         const std::function<void(Record, bool)>& take) {
  const ReadOptions& options = reading.options();
  if (has_columns(options) && !options.may_be_lines) return read_stream(stream, false, reading);
  std::string format = options.format == "auto" ? format_by_name(stream.name()) : options.format;
  if (format == "auto") {
    const std::string_view first = stream.peek_line();
    format = is_json_with_columns(first, options)     ? "jsonl"
             : is_header_with_columns(first, options) ? "tsv"
                                                      : "text";
    if (format == "tsv" && fold_name(stream.name()).ends_with(".txt")) {
      reading.guess(stream.name(), "taking the first line as a text too; if it is a header, give --source");
      format = "text";
    }
  }
  if (format != "text") return read_as(format, stream, reading);
  for (std::string line; stream.read_line(line);) take({"", {line}}, true);
}

// A pipe or a terminal, read as its bytes arrive, and so without unpacking.
TextStream arriving_text(const std::string& path, const std::function<void()>& before_waiting) {
  note_input(path);
  const std::string name = shown_name(path);
  const int descriptor = path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const std::shared_ptr<void> closer(nullptr, [descriptor](void*) { close(descriptor); });
  if (descriptor < 0) throw InputError(concat(name, ": cannot read: ", std::strerror(errno)));
  TextStream stream(name, [=, &before_waiting, owner = closer](char* into, size_t size) {
    pollfd waiting{descriptor, POLLIN, 0};
    if (poll(&waiting, 1, 0) == 0) before_waiting();
    const ssize_t got = read(descriptor, into, size);
    if (got < 0) throw InputError(concat(name, ": cannot read: ", std::strerror(errno)));
    return static_cast<size_t>(got);
  });
  stream.expect_short_reads();
  return stream;
}

}  // namespace

void read_stream(TextStream& stream, bool one_of_many, Reading& reading) {
  const ReadOptions& options = reading.options();
  std::string format = options.format == "auto" ? format_by_name(stream.name()) : options.format;
  if (format == "auto") {
    const bool divided = options.documents != "auto" || !options.separator.empty();
    const bool document =
        !has_columns(options) && (one_of_many || divided) && stream.name().ends_with(".txt");
    const bool json = !document && looks_like_json(stream.ahead(kSampleBytes));
    format = json ? "jsonl" : has_columns(options) ? "tsv" : "text";
    if (format != "text") {
      reading.guess(stream.name(), concat("reading it as ", json ? "JSON" : "a table",
                                          "; to change that, set ", setting("format")));
    }
  }
  if (format != "text") return read_as(format, stream, reading);
  if (has_columns(options))
    throw InputError(concat(stream.name(), ": plain text has no columns for --source or --target"));
  read_text(stream, one_of_many, reading);
}

void read_files(const std::vector<DataFile>& files, const ReadOptions& options, const Notice& notice,
                const std::function<void(Record)>& take) {
  if (files.empty()) throw InputError("no data files were given");
  Reading reading(options, notice, take);
  for (const DataFile& file : files) read_data_file(file, reading);
  reading.finish(concat(shown_name(files[0].path), files.size() > 1 ? " and the rest" : ""));
}

void read_aligned(const std::string& path, const ReadOptions& options, const Notice& notice,
                  const std::function<void(Record, bool is_line)>& take,
                  const std::function<void()>& before_waiting) {
  Reading reading(options, notice, [&](Record record) { take(std::move(record), false); });
  reading.aligned = true;
  std::error_code unreadable;  // opening it says why
  if (before_waiting && fs::is_other(path == "-" ? "/dev/stdin" : path, unreadable)) {
    TextStream stream = arriving_text(path, before_waiting);
    read_aligned_stream(stream, reading, take);
  } else {
    unpack_one(path, [&](Input& input) {
      if (is_arrow(input)) return read_arrow(input, reading);
      TextStream stream(input);
      read_aligned_stream(stream, reading, take);
    });
  }
  reading.finish(path);
}

std::vector<std::string> read_lines(const std::string& path) {
  std::vector<std::string> lines;
  unpack_one(path, [&](Input& input) {
    TextStream stream(input);
    for (std::string line; stream.read_line(line);) lines.push_back(line);
  });
  return lines;
}

std::string setting(const std::string& name) { return concat("data.", name, " (dlm data --", name, ")"); }

Reading::Reading(const ReadOptions& options, Notice notice, std::function<void(Record)> take)
    : options_(options), notice_(std::move(notice)), take_(std::move(take)) {}

void Reading::take(Record record) {
  ++records_;
  take_(std::move(record));
}

void Reading::guess(const std::string& file, const std::string& what) {
  if (guesses_.insert(what).second && notice_) notice_(concat(file, ": ", what));
}

void Reading::count(const std::string& file, int64_t line, const std::string& what) {
  Count& count = counts_[what];
  if (count.times++ == 0) count.first_place = line > 0 ? concat(file, ":", line) : file;
}

void Reading::finish(const std::string& input) {
  for (const auto& [what, count] : counts_) {
    const char* more = count.times > 1 ? ", the first here" : "";
    if (notice_) notice_(concat(count.first_place, ": ", what, ": ", count.times, more));
  }
  if (records_ == 0 && !aligned) throw InputError(concat(input, ": there is no text to read"));
}

// Parquet and Arrow, through pyarrow in a child process. A row's number is its line in messages.

namespace {

constexpr const char* kScript =
#include "arrow_rows.h"
    ;

}  // namespace

void read_arrow(Input& input, Reading& reading) {
  if (input.peek(1).empty())
    throw InputError(input.name +
                     ": the file is empty, which no Parquet or Arrow file is; fetch or write it again");
  ChildProcess python({"python3", "-c", kScript}, input.on_disk());
  const std::string needs =
      input.name + ": Parquet and Arrow need python3 with pyarrow: python3 -m pip install pyarrow";
  if (!python.started()) throw InputError(needs);
  TextStream rows(input.name, [&](char* into, size_t size) {
    const size_t got = python.read(into, size);
    input.count_unpacked(static_cast<int64_t>(got));
    if (const auto failure = got < size ? python.failure() : std::nullopt) {
      throw InputError(failure->starts_with("ModuleNotFoundError")
                           ? needs
                           : concat(input.name, ": cannot read it as Parquet or Arrow: ", *failure));
    }
    return got;
  });
  read_json(rows, JsonLayout::kLines, reading);
}

}  // namespace dlm
