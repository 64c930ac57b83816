#pragma once

#include <string>

namespace dlm {

// The recipe's [embeddings] table. `dlm recipes --keys` describes each key.
struct EmbeddingOptions {
  std::string table;  // none: learn one from the training split
  int width = 0;
  bool cut = false;
  std::string learner = "ppmi";
  int window = 2;
  double random_share = -1, rare_count = 4;
  std::string norms = "auto", standardise = "scalar";
};

}  // namespace dlm
