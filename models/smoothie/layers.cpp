// The names, shapes and first values of the parameters of Smoothie's network.
#include <optional>

#include "models/additions/copying_start.h"
#include "models/smoothie/network.h"
#include "ops/rope/rope.h"

namespace dlm {

// A block's matrices are neighbours, from `qkv` to `down`.
class SmoothieNetwork::Builder {
 public:
  Builder(Parameters& parameters, const ModelConfig& config, int embedding)
      : parameters_(parameters),
        network_(config.network),
        smoothie_(config.own.of<SmoothieConfig>()),
        embedding_(embedding),
        width_(network_.width),
        queries_(network_.heads * network_.head_width()),
        keys_(network_.key_heads() * network_.head_width()) {
    if (smoothie_.copying_start) copying_.emplace(parameters, network_, embedding);
  }

  Linear dense(const std::string& name, int in, int out) const {
    return {parameters_, name, in, out, Linear::usual_spread(in), true};
  }

  Linear output() const {
    return projects() ? dense_or(&CopyingStart::output, "output", width_, embedding_) : Linear();
  }

  std::vector<Linear> source_keys() const {
    std::vector<Linear> made;
    parameters_.declare_blocks([&] {
      for (int layer = 0; layer < network_.layers; ++layer) {
        const std::string name = concat("blocks.", layer, ".source_keys");
        made.push_back(dense_or(&CopyingStart::source_keys, name, width_, 2 * keys_));
      }
    });
    return made;
  }

  Stack stack(const std::string& name, int layers, bool denoises, bool conditional) {
    Stack made;
    if (projects())
      made.input = dense_or(&CopyingStart::input, name + ".input", embedding_, width_, denoises);
    parameters_.declare_blocks([&] {
      for (int layer = 0; layer < layers; ++layer)
        made.blocks.push_back(block(concat(name, ".", layer, "."), denoises, conditional));
    });
    if (smoothie_.pre_norm) move_norms_forward(made, norm(name + ".final_norm"), denoises);
    return made;
  }

 private:
  // With smoothie.copying_start, which is ours, `start` makes the layer instead.
  template <class Start, class... Arguments>
  Linear dense_or(Start start, const std::string& name, int in, int out, Arguments... arguments) const {
    return copying_ ? std::invoke(start, *copying_, name, arguments...) : dense(name, in, out);
  }

  // Ours, for smoothie.pre_norm. A branch's norm comes before it, so it follows the sum before its own.
  static void move_norms_forward(Stack& stack, Norm next, bool denoises) {
    for (auto block = stack.blocks.rbegin(); block != stack.blocks.rend(); ++block) {
      std::swap(next, block->after_mlp);
      if (block->after_cross.gain != nullptr) std::swap(next, block->after_cross);
      std::swap(next, block->after_attention);
      if (denoises) std::swap(next, block->after_entry);
    }
    stack.after_input = next;
  }

  Norm norm(const std::string& name) const {
    return {&parameters_.declare(name + ".gain", 1, width_, Group::kVectors, {1}),
            &parameters_.declare(name + ".bias", 1, width_, Group::kVectors, {})};
  }

  // Between the embeddings' width and the network's. The authors' network has no such projections.
  bool projects() const { return embedding_ != width_ || smoothie_.pre_norm; }

  Block block(const std::string& name, bool denoises, bool conditional) {
    constexpr uint32_t kBranches = 3;
    Block made{.site = kBranches * blocks_++};
    made.qkv = dense(name + "qkv", width_, queries_ + 2 * keys_);
    made.out = dense(name + "out", queries_, width_);
    made.after_attention = norm(name + "attention_norm");
    if (denoises) made.time = dense(name + "time", width_, width_);
    if (denoises && smoothie_.self_conditioning > 0) made.previous = dense(name + "previous", width_, width_);
    if (conditional) {
      made.cross_query = dense_or(&CopyingStart::cross_query, name + "cross_query", width_, queries_);
      made.cross_out = dense_or(&CopyingStart::cross_out, name + "cross_out", queries_, width_);
      made.after_cross = norm(name + "cross_norm");
    }
    made.up = dense(name + "up", width_, network_.hidden_width());
    made.down = dense(name + "down", network_.hidden_width(), width_);
    made.after_mlp = norm(name + "mlp_norm");
    return made;
  }

  Parameters& parameters_;
  NetworkConfig network_;
  SmoothieConfig smoothie_;
  int embedding_, width_, queries_, keys_;
  std::optional<CopyingStart> copying_;
  uint32_t blocks_ = 0;
};

SmoothieNetwork::SmoothieNetwork(Parameters& parameters, Device& device, const ModelConfig& config,
                                 int embedding, int positions, bool conditional, bool regresses)
    : parameters_(parameters), device_(device), config_(config.network), embedding_(embedding) {
  constexpr float kUnitSpread = 1.7320508f;  // a standard deviation of 1
  const auto smoothie = config.own.of<SmoothieConfig>();
  const int width = config_.width;
  pre_norm_ = smoothie.pre_norm;
  self_conditioned_ = smoothie.self_conditioning > 0;
  // Beside rotary positions, the learned ones start faint.
  positions_ = &parameters.declare_positions("positions.weight", positions, width,
                                             {0, smoothie.rotary ? kUnitSpread / 10 : kUnitSpread});
  if (smoothie.rotary) angles_ = rope_table(device, positions, config_.head_width(), config_.rope_base);
  Builder build(parameters, config, embedding);
  decoder_ = build.stack("blocks", config_.layers, true, conditional);
  if (self_conditioned_) previous_ = build.stack("previous", smoothie.self_conditioning_layers, false, false);
  if (conditional) {
    source_ = build.stack("source", smoothie.encoder_layers, false, false);
    source_keys_ = build.source_keys();
  }
  time_in_ = build.dense("time_in", width, 2 * width);
  time_out_ = build.dense("time_out", 2 * width, width);
  if (regresses) output_ = build.output();
}

}  // namespace dlm
