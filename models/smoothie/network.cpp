#include "models/smoothie/network.h"

#include <optional>

#include "models/additions/copying_start.h"
#include "ops/copy/copy.h"
#include "ops/dropout/dropout.h"
#include "ops/norm/norm.h"
#include "ops/rope/rope.h"

namespace dlm {
namespace {

constexpr float kNormEps = 1e-5f;
constexpr float kUnitSpread = 1.7320508f;  // a standard deviation of 1
constexpr double kLongestPeriod = 10000;
constexpr uint32_t kBranches = 3;
constexpr MaskRule kSeeAll{MaskRule::kEverything};

}  // namespace

TextRows::TextRows(Device& device, const std::vector<int32_t>& numbers, const std::vector<int32_t>& lengths) {
  std::vector<Sequence> sequences;
  std::vector<int32_t> places, owners, names;
  for (int32_t i = 0; i < std::ssize(lengths); ++i) {
    const auto first = static_cast<int32_t>(places.size());
    extents.push_back({first, lengths[i]});
    sequences.push_back({first, lengths[i], first, lengths[i], lengths[i]});
    for (int32_t place = 0; place < lengths[i]; ++place) {
      places.push_back(place);
      owners.push_back(i);
      names.insert(names.end(), {numbers[i], place});
    }
  }
  mask = Mask(device, kSeeAll, sequences);
  position = RowIndex(device, places);
  text = RowIndex(device, owners);
  ids = upload(device, names, 2);
}

// Declares the parameters. A block's matrices are neighbours, from `qkv` to `down`.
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

  // Between the embeddings' width and the network's. The authors' has no such projections.
  Linear input(const std::string& name, bool is_noisy) const {
    if (!projects()) return {};
    return copying_ ? copying_->input(name, is_noisy) : dense(name, embedding_, width_);
  }
  Linear output() const {
    if (!projects()) return {};
    return copying_ ? copying_->output("output") : dense("output", width_, embedding_);
  }

  Linear source_keys(const std::string& name) const {
    return copying_ ? copying_->source_keys(name) : dense(name, width_, 2 * keys_);
  }

  Stack stack(const std::string& name, int layers, bool denoises, bool conditional) {
    Stack made{input(name + ".input", denoises)};
    for (int layer = 0; layer < layers; ++layer)
      made.blocks.push_back(block(concat(name, ".", layer, "."), denoises, conditional));
    if (smoothie_.pre_norm) made.final_norm = norm(name + ".final_norm");
    return made;
  }

 private:
  Norm norm(const std::string& name) const {
    return {&parameters_.declare(name + ".gain", 1, width_, Group::kVectors, {1}),
            &parameters_.declare(name + ".bias", 1, width_, Group::kVectors, {})};
  }

  bool projects() const { return embedding_ != width_ || smoothie_.pre_norm; }

  Block block(const std::string& name, bool denoises, bool conditional) {
    Block made{.site = kBranches * blocks_++};
    made.qkv = dense(name + "qkv", width_, queries_ + 2 * keys_);
    made.out = dense(name + "out", queries_, width_);
    made.attention_norm = norm(name + "attention_norm");
    if (denoises) made.time = dense(name + "time", width_, width_);
    if (denoises && smoothie_.self_conditioning > 0) made.previous = dense(name + "previous", width_, width_);
    if (conditional) {
      const std::string query = name + "cross_query", out = name + "cross_out";
      made.cross_query = copying_ ? copying_->cross_query(query) : dense(query, width_, queries_);
      made.cross_out = copying_ ? copying_->cross_out(out) : dense(out, queries_, width_);
      made.cross_norm = norm(name + "cross_norm");
    }
    made.up = dense(name + "up", width_, network_.hidden_width());
    made.down = dense(name + "down", network_.hidden_width(), width_);
    made.mlp_norm = norm(name + "mlp_norm");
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
    : parameters_(parameters),
      device_(device),
      config_(config.network),
      pre_norm_(config.own.of<SmoothieConfig>().pre_norm),
      // Beside rotary positions, the learned ones start faint.
      positions_(
          &parameters.declare("positions.weight", positions, config_.width, Group::kMatrices,
                              {0, config.own.of<SmoothieConfig>().rotary ? kUnitSpread / 10 : kUnitSpread})),
      self_conditioned_(config.own.of<SmoothieConfig>().self_conditioning > 0) {
  const auto smoothie = config.own.of<SmoothieConfig>();
  const int width = config_.width;
  if (smoothie.rotary) angles_ = rope_table(device, positions, config_.head_width(), config_.rope_base);
  Builder build(parameters, config, embedding);
  decoder_ = build.stack("blocks", config_.layers, true, conditional);
  if (self_conditioned_) previous_ = build.stack("previous", smoothie.self_conditioning_layers, false, false);
  if (conditional) source_ = build.stack("source", smoothie.encoder_layers, false, false);
  for (int layer = 0; conditional && layer < config_.layers; ++layer)
    source_keys_.push_back(build.source_keys(concat("blocks.", layer, ".source_keys")));
  time_in_ = build.dense("time_in", width, 2 * width);
  time_out_ = build.dense("time_out", 2 * width, width);
  if (regresses) output_ = build.output();
}

SourceKeys SmoothieNetwork::encode(const Tensor& sources, const TextRows& rows, const Pass& pass) const {
  const Tensor encoded = run_encoder(source_, sources, rows, pass);
  parameters_.announce_use(*source_keys_.front().weight, *source_keys_.back().weight);
  SourceKeys keys{{}, rows.extents};
  for (const Linear& project : source_keys_) {
    const Tensor& both = keys.blocks.emplace_back(project(encoded));
    rotate(both.col_range(0, both.cols() / 2), rows);
  }
  return keys;
}

SourceKeys SmoothieNetwork::empty_keys(int64_t rows) const {
  SourceKeys keys;
  for (const Linear& project : source_keys_)
    keys.blocks.emplace_back(device_, rows, project.weight->rows(), parameters_.compute_type());
  return keys;
}

Tensor SmoothieNetwork::operator()(const Tensor& noisy, const std::vector<double>& times,
                                   const Tensor& previous, const SourceKeys& sources, const TextRows& rows,
                                   const Pass& pass) const {
  std::vector<Sequence> crossing;
  for (size_t i = 0; i < sources.extents.size(); ++i) {
    const Extent own = rows.extents[i], source = sources.extents[i];
    crossing.push_back({own.first, own.count, source.first, source.count, source.count});
  }
  const Mask source_mask = crossing.empty() ? Mask() : Mask(device_, kSeeAll, crossing);
  const Tensor time = embed_times(times);
  const Tensor remembered = self_conditioned_ ? run_encoder(previous_, previous, rows, pass) : Tensor();

  Tensor x = enter(decoder_, noisy, rows);
  std::vector<Tensor> skips;
  for (int layer = 0; layer < config_.layers; ++layer) {
    const Block& block = decoder_.blocks[layer];
    parameters_.announce_use(*block.qkv.weight, *block.down.weight);
    if (layer < config_.layers / 2) {
      skips.push_back(x);
    } else if (config_.layers - layer == std::ssize(skips)) {
      x = sum_of(x, skips.back());
      skips.pop_back();
    }
    x = add_rows(x, block.time(time), rows.text);
    if (remembered) x = block.previous(remembered, {.residual = x});
    x = run_block(block, x, rows, pass, crossing.empty() ? Tensor() : sources.blocks[layer], source_mask);
  }
  x = leave(decoder_, x);
  return output_.weight != nullptr ? output_(rounded(x), {.fp32 = true}) : x;
}

Tensor SmoothieNetwork::enter(const Stack& stack, const Tensor& embeddings, const TextRows& rows) const {
  const Tensor x =
      stack.input.weight != nullptr ? stack.input(rounded(embeddings), {.fp32 = true}) : embeddings;
  return add_rows(x, *positions_, rows.position);
}

Tensor SmoothieNetwork::leave(const Stack& stack, const Tensor& x) const {
  const auto [gain, bias] = stack.final_norm;
  return pre_norm_ ? biased_layer_norm(x, *gain, *bias, kNormEps, parameters_.compute_type()) : x;
}

Tensor SmoothieNetwork::run_encoder(const Stack& stack, const Tensor& embeddings, const TextRows& rows,
                                    const Pass& pass) const {
  Tensor x = enter(stack, embeddings, rows);
  for (const Block& block : stack.blocks) {
    parameters_.announce_use(*block.qkv.weight, *block.down.weight);
    x = run_block(block, x, rows, pass);
  }
  return rounded(leave(stack, x));
}

Tensor SmoothieNetwork::run_block(const Block& block, Tensor x, const TextRows& rows, const Pass& pass,
                                  const Tensor& source_keys, const Mask& source_mask) const {
  const int64_t d = config_.head_width(), queries = config_.heads * d, keys = config_.key_heads() * d;
  // x ← norm(x + dropout(project(inner(x)))), or with pre-norm x + dropout(project(inner(norm(x)))).
  const auto add_branch = [&](uint32_t branch, const Norm& norm, const Linear& project, const auto& inner) {
    const auto normalised = [&](DType dtype) {
      return biased_layer_norm(x, *norm.gain, *norm.bias, kNormEps, dtype);
    };
    const Tensor h = inner(pre_norm_ ? normalised(parameters_.compute_type()) : rounded(x));
    if (pass.dropout && config_.dropout > 0) {
      x = dropout(project(h), static_cast<float>(config_.dropout),
                  random_stream(pass.seed, Purpose::kDropout, pass.step, block.site + branch), rows.ids, x);
    } else {
      x = project(h, {.residual = x});
    }
    if (!pre_norm_) x = normalised(DType::kF32);
  };

  add_branch(0, block.attention_norm, block.out, [&](const Tensor& h) {
    const Tensor qkv = block.qkv(h);
    return attention(qkv.col_range(0, queries), qkv.col_range(queries, keys),
                     qkv.col_range(queries + keys, keys), rows.mask, d, {rows.position.index, angles_});
  });
  if (source_keys) {
    add_branch(1, block.cross_norm, block.cross_out, [&](const Tensor& h) {
      const Tensor q = block.cross_query(h);
      rotate(q, rows);
      return attention(q, source_keys.col_range(0, keys), source_keys.col_range(keys, keys), source_mask, d);
    });
  }
  add_branch(2, block.mlp_norm, block.down,
             [&](const Tensor& h) { return block.up(h, {.activation = Activation::kGelu}); });
  return x;
}

Tensor SmoothieNetwork::embed_times(const std::vector<double>& times) const {
  const int64_t width = config_.width, half = width / 2;
  std::vector<float> sinusoids(times.size() * width);
  for (int64_t k = 0; k < half; ++k) {
    const double frequency = std::pow(kLongestPeriod, -static_cast<double>(k) / half);
    for (int64_t i = 0; i < std::ssize(times); ++i) {
      sinusoids[i * width + k] = std::cos(times[i] * frequency);
      sinusoids[i * width + half + k] = std::sin(times[i] * frequency);
    }
  }
  return time_out_(time_in_(rounded(upload(device_, sinusoids, width)), {.activation = Activation::kSilu}));
}

Tensor SmoothieNetwork::rounded(const Tensor& x) const {
  const DType compute = parameters_.compute_type();
  return x.dtype() == device_.storage(compute) ? x : cast(x, compute);
}

void SmoothieNetwork::rotate(const Tensor& heads, const TextRows& rows) const {
  if (angles_) rope_in_place(heads, rows.position.index, angles_);
}

}  // namespace dlm
