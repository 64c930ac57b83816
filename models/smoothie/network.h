#pragma once

#include "models/pass.h"
#include "models/smoothie/canvas.h"
#include "models/smoothie/config.h"
#include "ops/matmul/linear.h"
#include "ops/residual_norm/residual_norm.h"

namespace dlm {

// Each block's cross-attention keys and then values, for every row of some sources.
struct SourceKeys {
  std::vector<Tensor> blocks;
  std::vector<Extent> extents;  // of each source
};

// Smoothie's denoiser f_θ (Section 4.5): BERT blocks with U-Net skips, each of which adds its own projections
// of the time and of the encoded last prediction, and attends to the encoded source. The residual stream is
// fp32.
class SmoothieNetwork {
 public:
  // It reads embeddings of width `embedding`, at up to `positions` places. Its output is one too, if
  // `regresses`, and otherwise its last hidden state.
  SmoothieNetwork(Parameters& parameters, Device& device, const ModelConfig& config, int embedding,
                  int positions, bool conditional, bool regresses);

  SourceKeys encode(const Tensor& sources, const TextRows& rows, const Pass& pass) const;
  // A row for each noise level, and then each block's projection of those rows.
  Tensor embed_times(const std::vector<double>& times) const;
  Modulations project_times(const Tensor& times) const;
  // `times` is read if the pass has no projections of them. An absent `previous` stands for zeros.
  Tensor operator()(const Tensor& noisy, const Tensor& times, const Tensor& previous,
                    const SourceKeys& sources, const TextRows& rows, const Pass& pass) const;

 private:
  // It follows a sum. Where it is absent, the sum goes on as it is.
  struct Norm {
    const Tensor *gain = nullptr, *bias = nullptr;
  };
  struct Block {
    uint32_t site = 0;  // of its first dropout
    Linear qkv, out, cross_query, cross_out, up, down, time, previous;
    Norm after_entry, after_attention, after_cross, after_mlp;
  };
  struct Stack {
    Linear input;  // absent where the embeddings go in as they are
    Norm after_input;
    std::vector<Block> blocks;
  };
  class Builder;

  Residual enter(const Stack& stack, const Tensor& embeddings, const TextRows& rows) const;
  Tensor encode_previous(const Tensor& previous, const TextRows& rows, const Pass& pass) const;
  Tensor run_encoder(const Stack& stack, const Tensor& embeddings, const TextRows& rows,
                     const Pass& pass) const;
  Residual run_block(const Block& block, Residual x, const TextRows& rows, const Pass& pass,
                     const Tensor& source_keys = {}, bool rounds = true) const;
  Residual add(const Tensor& x, const Branch& branch, const Norm& norm, bool rounds = true) const;
  Tensor rounded(const Tensor& x) const;
  void rotate(const Tensor& heads, const TextRows& rows) const;

  const Parameters& parameters_;
  Device& device_;
  NetworkConfig config_;
  int embedding_;
  bool pre_norm_;
  Tensor angles_;  // with rotary positions
  const Tensor* positions_;
  Stack source_, previous_, decoder_;
  std::vector<Linear> source_keys_;
  Linear time_in_, time_out_, output_;
  bool self_conditioned_;
};

}  // namespace dlm
