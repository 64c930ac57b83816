#pragma once

#include "train/recipe.h"

namespace dlm {

// Table by table, with the papers' keys before ours in each.
RecipeKeys keys_of(Recipe& recipe);

// The tables that methods bring, each with its dot, in the order of their names.
KeyNames method_tables();
// Whether a method declares this key, and the recipe's does not.
bool is_another_methods(const std::string& key, const Recipe& recipe);

}  // namespace dlm
