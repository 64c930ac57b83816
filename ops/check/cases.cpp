#include "ops/check/cases.h"

#include <algorithm>
#include <cstring>
#include <filesystem>

namespace dlm {
namespace {

std::vector<OpCases>& registry() {
  static std::vector<OpCases> by_name;
  return by_name;
}

}  // namespace

bool add_cases(OpCases cases, const char* file) {
  cases.folder = std::filesystem::path(file).parent_path().filename();
  const auto later = [&cases](const OpCases& other) { return std::strcmp(other.op, cases.op) > 0; };
  registry().insert(std::find_if(registry().begin(), registry().end(), later), cases);
  return true;
}

const std::vector<OpCases>& all_cases() { return registry(); }

const OpCases* find_cases(const std::string& op) {
  auto found = std::ranges::find(registry(), op, &OpCases::op);
  if (found == registry().end()) found = std::ranges::find(registry(), op, &OpCases::folder);
  return found == registry().end() ? nullptr : &*found;
}

std::string op_names() {
  std::string names;
  for (const OpCases& cases : registry()) names += concat(names.empty() ? "" : ", ", cases.op);
  return names;
}

std::vector<int32_t> Trial::integers(int64_t count, int32_t least, int32_t most) {
  std::vector<int32_t> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = least + stream().below(most - least + 1, i);
  return values;
}

Tensor Trial::row_ids(int64_t rows) {
  std::vector<int32_t> ids;
  for (int32_t row = 0; row < rows; ++row) ids.insert(ids.end(), {100 + row / 5, row % 5});
  return upload(device(), ids, 2);
}

}  // namespace dlm
