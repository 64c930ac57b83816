#pragma once

#include <vector>

#include "engine/memory/parameters.h"
#include "models/config.h"
#include "models/decoder/batch.h"
#include "models/pass.h"
#include "ops/head/head.h"
#include "ops/matmul/linear.h"
#include "ops/residual_norm/residual_norm.h"

namespace dlm {

// The keys and values of `slots` sequences. A forward pass writes all its rows' there, and the next one
// overwrites the noisy ones. It starts empty, and grows with the longest sequence.
struct KvCache {
  int32_t slots = 1, slot_size = 0;
  std::vector<Tensor> keys, values;  // for each layer
};

// A pre-norm transformer with rotary positions, from tokens to the terms of their logits.
//   dit    LayerNorm and a GELU MLP. With a condition, adaLN shifts and scales norms and gates branches
//   llama  RMSNorm and SwiGLU
//   qwen2  the same, with biases on q, k and v
//   qwen3  the same, with normalised q and k in their place
// The residual stream is fp32, and everything between two matmuls has the compute type.
class Transformer {
 public:
  // `condition` is the width of the adaLN input, or 0 for none. `positions` is the most a sequence takes.
  Transformer(Parameters& parameters, Device& device, const NetworkConfig& config, int vocabulary,
              int positions, int condition, bool has_source);

  Batch batch_of(const MaskRule& rule, std::span<const Segment> segments) const;
  // For whoever sends the parcel. A cache gains room for the segments.
  Batch batch_of(Parcel& parcel, const MaskRule& rule, std::span<const Segment> segments,
                 KvCache* cache) const;

  // The clean rows' embeddings, and zeros in the noisy rows. If aligned, each row's side is added.
  Tensor embed(const Batch& batch) const;
  // From all the batch's rows to its predicting rows and latents. Row j of `conditions` serves tag j.
  Tensor operator()(Tensor x, const Tensor& conditions, const Batch& batch, const Pass& pass) const;
  Logits logits(const Tensor& hidden) const;
  // Empty without adaLN.
  Modulations modulations(const Tensor& conditions) const;

  // False for a conversion that has had no training, whose latents only repeat the row before.
  bool reads_latents() const;
  const Tensor& embeddings() const { return *embedding_; }
  Arrangement arrangement() const { return {is_aligned_, config_.shifted}; }

 private:
  struct Block {
    const Tensor *attention_gain, *mlp_gain, *q_gain, *k_gain;
    Linear modulation, qkv, out, up, down;
  };

  Block declare_block(Parameters& parameters, int layer, int condition) const;
  Tensor angles_of(int32_t positions) const;
  int32_t room_for(int32_t positions) const;
  void grow(KvCache& cache, int32_t slot_size) const;
  Tensor attend(int layer, const Tensor& h, const Batch& batch, const Pass& pass) const;
  Tensor read_shifted(const Tensor& hidden, const Batch& batch) const;

  const Parameters& parameters_;
  Device& device_;
  NetworkConfig config_;
  int most_positions_;
  bool is_aligned_;        // without a source there is nothing to align, though the parameters are the same
  mutable Tensor angles_;  // as many positions as the batches have needed
  const Tensor *embedding_, *final_gain_, *sides_ = nullptr;
  std::vector<Block> blocks_;
  Linear final_modulation_, head_, own_row_;
};

}  // namespace dlm
