#pragma once

#include <optional>

#include "models/model.h"
#include "models/smoothie/network.h"
#include "models/smoothie/process.h"
#include "ops/head/head.h"
#include "ops/smooth/smooth.h"

namespace dlm {

// Smoothie (Shabalin et al., arXiv:2505.18853, whose numbers the comments cite) and its two baselines,
// Embedding and Simplex. Each denoises a whole canvas at once: the target, then end tokens as padding. They
// differ in their `Process`, and Simplex in its loss.
class SmoothieModel : public Model {
 public:
  // A guess at every position of some canvases, or the truth.
  struct Estimate {
    Tensor embeddings;  // fp32 [N, d]
    Tensor entries;     // int32 [N, 1]: rows of the table. Simplex needs them
  };
  // Where a canvas's noise comes from, and the state that a solver keeps, if it does.
  struct Noise {
    Stream stream;
    Tensor ids;    // as in `Scores`
    Tensor state;  // fp32 [N, state_width()], updated in place
  };

  SmoothieModel(Device& device, const ModelConfig& config, const TextShape& text, Process::Kind kind);

  void add_losses(Examples examples, const Step& step, const Tensor& totals) const override;
  std::vector<std::string> loss_terms() const override { return {"denoising"}; }
  std::vector<Likelihood> likelihoods(Examples examples, uint64_t seed) const override;
  Measure measure() const override { return Measure::kLoss; }
  int64_t training_rows(const RowShape& shape) const override;

  // Corrupts the examples to time t, and denoises them in one call with no earlier prediction.
  std::vector<Probe> probe(Examples examples, double t, uint64_t seed) const;

  // The positions after a prompt of this length: at most, and at first. A text with no end on its first
  // canvas is written again on the longest.
  int longest_canvas(int prompt) const;
  int first_canvas(int prompt) const;

  // The parts of a solver's step. `moves` and `times` have an element for each text.
  SourceKeys encode(const std::vector<std::span<const Token>>& prompts, const std::vector<int32_t>& numbers,
                    const SmoothieNetwork::Pass& pass = {}) const;
  // Moves the state towards `clean`, and gives what the network reads of it.
  Tensor move(const Estimate& clean, const std::vector<Move>& moves, const std::vector<double>& times,
              const Noise& noise, const TextRows& rows, Tensor* top_entries = nullptr) const;
  // From the network's output. With `decodes`, it has entries whatever the method.
  Estimate estimate(const Tensor& output, bool decodes) const;
  // Simplex's, in which the end token must also be more probable than this.
  Estimate estimate_ending_late(const Tensor& output, double end_probability) const;
  Estimate estimate_of(const std::vector<int32_t>& entries) const;
  // How much of each entry there is in the output, from 0 to 1.
  std::vector<float> confidences(const Tensor& output, const Estimate& estimate) const;

  // A token that the table lacks has entry -1. It reads as zeros, and has no loss.
  int32_t entry_of(Token token) const;
  Token token_of(int32_t entry) const { return text_.embeddings->tokens[entry]; }
  int64_t state_width() const;
  const Process& process() const { return process_; }
  const SmoothieNetwork& network() const { return network_; }

 private:
  struct Corrupted;

  int training_canvas(const NumberedExample& example, const Stream& coins, float& weight) const;
  Corrupted corrupt(Examples examples, const SmoothieNetwork::Pass& pass, std::optional<double> t) const;
  Tensor first_prediction(const Corrupted& batch, const SmoothieNetwork::Pass& pass) const;
  Tensor denoise(const Corrupted& batch, const SmoothieNetwork::Pass& pass) const;
  Tensor losses(const Tensor& output, const Corrupted& batch) const;
  Tensor rescaled(const Tensor& h, const std::vector<double>& times, const TextRows& rows) const;
  Logits logits(const Tensor& output) const;
  const SmoothingTable& table() const;

  SmoothieConfig config_;
  Process process_;
  SmoothieNetwork network_;
  Linear head_;  // Simplex's
  Tensor embeddings_;
  std::vector<double> mean_;
  mutable SmoothingTable table_;  // made at first use, when the compute type is known
};

}  // namespace dlm
