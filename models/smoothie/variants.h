#pragma once

#include "models/smoothie/smoothie.h"
#include "ops/head/head.h"

// The paper's two baselines, which share Smoothie's network and solvers, and one variant of ours.
namespace dlm {

// Gaussian diffusion on the embeddings. The network reads the state itself.
class EmbeddingModel : public SmoothieModel {
 public:
  EmbeddingModel(Device& device, const ModelConfig& config, const TextShape& text);

  Tensor move(const Estimate& clean, const Tensor& levels, const TextRows& rows, const Noise& noise,
              Tensor* top_entries) const override;
  int64_t state_width() const override { return text_.embeddings->width; }

 protected:
  std::vector<float> level_row(const Level& level) const override;
};

// Gaussian diffusion on logits of +k at the token and -k elsewhere. The network reads softmax(state)·E, and
// predicts the token.
class SimplexModel : public SmoothieModel {
 public:
  SimplexModel(Device& device, const ModelConfig& config, const TextShape& text);

  Tensor move(const Estimate& clean, const Tensor& levels, const TextRows& rows, const Noise& noise,
              Tensor* top_entries) const override;
  Estimate estimate(const Tensor& output, bool decodes) const override;
  std::vector<float> confidences(const Tensor& output, const Estimate& estimate) const override;
  Logits logits(const Tensor& output) const;

 protected:
  Tensor losses(const Tensor& output, const Corrupted& batch) const override;

 private:
  Linear head_;
};

// Ours, for smoothie.rescale_input. The network reads h_t less the table's mean, scaled to be a linear
// estimate of the embedding.
class RescaledSmoothieModel : public SmoothieModel {
 public:
  RescaledSmoothieModel(Device& device, const ModelConfig& config, const TextShape& text);

  Tensor move(const Estimate& clean, const Tensor& levels, const TextRows& rows, const Noise& noise,
              Tensor* top_entries) const override;

 protected:
  std::vector<float> level_row(const Level& level) const override;

 private:
  double input_gain(double t) const;

  std::vector<double> mean_;
};

}  // namespace dlm
