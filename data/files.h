#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace dlm {

// Links are followed. A path that cannot be looked at counts as absent, and opening it then says why.
bool is_present(const std::string& path);
bool is_folder(const std::string& path);
bool is_file(const std::string& path);  // a regular one
bool is_absent_or_empty(const std::string& folder);

// With any folders above it that are missing.
void make_folder(const std::string& path);

// A whole file, mapped read-only. The bytes live as long as `owner` does.
struct MappedFile {
  std::shared_ptr<const void> owner;
  std::string_view bytes;
};

// Whatever opens a file to read it calls this first, so that no OutputFile can be that file, under any name.
// "-" is standard input.
void note_input(const std::string& path);

MappedFile map_file(const std::string& path);
std::string read_file(const std::string& path);

// Writes beside `path` and renames on commit, so a reader or a crash sees the old file or the new one, whole.
// It is for a folder that the command has found empty, or has locked. A path from the user is an OutputFile.
class AtomicFile {
 public:
  explicit AtomicFile(const std::string& path) : AtomicFile(path, path + ".partial") {}
  AtomicFile(std::string path, std::string partial);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void commit();

 private:
  std::string path_, partial_;
  int descriptor_ = -1;
};

void write_file(const std::string& path, std::string_view text);

// Adds whole lines to a log. If its last line was torn, they begin on a new one.
void append_lines(const std::string& path, std::string_view lines);

struct FileKind {
  const char* name;  // as in "is not a report"
  bool (*holds)(std::string_view bytes);
};

// A file that a flag names. It replaces only an empty file or one of its own kind, and never one that the
// command reads or already writes. Make it before the long work: it throws at once if writing would.
class OutputFile {
 public:
  OutputFile(std::string flag, std::string path, FileKind kind);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  // All of the file, atomically. Links are followed, and a pipe or a device is written into.
  void write(std::string_view text) const;

 private:
  friend void note_input(const std::string& path);
  void expect_replaceable() const;
  [[noreturn]] void refuse(std::string_view cause) const;

  std::string flag_, path_, target_;
  FileKind kind_;
};

}  // namespace dlm
