#pragma once

#include <sys/types.h>

#include <array>
#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace dlm {

// Links are followed. A path that cannot be looked at counts as absent, and opening it then says why.
bool is_present(const std::string& path);
bool is_folder(const std::string& path);
bool is_file(const std::string& path);  // a regular one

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
// It is for a folder that the command has locked. A path from the user is an OutputFile.
class AtomicFile {
 public:
  explicit AtomicFile(const std::string& path) : AtomicFile(path, path + ".partial") {}
  AtomicFile(std::string path, std::string partial);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void rewind();  // what follows is written over the start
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

// Fills a buffer, and gives fewer bytes than asked for only at the end.
using ReadBytes = std::function<size_t(char* into, size_t size)>;
ReadBytes reader_of(std::string_view bytes);

// Bytes that are written once and then read. Past `room`, they move to a temporary file that has no name.
class Spool {
 public:
  static constexpr size_t kUsualRoom = size_t{32} << 20;

  explicit Spool(size_t room = kUsualRoom) : room_(room) {}

  void write(std::string_view bytes);
  int64_t size() const { return size_; }
  MappedFile finish();
  bool is_on_disk() const { return file_ != nullptr; }
  // In place of finish: reads without mapping, so that memory does not grow.
  ReadBytes reader();
  int descriptor();  // of the file, to which the bytes then move

 private:
  void move_to_file();

  size_t room_;
  int64_t size_ = 0;
  std::string memory_;
  std::shared_ptr<std::FILE> file_;
};

// Starts a program on the PATH without a shell, and returns 0 or the error's number. `streams` are the
// descriptors of its standard input, output and error, where -1 is /dev/null.
int spawn(pid_t& process, std::vector<std::string> arguments, std::vector<std::string> environment,
          std::array<int, 3> streams);
// Returns its status, and sets `process` to 0.
int wait_for(pid_t& process);

// Such a program, whose output is read as it comes.
class ChildProcess {
 public:
  // `input` is the descriptor of its standard input; `variable`, as NAME=value, joins its environment.
  explicit ChildProcess(std::vector<std::string> arguments, int input = -1, std::string variable = "");
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  bool started() const { return process_ != 0; }
  size_t read(char* into, size_t size) { return std::fread(into, 1, size, output_); }
  // Waits for it. If it failed, gives the last line of its standard error that speaks of an error.
  std::optional<std::string> failure();

 private:
  Spool errors_;
  std::FILE* output_ = nullptr;
  pid_t process_ = 0;
};

// What dlm leaves in a folder is never that folder's data: it may hold held-out text, and it appears while a
// run is under way.

bool add_output_kind(const FileKind& kind);

// A file of one of those kinds, a log by its name, or where this process's own output goes.
bool is_output(const std::filesystem::path& path);

}  // namespace dlm
