#include "data/io/files.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "engine/error.h"

namespace dlm {
namespace {

std::string temporary_folder() {
  const char* chosen = std::getenv("TMPDIR");
  return chosen != nullptr && *chosen != 0 ? chosen : "/tmp";
}

[[noreturn]] void cannot_write() {
  const char* cause = std::strerror(errno);
  throw Error(concat(temporary_folder(), ": cannot write a temporary file: ", cause,
                     "; set TMPDIR to a folder with room"));
}

}  // namespace

ReadBytes reader_of(std::string_view bytes) {
  return [bytes](char* into, size_t size) mutable {
    const size_t got = bytes.copy(into, size);
    bytes.remove_prefix(got);
    return got;
  };
}

void Spool::write(std::string_view bytes) {
  size_ += std::ssize(bytes);
  if (!file_ && memory_.size() + bytes.size() <= room_) {
    memory_ += bytes;
    return;
  }
  move_to_file();
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) cannot_write();
}

void Spool::move_to_file() {
  if (file_) return;
  std::string path = temporary_folder() + "/dlm-XXXXXX";
  std::FILE* file = fdopen(mkstemp(path.data()), "w+");
  if (file == nullptr) cannot_write();
  file_.reset(file, std::fclose);
  unlink(path.c_str());
  const std::string held = std::exchange(memory_, {});
  if (std::fwrite(held.data(), 1, held.size(), file) != held.size()) cannot_write();
}

int Spool::descriptor() {
  move_to_file();
  if (std::fflush(file_.get()) != 0) cannot_write();
  return fileno(file_.get());
}

ReadBytes Spool::reader() {
  if (!file_) return reader_of(memory_);
  return [file = descriptor(), offset = off_t{0}](char* into, size_t size) mutable {
    const ssize_t got = pread(file, into, size, offset);
    expect(got >= 0, "cannot read a temporary file: ", std::strerror(errno));
    offset += got;
    return static_cast<size_t>(got);
  };
}

MappedFile Spool::finish() {
  if (!file_) {
    const auto memory = std::make_shared<std::string>(std::move(memory_));
    return {memory, *memory};
  }
  return map_file(concat("/dev/fd/", descriptor()));
}

}  // namespace dlm
