#pragma once

#include <string>

namespace dlm {

// The recipe's [embeddings] table. `dlm recipes --keys` describes each key.
struct EmbeddingOptions {
  std::string table;  // none: learn one from the training split
  int width = 0;
  std::string standardise = "scalar";

  // Ours, for small models and for data that has no pretrained table.
  bool cut = false;
  std::string learner = "ppmi";
  double random_share = -1;
  std::string norms = "auto";
};

}  // namespace dlm
