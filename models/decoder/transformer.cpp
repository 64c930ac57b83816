#include "models/decoder/transformer.h"

#include <algorithm>
#include <utility>

#include "models/additions/aligned_start.h"
#include "ops/norm/norm.h"
#include "ops/rope/rope.h"
#include "ops/swiglu/swiglu.h"

namespace dlm {
namespace {

constexpr float kLlamaSpread = 0.0346f;  // a standard deviation of 0.02
constexpr int kFirstPositions = 1024;

// A layer's modulation has six parts, and the last norm's has the first two.
enum Part { kShift, kScale, kGate, kMlpShift, kMlpScale, kMlpGate };

struct Modulation {
  Tensor rows, bias;  // absent without adaLN
  int64_t width;

  Conditioned<Tensor> operator[](int part) const {
    return {rows.col_range(part * width, width), bias.col_range(part * width, width)};
  }
};

Tensor bias_of(const Linear& layer) { return layer.bias != nullptr ? *layer.bias : Tensor(); }

float spread_of(const NetworkConfig& config, int in) {
  return config.is_dit() ? Linear::usual_spread(in) : kLlamaSpread;
}

const Tensor* declare_gain(Parameters& parameters, const std::string& name, int size) {
  return &parameters.declare(name + ".gain", 1, size, Group::kVectors, {1});
}

Linear declare_modulation(Parameters& parameters, const std::string& name, int condition, int size) {
  return condition > 0 ? Linear(parameters, name, condition, size, 0, true) : Linear();
}

}  // namespace

Transformer::Transformer(Parameters& parameters, Device& device, const NetworkConfig& config, int vocabulary,
                         int positions, int condition, bool has_source)
    : parameters_(parameters),
      device_(device),
      config_(config),
      most_positions_(positions),
      is_aligned_(config.aligned && has_source),
      angles_(angles_of(room_for(kFirstPositions))) {
  const int width = config.width;
  const Init embeddings{0, (is_aligned_ ? aligned_start::kEmbeddingGain : 1) * spread_of(config, width)};
  embedding_ = &parameters.declare("embedding.weight", vocabulary, width, Group::kMatrices, embeddings);
  if (config.aligned) sides_ = &parameters.declare("sides.bias", 2, width, Group::kVectors, embeddings);
  parameters.declare_blocks([&] {
    for (int layer = 0; layer < config.layers; ++layer)
      blocks_.push_back(declare_block(parameters, layer, condition));
  });
  final_gain_ = declare_gain(parameters, "final_norm", width);
  final_modulation_ = declare_modulation(parameters, "final_modulation", condition, 2 * width);
  head_.weight =
      config.tied ? embedding_ : &parameters.declare("head.weight", vocabulary, width, Group::kMatrices, {});
  if (config.is_dit()) head_.bias = &parameters.declare("head.bias", 1, vocabulary, Group::kVectors, {});
  if (config.shifted) own_row_ = {parameters, "own_row", width, width, Init()};
}

Transformer::Block Transformer::declare_block(Parameters& parameters, int layer, int condition) const {
  const bool dit = config_.is_dit();
  const int width = config_.width, d = config_.head_width(), hidden = config_.hidden_width();
  const int queries = config_.heads * d, keys = config_.key_heads() * d;
  const std::string name = concat("blocks.", layer, ".");
  const auto dense = [&](const char* part, int in, int out, bool biased) {
    return Linear(parameters, name + part, in, out, spread_of(config_, in), biased);
  };
  Block block{declare_gain(parameters, name + "attention_norm", width),
              declare_gain(parameters, name + "mlp_norm", width)};
  if (dit ? config_.qk_norm : config_.network == "qwen3") {
    block.q_gain = declare_gain(parameters, name + "q_norm", d);
    block.k_gain = declare_gain(parameters, name + "k_norm", d);
  }
  block.modulation = declare_modulation(parameters, name + "modulation", condition, 6 * width);
  if (is_aligned_ && layer > 0) {
    block.qkv = aligned_start::qkv(parameters, name + "qkv", config_);
    block.out = aligned_start::out(parameters, name + "out", config_);
  } else {
    block.qkv = dense("qkv", width, queries + 2 * keys, config_.network == "qwen2");
    block.out = dense("out", queries, width, false);
  }
  block.up = dense("up", width, dit ? hidden : 2 * hidden, dit);
  block.down = dense("down", hidden, width, dit);
  return block;
}

Tensor Transformer::embed(const Batch& batch) const {
  const Tensor x = embedding(*embedding_, batch.tokens, DType::kF32);
  return batch.sides.index ? add_rows(x, *sides_, batch.sides) : x;
}

// Every bias between two matmuls of the residual stream is added by `residual_norm`, which saves a pass.
Tensor Transformer::operator()(Tensor x, const Tensor& conditions, const Batch& batch,
                               const Pass& pass) const {
  const RowTags* rows = &batch.all_rows;
  const auto modulation_of = [&](const Linear& layer, int number) -> Modulation {
    if (layer.weight == nullptr) return {};
    return {pass.modulations != nullptr ? (*pass.modulations)[number] : linear(conditions, *layer.weight),
            *layer.bias, config_.width};
  };
  const auto branch_of = [&](const Tensor& product, const Linear& project, const Conditioned<Tensor>& gate,
                             int site) {
    return Branch{product,
                  bias_of(project),
                  gate,
                  pass.dropout ? static_cast<float>(config_.dropout) : 0,
                  random_stream(pass.seed, Purpose::kDropout, pass.step, site),
                  rows->ids};
  };
  // x += gate·dropout(branch), and then norm(x)·(1 + scale) + shift.
  const auto add_and_norm = [&](const Branch& branch, const Tensor& gain, const Modulation& modulation,
                                Part shift) {
    const Residual result =
        residual_norm(x, branch,
                      {gain, config_.is_dit(), static_cast<float>(config_.epsilon()), modulation[shift + 1],
                       modulation[shift]},
                      modulation.rows ? rows->condition : Tensor(), parameters_.compute_type());
    x = result.sum;
    return result.normed;
  };

  Branch mlp;
  for (int layer = 0; layer < config_.layers; ++layer) {
    const Block& block = blocks_[layer];
    const Linear& first = block.modulation.weight != nullptr ? block.modulation : block.qkv;
    parameters_.announce_use(*first.weight, *block.down.weight);
    const Modulation modulation = modulation_of(block.modulation, layer);

    Tensor h = add_and_norm(std::exchange(mlp, {}), *block.attention_gain, modulation, kShift);
    h = attend(layer, h, batch, pass);
    if (layer + 1 == config_.layers && batch.outputs.index) {  // no later attention reads the other rows
      h = take_rows(h, batch.outputs);
      x = take_rows(x, batch.outputs);
      rows = &batch.output_rows;
    }
    h = add_and_norm(branch_of(linear(h, *block.out.weight), block.out, modulation[kGate], 2 * layer),
                     *block.mlp_gain, modulation, kMlpShift);
    h = config_.is_dit() ? gelu_mlp(h, *block.up.weight, *block.up.bias, *block.down.weight)
                         : linear(swiglu(block.up(h)), *block.down.weight);
    mlp = branch_of(h, block.down, modulation[kMlpGate], 2 * layer + 1);
  }
  const Tensor hidden =
      add_and_norm(mlp, *final_gain_, modulation_of(final_modulation_, config_.layers), kShift);
  return batch.rows_before.index ? read_shifted(hidden, batch) : hidden;
}

// Ours: latent ℓ is read as h_(ℓ-1) + W·h_ℓ. W starts at zero, and then this is next-token prediction.
Tensor Transformer::read_shifted(const Tensor& hidden, const Batch& batch) const {
  const Tensor own = own_row_(hidden.row_range(batch.prediction_ids.rows(), batch.latent_ids.rows()));
  return add_rows(take_rows(hidden, batch.rows_before), own, batch.own_rows);
}

bool Transformer::reads_latents() const {
  const auto is_used = [](float weight) { return weight != 0; };
  return !config_.shifted || device_.shape_only() ||
         std::ranges::any_of(read<float>(own_row_.weight->row_range(0, 1)), is_used);
}

Modulations Transformer::modulations(const Tensor& conditions) const {
  if (!conditions) return {};
  Modulations tables;
  for (const Block& block : blocks_) tables.push_back(linear(conditions, *block.modulation.weight));
  tables.push_back(linear(conditions, *final_modulation_.weight));
  return tables;
}

Logits Transformer::logits(const Tensor& hidden) const {
  if (!config_.tied) parameters_.announce_use(*head_.weight, *head_.weight);
  return {hidden, *head_.weight, bias_of(head_), static_cast<float>(config_.logit_cap)};
}

Tensor Transformer::attend(int layer, const Tensor& h, const Batch& batch, const Pass& pass) const {
  const Block& block = blocks_[layer];
  const int64_t d = config_.head_width(), q_width = config_.heads * d, k_width = config_.key_heads() * d;
  const Tensor qkv = block.qkv(h);
  Tensor q = qkv.col_range(0, q_width), k = qkv.col_range(q_width, k_width);
  const Tensor v = qkv.col_range(q_width + k_width, k_width);
  const Rotation rotation{batch.positions, batch.angles};
  const bool has_norms = block.q_gain != nullptr;
  const auto normed = [&, eps = static_cast<float>(config_.epsilon())](const Tensor& x, const Tensor& gain) {
    return pass.cache == nullptr ? rotary_norm(x, gain, eps, rotation) : rms_norm(x, gain, eps, x.dtype());
  };
  if (has_norms) {
    q = normed(q, *block.q_gain);
    k = normed(k, *block.k_gain);
  }
  const Mask& mask = layer + 1 < config_.layers ? batch.mask : batch.last_mask;
  if (pass.cache == nullptr) return attention(q, k, v, mask, d, rotation, has_norms);
  const Tensor &keys = pass.cache->keys[layer], &values = pass.cache->values[layer];
  rotate_into_cache(q, k, v, rotation, batch.cache_rows, keys, values);
  return attention(q, keys, values, mask, d);
}

Batch Transformer::batch_of(const MaskRule& rule, std::span<const Segment> segments) const {
  constexpr int64_t kColumns = 32;
  int64_t rows = 0;
  for (const Segment& segment : segments) rows += segment.rows() + 1;
  Parcel parcel(device_, kColumns * rows);
  Batch batch = batch_of(parcel, rule, segments, nullptr);
  parcel.send();
  return batch;
}

Batch Transformer::batch_of(Parcel& parcel, const MaskRule& rule, std::span<const Segment> segments,
                            KvCache* cache) const {
  int32_t keys = 0, positions = 0;
  for (const Segment& segment : segments) {
    keys = std::max(keys, segment.cached + segment.rows());
    positions = std::max(
        {positions, segment.cached + segment.rows() - segment.noisy, segment.noisy_start + segment.noisy});
    for (const int32_t position : segment.positions) positions = std::max(positions, position + 1);
  }
  if (cache != nullptr && keys > cache->slot_size) grow(*cache, room_for(keys));
  if (positions > angles_.rows()) angles_ = angles_of(room_for(positions));
  Batch batch(parcel, rule, segments, cache != nullptr ? cache->slot_size : 0, arrangement());
  batch.angles = angles_;
  return batch;
}

// With a quarter to spare, so that a growing text seldom moves.
int32_t Transformer::room_for(int32_t positions) const {
  return static_cast<int32_t>(std::min<int64_t>(most_positions_, round_up(positions + positions / 4, 64)));
}

Tensor Transformer::angles_of(int32_t positions) const {
  return rope_table(device_, positions, config_.head_width(), config_.rope_base, config_.rope_stretch);
}

// Layer by layer, so that the old cache and the new are never both whole.
void Transformer::grow(KvCache& cache, int32_t slot_size) const {
  const int64_t rows = int64_t{cache.slots} * slot_size;
  if (rows > INT32_MAX)
    throw InputError(concat("a batch of ", cache.slots, " is too large for the KV cache"));
  std::vector<int32_t> places(int64_t{cache.slots} * cache.slot_size);
  for (int32_t row = 0; row < std::ssize(places); ++row)
    places[row] = row / cache.slot_size * slot_size + row % cache.slot_size;
  const RowIndex moved(device_, places);
  for (std::vector<Tensor>* half : {&cache.keys, &cache.values}) {
    half->resize(config_.layers);
    for (Tensor& layer : *half) {
      const Tensor old = std::exchange(layer, zeros(device_, rows, config_.key_heads() * config_.head_width(),
                                                    parameters_.compute_type()));
      if (old) scatter_rows(old, moved, layer);
    }
  }
  cache.slot_size = slot_size;
}

}  // namespace dlm
