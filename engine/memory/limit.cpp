#include "engine/memory/limit.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace dlm {

int64_t container_memory_limit(const std::string& cgroup, const std::string& membership) {
  int64_t least = INT64_MAX;
  std::ifstream groups(membership);
  for (std::string line;
       std::getline(groups, line);) {  // "0::/path" in version 2, "4:memory:/path" in version 1
    const bool is_first_version = line.find(":memory:") != std::string::npos;
    if (!is_first_version && !line.starts_with("0::")) continue;
    for (std::filesystem::path group = line.substr(line.find('/'));; group = group.parent_path()) {
      std::ifstream file(is_first_version
                             ? concat(cgroup, "/memory", group.string(), "/memory.limit_in_bytes")
                             : concat(cgroup, group.string(), "/memory.max"));
      if (int64_t limit = 0; file >> limit) least = std::min(least, limit);
      if (!group.has_relative_path()) break;
    }
  }
  return least;
}

}  // namespace dlm
