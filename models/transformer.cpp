#include "models/transformer.h"

#include "ops/dropout/dropout.h"
#include "ops/modulate/modulate.h"
#include "ops/norm/norm.h"
#include "ops/rope/rope.h"
#include "ops/swiglu/swiglu.h"

namespace dlm {
namespace {

constexpr float kLayerNormEps = 1e-5f, kRmsNormEps = 1e-6f;
constexpr float kQwenSpread = 0.0346f;  // a standard deviation of 0.02

// An aligned network starts with larger embeddings, and with attention that matches rows which are alike and
// near, and passes them on. A tied head then soon learns to copy the source.
constexpr float kAlignedEmbedding = 3, kMatching = 0.7f, kPassing = 0.5f;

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

Transformer::Transformer(Parameters& parameters, Device& device, const NetworkConfig& config, int vocabulary,
                         int positions, int condition, bool has_source)
    : parameters_(parameters),
      config_(config),
      is_aligned_(config.aligned && has_source),
      angles_(rope_table(device, positions, config.head_width(), config.rope_base)) {
  const bool qwen = config.is_qwen();
  const int width = config.width, d = config.head_width(), hidden = config.hidden_width();
  const auto spread = [qwen](int in) { return qwen ? kQwenSpread : Linear::usual_spread(in); };
  const auto gain = [&](const std::string& name, int size) {
    return &parameters.declare(name + ".gain", 1, size, Group::kVectors, {1});
  };
  const auto dense = [&](const std::string& name, int in, int out, bool biased) {
    return Linear(parameters, name, in, out, spread(in), biased);
  };
  const auto modulation = [&](const std::string& name, int count) {
    return condition > 0 ? Linear(parameters, name, condition, count * width, 0, true) : Linear();
  };

  const int queries = config.heads * d, keys = config.key_heads() * d;
  const Init embeddings{0, (is_aligned_ ? kAlignedEmbedding : 1) * spread(width)};
  embedding_ = &parameters.declare("embedding.weight", vocabulary, width, Group::kMatrices, embeddings);
  if (config.aligned) sides_ = &parameters.declare("sides.bias", 2, width, Group::kVectors, embeddings);
  for (int layer = 0; layer < config.layers; ++layer) {
    const std::string name = concat("blocks.", layer, ".");
    const bool copies = is_aligned_ && layer > 0;
    blocks_.push_back({gain(name + "attention_norm", width), gain(name + "mlp_norm", width),
                       qwen ? gain(name + "q_norm", d) : nullptr, qwen ? gain(name + "k_norm", d) : nullptr,
                       modulation(name + "modulation", 6),
                       copies ? diagonals(parameters, name + "qkv", width,
                                          {{queries, kMatching}, {keys, kMatching}, {keys, kPassing}})
                              : dense(name + "qkv", width, queries + 2 * keys, false),
                       copies ? diagonals(parameters, name + "out", queries, {{width, kPassing}})
                              : dense(name + "out", queries, width, false),
                       dense(name + "up", width, qwen ? 2 * hidden : hidden, !qwen),
                       dense(name + "down", hidden, width, !qwen)});
  }
  final_gain_ = gain("final_norm", width);
  final_modulation_ = modulation("final_modulation", 2);
  head_.weight =
      config.tied ? embedding_ : &parameters.declare("head.weight", vocabulary, width, Group::kMatrices, {});
  if (!qwen) head_.bias = &parameters.declare("head.bias", 1, vocabulary, Group::kVectors, {});
}

Tensor Transformer::embed(const Batch& batch) const {
  const Tensor x = embedding(*embedding_, batch.tokens, DType::kF32);
  return batch.sides.index ? embedding(*sides_, batch.sides, x) : x;
}

Tensor Transformer::operator()(Tensor x, const Tensor& conditions, const Batch& batch,
                               const Pass& pass) const {
  const int64_t width = config_.width;
  const RowTags* rows = &batch.all_rows;
  for (int layer = 0; layer < config_.layers; ++layer) {
    const Block& block = blocks_[layer];
    parameters_.announce_use(conditions ? *block.modulation.weight : *block.qkv.weight, *block.down.weight);
    const Tensor modulation = conditions ? block.modulation(conditions) : Tensor();
    const auto part = [&](int first, int count) {
      return modulation.col_range(first * width, count * width);
    };

    Tensor h = attend(layer, modulated_norm(x, *block.attention_gain, part(0, 2), *rows), batch, pass);
    if (layer + 1 == config_.layers) {  // no later attention reads the other rows
      h = embedding(h, batch.outputs);
      x = embedding(x, batch.outputs);
      rows = &batch.output_rows;
    }
    x = add_branch(x, block.out, h, part(2, 1), *rows, pass, 2 * layer);

    h = modulated_norm(x, *block.mlp_gain, part(3, 2), *rows);
    h = config_.is_qwen() ? swiglu(block.up(h)) : block.up(h, {.activation = Activation::kGelu});
    x = add_branch(x, block.down, h, part(5, 1), *rows, pass, 2 * layer + 1);
  }
  return modulated_norm(x, *final_gain_, conditions ? final_modulation_(conditions) : Tensor(), *rows);
}

Logits Transformer::logits(const Tensor& hidden) const {
  if (!config_.tied) parameters_.announce_use(*head_.weight, *head_.weight);
  return {hidden, *head_.weight, head_.bias != nullptr ? *head_.bias : Tensor(),
          static_cast<float>(config_.logit_cap)};
}

Tensor Transformer::norm(const Tensor& x, const Tensor& gain) const {
  const DType compute = parameters_.compute_type();
  return config_.is_qwen() ? rms_norm(x, gain, kRmsNormEps, compute)
                           : layer_norm(x, gain, kLayerNormEps, compute);
}

Tensor Transformer::modulated_norm(const Tensor& x, const Tensor& gain, const Tensor& shift_and_scale,
                                   const RowTags& rows) const {
  if (!shift_and_scale) return norm(x, gain);
  return modulate(norm(x, gain), shift_and_scale.col_range(x.cols(), x.cols()),
                  shift_and_scale.col_range(0, x.cols()), rows.condition);
}

Tensor Transformer::attend(int layer, const Tensor& h, const Batch& batch, const Pass& pass) const {
  const Block& block = blocks_[layer];
  const int64_t d = config_.head_width(), q_width = config_.heads * d, k_width = config_.key_heads() * d;
  const Tensor qkv = block.qkv(h);
  Tensor q = qkv.col_range(0, q_width), k = qkv.col_range(q_width, k_width);
  const Tensor v = qkv.col_range(q_width + k_width, k_width);
  if (config_.is_qwen()) {
    q = norm(q, *block.q_gain);
    k = norm(k, *block.k_gain);
    rope_in_place(q, batch.positions, angles_);
    rope_in_place(k, batch.positions, angles_);
  } else {
    rope_in_place(qkv.col_range(0, q_width + k_width), batch.positions, angles_);
  }
  if (pass.cache == nullptr) return attention(q, k, v, batch.mask, d);
  scatter_rows(k, batch.cache_rows, pass.cache->keys[layer]);
  scatter_rows(v, batch.cache_rows, pass.cache->values[layer]);
  return attention(q, pass.cache->keys[layer], pass.cache->values[layer], batch.mask, d);
}

// x + gate·dropout(project(h)), with the sum fused into whichever op comes last.
Tensor Transformer::add_branch(const Tensor& x, const Linear& project, const Tensor& h, const Tensor& gate,
                               const RowTags& rows, const Pass& pass, int site) const {
  const bool drops = pass.dropout && config_.dropout > 0;
  Tensor branch = project(h, {.residual = drops || gate ? Tensor() : x});
  if (drops) {
    branch =
        dropout(branch, static_cast<float>(config_.dropout),
                random_stream(pass.seed, Purpose::kDropout, pass.step, site), rows.ids, gate ? Tensor() : x);
  }
  return gate ? add_gated(x, branch, gate, rows.condition) : branch;
}

KvCache Transformer::make_cache(int slots) const {
  KvCache cache{static_cast<int32_t>(angles_.rows())};
  if (slots * angles_.rows() > INT32_MAX)
    throw InputError(concat("a batch of ", slots, " is too large for the KV cache"));
  for (int layer = 0; layer < config_.layers; ++layer) {
    for (std::vector<Tensor>* half : {&cache.keys, &cache.values}) {
      half->emplace_back(angles_.device(), slots * angles_.rows(), config_.key_heads() * config_.head_width(),
                         parameters_.compute_type());
    }
  }
  return cache;
}

}  // namespace dlm
