#include "engine/tools/build_facts.h"

#include "commit.h"
#include "version.h"

namespace dlm {
namespace {

std::map<std::string, std::string (*)()>& libraries() {
  static std::map<std::string, std::string (*)()> by_name;
  return by_name;
}

#ifdef __clang__
constexpr const char* kCompiler = "clang " __clang_version__;
#else
constexpr const char* kCompiler = "g++ " __VERSION__;
#endif

}  // namespace

Facts build_facts() {
  Facts facts{{"build.version", DLM_VERSION}, {"build.commit", DLM_COMMIT}, {"build.compiler", kCompiler}};
  for (const auto& [name, version] : libraries()) facts["build." + name] = version();
  return facts;
}

bool add_library(const std::string& name, std::string (*version)()) {
  return libraries().emplace(name, version).second;
}

}  // namespace dlm
