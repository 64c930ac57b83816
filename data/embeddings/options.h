#pragma once

#include <string>

namespace dlm {

// The recipe's [embeddings] table.
struct EmbeddingOptions {
  std::string table;  // none: learn one from the training split
  int width = 0;
};

}  // namespace dlm
