#pragma once

#include <cstdio>
#include <functional>

#include "data/files.h"

namespace dlm {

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
  ReadBytes reader(int64_t offset = 0);
  int descriptor();  // of the file, to which the bytes then move

 private:
  void move_to_file();

  size_t room_;
  int64_t size_ = 0;
  std::string memory_;
  std::shared_ptr<std::FILE> file_;
};

}  // namespace dlm
