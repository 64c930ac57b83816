#include "train/recipe_keys.h"

namespace dlm {

std::vector<RecipeKey> embedding_keys(Recipe& recipe) {
  EmbeddingOptions& embeddings = recipe.embeddings;
  // clang-format off
  return {
      {"embeddings.table", &embeddings.table, "a folder from dlm embed, or a model name; empty: learn one"},
      {"embeddings.width", &embeddings.width, "0: the named table's, or the network's for a learned one", 0, kWidest},
  };
  // clang-format on
}

}  // namespace dlm
