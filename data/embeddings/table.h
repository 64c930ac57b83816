#pragma once

#include <vector>

#include "data/tokenizer/tokenizer.h"

namespace dlm {

// A fixed table of token embeddings, E. It may be cut to a part of its tokenizer's vocabulary.
struct EmbeddingTable {
  int width = 0;
  std::vector<float> values;  // [rows, width]
  std::vector<Token> tokens;  // each row's token, ascending

  int64_t rows() const { return std::ssize(tokens); }
};

}  // namespace dlm
