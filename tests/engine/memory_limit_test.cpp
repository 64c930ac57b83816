#include <filesystem>

#include "engine/memory/limit.h"
#include "tests/catch.h"
#include "tests/scratch_folder.h"

namespace dlm {
namespace {

TEST_CASE("a container's memory limit is the least of its groups'") {
  const ScratchFolder folder;
  const std::string root = std::filesystem::path(folder.write("memory.max", "max\n")).parent_path();
  const auto limit = [&](const char* groups) {
    return container_memory_limit(root, folder.write("self", groups));
  };
  std::filesystem::create_directories(root + "/job/step");
  std::filesystem::create_directories(root + "/memory");
  folder.write("job/memory.max", "3000\n");
  folder.write("job/step/memory.max", "max\n");
  folder.write("memory/memory.limit_in_bytes", "2000\n");
  CHECK(limit("0::/\n") == INT64_MAX);
  CHECK(limit("0::/job/step\n") == 3000);
  CHECK(limit("5:cpu:/job\n4:memory:/docker/hidden\n") == 2000);
}

}  // namespace
}  // namespace dlm
