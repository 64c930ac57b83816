#include "data/io/new_folder.h"

#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>

#include "data/io/files.h"
#include "engine/error.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockName = ".lock";

const NewFolder* being_filled = nullptr;

std::set<std::string> leftovers_in(const fs::path& folder) {
  std::set<std::string> names;
  std::ifstream list(folder / kLockName);
  for (std::string name; std::getline(list, name);) {
    if (name.find('/') == std::string::npos) names.insert({name, name + ".partial"});
  }
  return names;
}

// A folder of the user's gets not even a lock.
FolderLock lock_if_free(const std::string& path, const char* what) {
  NewFolder::expect_room(path, what);
  make_folder(path);
  FolderLock lock(path);
  NewFolder::expect_room(path, what);
  return lock;
}

}  // namespace

FolderLock::FolderLock(const std::string& folder) {
  std::FILE* file = std::fopen(concat(folder, "/", kLockName).c_str(), "ae");
  if (file == nullptr) throw InputError(concat(folder, ": cannot write: ", std::strerror(errno)));
  file_.reset(file, std::fclose);
  // Any other failure means a file system without locks, which is no reason not to work.
  if (flock(fileno(file), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    throw InputError(folder + ": another dlm is writing in this folder");
}

void FolderLock::list(const std::string& name) const {
  std::fprintf(file_.get(), "%s\n", name.c_str());
  std::fflush(file_.get());
}

void FolderLock::clear_list() const {
  expect(ftruncate(fileno(file_.get()), 0) == 0, kLockName, ": cannot write: ", std::strerror(errno));
  fsync(fileno(file_.get()));
}

void NewFolder::expect_room(const std::string& path, const char* what) {
  if (!is_present(path)) return;
  const std::set<std::string> leftovers = leftovers_in(path);
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, error)) {
    const std::string name = entry.path().filename();
    if (name != kLockName && !leftovers.contains(name))
      throw InputError(concat(path, ": not empty; ", what, " needs a new or empty folder"));
  }
  if (error) throw InputError(concat(path, ": cannot hold ", what, ": ", error.message()));
}

NewFolder::NewFolder(std::string path, const char* what)
    : path_(std::move(path)), lock_(lock_if_free(path_, what)) {
  expect(being_filled == nullptr, "a command fills one folder at a time");
  remove_leftovers();
  lock_.clear_list();
  being_filled = this;
}

NewFolder::~NewFolder() {
  if (being_filled != this) return;
  being_filled = nullptr;
  remove_leftovers();
}

void NewFolder::remove_leftovers() const {
  for (const std::string& name : leftovers_in(path_)) unlink((*this / name).c_str());
}

void NewFolder::finish() {
  finish_and_keep_lock();
  unlink((*this / kLockName).c_str());
}

FolderLock NewFolder::finish_and_keep_lock() {
  lock_.clear_list();
  being_filled = nullptr;
  return lock_;
}

void NewFolder::note(const std::string& file) {
  const fs::path path = fs::absolute(file);
  std::error_code absent;
  if (being_filled != nullptr && fs::equivalent(path.parent_path(), being_filled->path_, absent))
    being_filled->lock_.list(path.filename());
}

}  // namespace dlm
