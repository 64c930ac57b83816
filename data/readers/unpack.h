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
  Input(std::string shown_name, ReadBytes source, std::function<void(int64_t)> count)
      : name(std::move(shown_name)), count_unpacked(std::move(count)), source_(std::move(source)) {}

  std::string_view peek(size_t size);  // before the first read
  size_t read(char* into, size_t size);
  // In place of reading, for a format with its index at the end: a descriptor, of a temporary copy if need
  // be.
  int on_disk();

  std::string name;  // of a member: archive.tar/member.txt
  // Is told of all bytes that are made from these, and refuses a file that grows past the limit.
  std::function<void(int64_t)> count_unpacked;
  bool one_of_many = false;  // it may well be a single document
  int descriptor = -1;       // if these are the very bytes of a file on disk

 private:
  ReadBytes source_;
  std::string head_;
  size_t used_ = 0;
  Spool copy_{0};
};

using VisitInput = std::function<void(Input&)>;
using VisitMember = std::function<void(const std::string& member, Input&)>;
using SkipInput = std::function<void(const std::string& name, const std::string& why)>;

// Streams the file, or the members of an archive in the order they are stored.
void unpack(const DataFile& file, const VisitInput& visit, const SkipInput& skip);
// The same, but an archive of several files is refused.
void unpack_one(const std::string& path, const VisitInput& visit);
// The files directly in a zip or tar archive, named as it stores them. Any other file has none.
void for_each_member(const std::string& path, const VisitMember& visit);

// Whether a relative path is hidden, a README or a licence.
bool describes_its_folder(const std::filesystem::path& path);
std::string shown_name(const std::string& path);  // "-" is standard input

}  // namespace dlm
