#include "models/additions/aligned_start.h"

namespace dlm::aligned_start {
namespace {

constexpr float kMatching = 0.7f, kPassing = 0.5f;

struct Diagonal {
  int rows;
  float gain;
};

// Faint weights, and on top of them one diagonal below another.
Linear diagonals(Parameters& parameters, const std::string& name, int in,
                 const std::vector<Diagonal>& parts) {
  int out = 0;
  Init weights = Linear::faint_weights(in);
  for (const Diagonal& part : parts) {
    for (int i = 0; i < part.rows; ++i, ++out)
      weights.additions.emplace_back(int64_t{out} * in + i % in, part.gain);
  }
  return {parameters, name, in, out, weights};
}

}  // namespace

Linear qkv(Parameters& parameters, const std::string& name, const NetworkConfig& config) {
  const int queries = config.heads * config.head_width(), keys = config.key_heads() * config.head_width();
  return diagonals(parameters, name, config.width,
                   {{queries, kMatching}, {keys, kMatching}, {keys, kPassing}});
}

Linear out(Parameters& parameters, const std::string& name, const NetworkConfig& config) {
  return diagonals(parameters, name, config.heads * config.head_width(), {{config.width, kPassing}});
}

}  // namespace dlm::aligned_start
