#include "data/io/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <mutex>
#include <optional>
#include <random>
#include <set>

#include "data/io/new_folder.h"
#include "engine/error.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;

// The same for all the names and links of a regular file.
using Identity = std::pair<dev_t, ino_t>;

std::optional<Identity> identity_of(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  return Identity(status.st_dev, status.st_ino);
}

// What this process has read, and what it is going to write.
struct Ledger {
  std::mutex mutex;
  std::set<std::string> inputs;  // by name, because a deleted file's identity is given to another
  std::set<const OutputFile*> outputs;
};

Ledger& ledger() {
  static auto* const only = new Ledger;  // outlives the commands, which are static too
  return *only;
}

class Descriptor {
 public:
  Descriptor(const std::string& path, int flags) : number_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  operator int() const { return number_; }

 private:
  int number_;
};

[[noreturn]] void cannot_write(const std::string& path) {
  throw Error(concat(path, ": cannot write: ", std::strerror(errno)));
}

void write_all(int descriptor, std::span<const std::byte> bytes, const std::string& path) {
  constexpr size_t kLargestWrite = size_t{1} << 30;  // macOS refuses 2 GiB at once
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), std::min(bytes.size(), kLargestWrite));
    if (written < 0 && errno != EINTR) cannot_write(path);
    if (written > 0) bytes = bytes.subspan(written);
  }
}

fs::file_status status_of(const std::string& path) {
  std::error_code unreadable;
  return fs::status(path, unreadable);
}

// Where a path leads, whether or not a file is there yet.
std::string followed(fs::path path) {
  constexpr int kMostLinks = 40;
  std::error_code error;
  for (int links = 0; links < kMostLinks && fs::is_symlink(path, error); ++links)
    path = path.parent_path() / fs::read_symlink(path, error);
  const fs::path plain = fs::weakly_canonical(fs::absolute(path), error);
  return error ? path : plain;
}

// A name that no file of the user's has, and no other process's.
std::string spare_name_beside(const std::string& path) {
  std::random_device random;
  return fs::path(path).replace_filename(concat(".dlm-", random(), "-", random(), ".partial"));
}

MappedFile map_unnoted(const std::string& path) {
  const Descriptor descriptor(path, O_RDONLY | O_NONBLOCK);
  if (descriptor < 0) throw InputError(concat(path, ": cannot read: ", std::strerror(errno)));
  struct stat status {};
  const bool regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  const size_t size = regular ? status.st_size : 0;
  void* address = size > 0 ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : nullptr;
  if (!regular) throw InputError(concat(path, ": cannot read: not a regular file"));
  if (size == 0) return {};
  if (address == MAP_FAILED) throw InputError(concat(path, ": cannot read: ", std::strerror(errno)));
  return {std::shared_ptr<void>(address, [size](void* mapped) { munmap(mapped, size); }),
          {static_cast<const char*>(address), size}};
}

}  // namespace

bool is_present(const std::string& path) { return fs::exists(status_of(path)); }
bool is_folder(const std::string& path) { return fs::is_directory(status_of(path)); }
bool is_file(const std::string& path) { return fs::is_regular_file(status_of(path)); }

void make_folder(const std::string& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) throw InputError(concat(path, ": cannot create: ", error.message()));
}

void note_input(const std::string& path) {
  const std::string name = path == "-" ? "/dev/stdin" : path;
  const std::optional<Identity> identity = identity_of(name);
  if (!identity) return;
  const std::lock_guard lock(ledger().mutex);
  ledger().inputs.insert(name);
  for (const OutputFile* output : ledger().outputs) {
    if (identity_of(output->target_) == identity) output->refuse("this command reads that file");
  }
}

MappedFile map_file(const std::string& path) {
  note_input(path);
  return map_unnoted(path);
}

std::string read_file(const std::string& path) { return std::string(map_file(path).bytes); }

AtomicFile::AtomicFile(std::string path, std::string partial)
    : path_(std::move(path)), partial_(std::move(partial)) {
  NewFolder::note(path_);
  unlink(partial_.c_str());  // a link left there must not be written through
  descriptor_ = open(partial_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) throw InputError(concat(path_, ": cannot write: ", std::strerror(errno)));
  if (struct stat old{}; stat(path_.c_str(), &old) == 0) fchmod(descriptor_, old.st_mode & 0777);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ < 0) return;
  close(descriptor_);
  unlink(partial_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) { write_all(descriptor_, bytes, path_); }

void AtomicFile::rewind() { lseek(descriptor_, 0, SEEK_SET); }

void AtomicFile::commit() {
  if (fsync(descriptor_) != 0 || std::rename(partial_.c_str(), path_.c_str()) != 0) cannot_write(path_);
  close(descriptor_);
  descriptor_ = -1;
  fsync(Descriptor(fs::absolute(path_).parent_path(), O_RDONLY));  // or a power cut may undo the rename
}

void write_file(const std::string& path, std::string_view text) {
  AtomicFile file(path);
  file.write(text);
  file.commit();
}

void append_lines(const std::string& path, std::string_view lines) {
  const Descriptor file(path, O_RDWR | O_CREAT | O_APPEND);
  if (file < 0) cannot_write(path);
  flock(file, LOCK_EX);  // fails only on a file system without locks
  char last = '\n';
  const off_t size = lseek(file, 0, SEEK_END);
  if (size > 0 && pread(file, &last, 1, size - 1) < 0) cannot_write(path);
  const std::string text = concat(last == '\n' ? "" : "\n", lines, lines.ends_with('\n') ? "" : "\n");
  write_all(file, std::as_bytes(std::span(text)), path);
}

OutputFile::OutputFile(std::string flag, std::string path, FileKind kind)
    : flag_(std::move(flag)), path_(std::move(path)), kind_(kind) {
  if (path_.empty()) throw InputError(flag_ + " needs a file's name");
  if (fs::is_fifo(status_of(path_)) || fs::is_character_file(status_of(path_))) return;
  target_ = followed(path_);
  const std::lock_guard lock(ledger().mutex);
  for (const OutputFile* other : ledger().outputs) {
    if (other->target_ == target_) refuse(concat(other->flag_, " writes that file too"));
  }
  expect_replaceable();
  if (access(fs::path(target_).parent_path().c_str(), W_OK | X_OK) != 0)
    throw InputError(concat(flag_, " ", path_, ": cannot write: ", std::strerror(errno)));
  ledger().outputs.insert(this);
}

OutputFile::~OutputFile() {
  const std::lock_guard lock(ledger().mutex);
  ledger().outputs.erase(this);
}

void OutputFile::write(std::string_view text) const {
  if (target_.empty()) {
    const Descriptor stream(path_, O_WRONLY);
    if (stream < 0) cannot_write(path_);
    return write_all(stream, std::as_bytes(std::span(text)), path_);
  }
  const std::lock_guard lock(ledger().mutex);
  expect_replaceable();  // hours may have passed
  AtomicFile file(target_, spare_name_beside(target_));
  file.write(text);
  file.commit();
}

void OutputFile::expect_replaceable() const {
  std::error_code error;
  if (path_.ends_with('/') || fs::is_directory(target_, error)) refuse("that is a folder");
  if (fs::symlink_status(target_, error).type() == fs::file_type::not_found) return;
  const std::optional<Identity> identity = identity_of(target_);
  if (!identity) refuse(error ? error.message() : "that is not a regular file");
  for (const std::string& input : ledger().inputs) {
    if (identity_of(input) == identity) refuse("this command reads that file");
  }
  if (identity == identity_of("/dev/stdout") || identity == identity_of("/dev/stderr"))
    refuse("this command prints into that file");
  const MappedFile file = map_unnoted(target_);
  if (!file.bytes.empty() && !kind_.holds(file.bytes)) refuse(concat("it exists and is not ", kind_.name));
  if (access(target_.c_str(), W_OK) != 0) refuse("it is read-only");
}

void OutputFile::refuse(std::string_view cause) const {
  throw InputError(concat(flag_, " ", path_, ": ", cause, "; give another name"));
}

}  // namespace dlm
