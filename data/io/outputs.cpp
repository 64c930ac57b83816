#include "data/io/files.h"

#include <algorithm>
#include <fstream>
#include <vector>

namespace dlm {
namespace {

namespace fs = std::filesystem;

std::vector<FileKind>& kinds() {
  static std::vector<FileKind> all;
  return all;
}

bool is_log(const fs::path& path) {
  const std::string name = path.filename();
  std::error_code unreadable;
  return path.extension() == ".log" || name == "nohup.out" ||
         (name.starts_with("slurm-") && name.ends_with(".out")) ||
         fs::equivalent(path, "/dev/stdout", unreadable) || fs::equivalent(path, "/dev/stderr", unreadable);
}

// A page's first bytes, or the first line of JSON lines.
std::string head_of(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  const int first = file.peek();
  if (first != '{' && first != '<') return "";
  std::string head(1 << 16, '\0');
  file.read(head.data(), std::ssize(head));
  head.resize(file.gcount());
  return first == '{' ? head.substr(0, head.find('\n')) : head;
}

}  // namespace

bool add_output_kind(const FileKind& kind) {
  kinds().push_back(kind);
  return true;
}

bool is_output(const fs::path& path) {
  if (is_log(path)) return true;
  const std::string head = head_of(path);
  return !head.empty() &&
         std::ranges::any_of(kinds(), [&](const FileKind& kind) { return kind.holds(head); });
}

}  // namespace dlm
