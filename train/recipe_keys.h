#pragma once

#include <variant>

#include "train/recipe.h"

namespace dlm {

// One key of a recipe, tied to its field.
struct RecipeKey {
  std::string name;
  std::variant<bool*, int*, int64_t*, double*, std::string*, std::vector<std::string>*> field;
  const char* help;
  double least = 0, most = 0;        // for a number
  std::vector<std::string> choices;  // for text; empty allows any
};

constexpr double kWidest = 1 << 16, kLongest = 1 << 20, kMost = INT32_MAX, kBelowOne = 0.999999999;

// Table by table.
std::vector<RecipeKey> keys_of(Recipe& recipe);

// Parts of that list.
std::vector<RecipeKey> smoothie_keys(Recipe& recipe);
std::vector<RecipeKey> embedding_keys(Recipe& recipe);

}  // namespace dlm
