#pragma once

#include <cstdio>
#include <memory>
#include <string>

namespace dlm {

// The right to write in a folder, held for as long as this object or its process lives.
class FolderLock {
 public:
  // Throws if another process has it.
  explicit FolderLock(const std::string& folder);

  // The lock's file lists what an unfinished command has written there.
  void list(const std::string& name) const;
  void clear_list() const;

 private:
  std::shared_ptr<std::FILE> file_;
};

// A folder that a command fills through AtomicFile. Unless it finishes, its files are removed again: at once,
// or after a kill by the next command that is given the folder. No other file ever is.
class NewFolder {
 public:
  // Throws unless the folder is absent, empty, or holds only such leftovers. `what` is as in "a run".
  static void expect_room(const std::string& path, const char* what);

  NewFolder(std::string path, const char* what);
  NewFolder(const NewFolder&) = delete;
  NewFolder& operator=(const NewFolder&) = delete;
  ~NewFolder();

  std::string operator/(const std::string& name) const { return path_ + "/" + name; }
  void finish();
  // The same, for a folder that goes on being written.
  FolderLock finish_and_keep_lock();

  // AtomicFile calls this before it makes a file.
  static void note(const std::string& file);

 private:
  void remove_leftovers() const;

  std::string path_;
  FolderLock lock_;
};

}  // namespace dlm
