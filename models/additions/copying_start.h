#pragma once

#include "data/embeddings/table.h"
#include "models/config.h"
#include "ops/matmul/linear.h"

namespace dlm {

// Ours, for smoothie.copying_start: layers of Smoothie's network that start as a copier. A source's embedding
// takes the first columns of the residual stream, and the noisy one the last. Cross-attention matches the
// two, and passes the source's on. Its queries and keys share a bias, with which rotary positions turn it to
// the same place and its neighbours.
class CopyingStart {
 public:
  CopyingStart(Parameters& parameters, const NetworkConfig& network, int embedding);

  Linear input(const std::string& name, bool is_noisy) const;
  Linear output(const std::string& name) const;
  Linear source_keys(const std::string& name) const;
  Linear cross_query(const std::string& name) const;
  Linear cross_out(const std::string& name) const;
  // Simplex's. A logit begins as the token's embedding times the two in the residual stream, over sqrt(d). A
  // random head would have to learn each token before it could copy it.
  Linear head(const std::string& name, const EmbeddingTable& table) const;

 private:
  struct Path;
  Linear along(const std::string& name, int in, int out, const std::vector<Path>& paths) const;

  Parameters& parameters_;
  int embedding_, width_, queries_, keys_;
  int copied_, noisy_;  // how many columns are copied, and where the noisy embedding's start
};

}  // namespace dlm
