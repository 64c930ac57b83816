#pragma once

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "engine/error.h"

namespace dlm {

// A temporary folder that is removed with its contents. It links without data/, as the engine's tests must.
class ScratchFolder {
 public:
  ScratchFolder() : path_(std::filesystem::temp_directory_path() / "dlm-test-XXXXXX") {
    expect(mkdtemp(path_.data()) != nullptr, "cannot create ", path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

  std::string write(const std::string& name, std::string_view text) const {
    std::filesystem::remove(*this / name);  // it may be mapped
    expect((std::ofstream(*this / name) << text << std::flush).good(), "cannot write ", name);
    return *this / name;
  }

 private:
  std::string path_;
};

}  // namespace dlm
