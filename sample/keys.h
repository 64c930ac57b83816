#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

// How a recipe's keys are declared, by the methods here and by train/ for the tables that they share.
namespace dlm {

// One key of a recipe, tied to its field.
struct RecipeKey {
  std::string name;
  std::variant<bool*, int*, int64_t*, double*, std::string*, std::vector<std::string>*> field;
  const char* help;
  double least = 0, most = 0;        // for a number
  std::vector<std::string> choices;  // for text; empty allows any
  bool is_ours = false;              // the papers have no such setting
};
using RecipeKeys = std::vector<RecipeKey>;

constexpr double kWidest = 1 << 16, kLongest = 1 << 20, kMost = INT32_MAX, kBelowOne = 0.999999999;

inline RecipeKeys with_ours(RecipeKeys keys, const RecipeKeys& ours) {
  for (const RecipeKey& key : ours) keys.emplace_back(key).is_ours = true;
  return keys;
}

// A name that ends in a dot is a whole table.
using KeyNames = std::vector<std::string>;

inline bool is_listed(const KeyNames& list, const std::string& key) {
  return std::ranges::any_of(list, [&](const std::string& name) {
    return name.ends_with('.') ? key.starts_with(name) : key == name;
  });
}

// The keys have an effect only if the condition holds.
struct Scope {
  KeyNames keys;
  bool holds;
  std::string otherwise;
};
using Scopes = std::vector<Scope>;

}  // namespace dlm
