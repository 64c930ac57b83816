#pragma once

#include <map>
#include <string>

namespace dlm {

// Named values that two runs or two ranks can be compared by.
using Facts = std::map<std::string, std::string>;

// build.version, build.commit, build.compiler, and build.NAME for each library that has added itself.
Facts build_facts();
bool add_library(const std::string& name, std::string (*version)());

}  // namespace dlm
