#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "data/io/files.h"
#include "data/readers/records.h"

namespace dlm {

// The bytes of one file, out of any compression and archives around it.
class Input {
 public:
  Input(std::string shown_name, ReadBytes source) : name(std::move(shown_name)), source_(std::move(source)) {}

  std::string_view peek(size_t size);  // before the first read
  size_t read(char* into, size_t size);

  std::string name;          // of a member: archive.tar/member.txt
  bool one_of_many = false;  // it may well be a single document
  int descriptor = -1;       // if these are the very bytes of a file on disk

 private:
  ReadBytes source_;
  std::string head_;
  size_t used_ = 0;
};

using VisitInput = std::function<void(Input&)>;
using SkipInput = std::function<void(const std::string& name, const std::string& why)>;

// Streams the file, or the members of an archive in the order they are stored. Nothing is written to disk.
void unpack(const DataFile& file, const VisitInput& visit, const SkipInput& skip);
// The same, but an archive of several files is refused.
void unpack_one(const std::string& path, const VisitInput& visit);

std::string shown_name(const std::string& path);  // "-" is standard input

}  // namespace dlm
