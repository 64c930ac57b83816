#include "models/additions/copying_start.h"

namespace dlm {
namespace {

constexpr float kMatching = 0.7f, kSharedBias = 1;

}  // namespace

struct CopyingStart::Path {
  int first_output, count, first_input;
  float gain = 1, bias = 0;
  bool gathers = false;
};

CopyingStart::CopyingStart(Parameters& parameters, const NetworkConfig& network, int embedding)
    : parameters_(parameters),
      embedding_(embedding),
      width_(network.width),
      queries_(network.heads * network.head_width()),
      keys_(network.key_heads() * network.head_width()),
      copied_(std::min(embedding_, width_)),
      noisy_(width_ - copied_) {}

Linear CopyingStart::input(const std::string& name, bool is_noisy) const {
  return along(name, embedding_, width_, {{is_noisy ? noisy_ : 0, copied_, 0}});
}

Linear CopyingStart::output(const std::string& name) const {
  return along(name, width_, embedding_, {{0, copied_, 0, 0.5}, {0, copied_, noisy_, 0.5}});
}

Linear CopyingStart::source_keys(const std::string& name) const {
  return along(name, width_, 2 * keys_, {{0, keys_, 0, kMatching, kSharedBias}, {keys_, keys_, 0}});
}

Linear CopyingStart::cross_query(const std::string& name) const {
  return along(name, width_, queries_, {{0, queries_, noisy_, kMatching, kSharedBias}});
}

Linear CopyingStart::cross_out(const std::string& name) const {
  return along(name, queries_, width_,
               {{0, queries_, 0, 0.5f * std::min(copied_, queries_) / queries_, 0, true}});
}

Linear CopyingStart::head(const std::string& name, const EmbeddingTable& table) const {
  const int rows = static_cast<int>(table.rows());
  std::vector<float> weights(int64_t{rows} * width_);
  for (int64_t row = 0; row < rows; ++row) {
    for (const int first : {0, noisy_}) {
      for (int c = 0; c < copied_; ++c)
        weights[row * width_ + first + c] +=
            table.values[row * table.width + c] * Linear::usual_spread(copied_);
    }
  }
  Linear made(parameters_, name, width_, rows, {.values = std::move(weights)});
  made.bias = &parameters_.declare(name + ".bias", 1, rows, Group::kVectors, {});
  return made;
}

// A faint layer, and on top of it these paths.
Linear CopyingStart::along(const std::string& name, int in, int out, const std::vector<Path>& paths) const {
  Init weights = Linear::faint_weights(in);
  std::vector<float> biases(out);
  for (const Path& path : paths) {
    for (int64_t i = 0; i < path.count; ++i) {
      // A narrow output gathers, and a wide one repeats.
      const int64_t row = path.first_output + (path.gathers ? i % copied_ : i);
      weights.additions.emplace_back(row * in + path.first_input + (path.gathers ? i : i % copied_),
                                     path.gain);
      biases[row] = path.bias;
    }
  }
  Linear made(parameters_, name, in, out, weights);
  made.bias = &parameters_.declare(name + ".bias", 1, out, Group::kVectors, {.values = biases});
  return made;
}

}  // namespace dlm
