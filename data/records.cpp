#include "data/records.h"

#include <algorithm>
#include <filesystem>

#include "data/readers/columns.h"
#include "engine/error.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;

constexpr size_t kManyFiles = 10;  // so many named at once are a folder, expanded by the shell

std::string format_by_name(const std::string& name) {
  fs::path path = fold_name(fs::path(name).filename().string());
  if (path.extension() == ".gz") path = path.stem();
  const fs::path extension = path.extension();
  if (extension == ".csv") return "csv";
  if (extension == ".tsv" || extension == ".tab") return "tsv";
  if (extension == ".jsonl" || extension == ".json" || extension == ".ndjson") return "jsonl";
  return "auto";
}

void read_stream(TextStream& stream, bool one_of_many, Reading& reading) {
  const ReadOptions& options = reading.options();
  const bool has_columns = !options.source.empty() || !options.targets.empty();
  std::string format = options.format == "auto" ? format_by_name(stream.name()) : options.format;
  if (format == "auto") {
    const bool divided = options.documents != "auto" || !options.separator.empty();
    const bool document = !has_columns && (one_of_many || divided) && stream.name().ends_with(".txt");
    const bool json = !document && looks_like_json(stream.ahead(kSampleBytes));
    format = json ? "jsonl" : has_columns ? "tsv" : "text";
    if (format != "text") {
      reading.guess(stream.name(), concat("reading it as ", json ? "JSON" : "a table",
                                          "; to change that, set ", setting("format")));
    }
  }
  if (format == "jsonl") return read_json(stream, reading);
  if (format != "text") return read_table(stream, format == "csv" ? ',' : '\t', reading);
  if (has_columns)
    throw InputError(concat(stream.name(), ": plain text has no columns for --source or --target"));
  read_text(stream, one_of_many, reading);
}

bool describes_its_folder(const fs::path& path) {
  const std::string stem = fold_name(path.stem().string());
  return stem == "readme" || stem == "license" || stem == "licence";
}

// In the order of the names' bytes, which every system agrees on.
void read_folder(const fs::path& folder, bool one_of_many, Reading& reading) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) throw InputError(concat(folder.string(), ": cannot read: ", error.message()));
  std::sort(names.begin(), names.end());
  one_of_many |= names.size() > 1;
  for (const std::string& name : names) {
    const fs::path path = folder / name;
    if (name.starts_with('.') || name == "__MACOSX" || describes_its_folder(path)) {
      reading.count(path, 0, "hidden, README and licence files skipped");
    } else if (fs::is_directory(fs::symlink_status(path, error))) {
      read_folder(path, one_of_many, reading);
    } else if (!fs::is_regular_file(path, error)) {
      reading.count(path, 0, "special files, broken links and links to folders skipped");
    } else {
      reading.count(path, 0, "files read from folders");
      TextStream stream(path);
      read_stream(stream, one_of_many, reading);
    }
  }
}

}  // namespace

void read_files(const std::vector<DataFile>& files, const ReadOptions& options, const Notice& notice,
                const std::function<void(Record)>& take) {
  if (files.empty()) throw InputError("no data files were given");
  Reading reading(options, notice, take);
  for (const DataFile& file : files) {
    TextStream stream(file.path);
    read_stream(stream, file.one_of_many, reading);
  }
  const std::string& first = files[0].path;
  reading.finish(concat(first == "-" ? "standard input" : first, files.size() > 1 ? " and the rest" : ""));
}

std::vector<std::string> archive_members(const std::string&) { return {}; }

void read_aligned(const std::string& path, const ReadOptions& options, const Notice& notice,
                  const std::function<void(Record, bool is_line)>& take, const std::function<void()>&) {
  if (format_by_name(path) != "auto")
    return read_records({path}, options, notice, [&](Record record) { take(std::move(record), false); });
  for (const std::string& line : read_lines(path)) take({"", {line}}, true);
}

void read_records(const std::vector<std::string>& paths, const ReadOptions& options, const Notice& notice,
                  const std::function<void(Record)>& take) {
  if (paths.empty()) throw InputError("no data files were given");
  Reading reading(options, notice, take);
  const bool many = paths.size() >= kManyFiles;
  for (const std::string& path : paths) {
    std::error_code unreadable;  // opening it says why
    if (fs::is_directory(path, unreadable)) {
      read_folder(path, many, reading);
    } else {
      TextStream stream(path);
      read_stream(stream, many, reading);
    }
  }
  reading.finish(
      concat(paths[0] == "-" ? "standard input" : paths[0], paths.size() > 1 ? " and the rest" : ""));
}

void parse_records(std::string_view bytes, const std::string& name, const ReadOptions& options,
                   const Notice& notice, const std::function<void(Record)>& take) {
  Reading reading(options, notice, take);
  TextStream stream(name, bytes);
  read_stream(stream, false, reading);
  reading.finish(name);
}

std::vector<std::string> read_lines(const std::string& path) {
  TextStream stream(path);
  std::vector<std::string> lines;
  for (std::string line; stream.read_line(line);) lines.push_back(line);
  return lines;
}

}  // namespace dlm
