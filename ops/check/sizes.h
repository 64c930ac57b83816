#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace dlm {

// The sizes that a user asked for, such as "rows=64,mask=causal". Whoever builds from them names each one
// that it takes, with its default.
class Sizes {
 public:
  explicit Sizes(const std::string& text = "");

  int32_t count(const char* name, int64_t otherwise, int64_t least = 1, int64_t most = 1 << 24);
  bool flag(const char* name, bool otherwise = false) { return count(name, otherwise ? 1 : 0, 0, 1) != 0; }
  bool has(const char* name) const { return given_.contains(name); }
  // The first choice is the default.
  std::string word(const char* name, const std::vector<std::string>& choices);

  // Every size that was taken, spelt as it would be given. Throws if one was given and never taken.
  std::string finish() const;

 private:
  std::map<std::string, std::string> given_;
  std::string taken_;
};

}  // namespace dlm
