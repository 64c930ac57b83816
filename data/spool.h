#pragma once

#include <cstdio>

#include "data/files.h"

namespace dlm {

// Bytes that are written once and then read. Past `room`, they move to a temporary file that has no name.
class Spool {
 public:
  static constexpr size_t kUsualRoom = size_t{32} << 20;

  explicit Spool(size_t room = kUsualRoom) : room_(room) {}

  void write(std::string_view bytes);
  MappedFile finish();

 private:
  size_t room_;
  std::string memory_;
  std::shared_ptr<std::FILE> file_;
};

}  // namespace dlm
