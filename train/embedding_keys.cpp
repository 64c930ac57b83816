#include "train/recipe_keys.h"

namespace dlm {

std::vector<RecipeKey> embedding_keys(Recipe& recipe) {
  EmbeddingOptions& embeddings = recipe.embeddings;
  // clang-format off
  return {
      {"embeddings.table", &embeddings.table,
       "a folder from dlm embed, a model's folder or name, or a GloVe file; empty: learn one from the data"},
      {"embeddings.width", &embeddings.width, "0: the named table's, or the network's for a learned one", 0, kWidest},
      {"embeddings.cut", &embeddings.cut, "keep only the rows of the tokens that training uses"},
      {"embeddings.learner", &embeddings.learner, "an SVD of the counts' positive PMI, or GloVe", 0, 0, {"ppmi", "glove"}},
      {"embeddings.window", &embeddings.window, "the tokens on each side that a learner counts", 1, 64},
      {"embeddings.random_share", &embeddings.random_share,
       "of each row's squared norm, which is random; -1: 0.5 for a learned table, else 0", -1, 1},
      {"embeddings.rare_count", &embeddings.rare_count,
       "a learned row whose token occurs this often keeps half as much of what was learned", 0, 1e9},
      {"embeddings.norms", &embeddings.norms, "of the rows; auto: equal for a learned table", 0, 0, {"auto", "equal", "kept"}},
      {"embeddings.standardise", &embeddings.standardise,
       "to mean 0 and deviation 1, over the whole table or for each feature", 0, 0, {"scalar", "feature", "none"}},
  };
  // clang-format on
}

}  // namespace dlm
