#pragma once

#include <optional>

#include "models/smoothie/network.h"
#include "models/smoothie/process.h"
#include "ops/smooth/smooth.h"

namespace dlm {

// Smoothie (Shabalin et al., arXiv:2505.18853, whose numbers the comments cite). It denoises a whole canvas
// at once: the target, then padding. variants.h has what overrides its virtual functions.
class SmoothieModel : public Model {
 public:
  // A guess at every position of some canvases, or the truth.
  struct Estimate {
    Tensor embeddings;  // fp32 [N, d]
    Tensor entries;     // int32 [N, 1]: rows of the table
  };
  // A noise time, and the move that takes a state there.
  struct Level {
    double t;
    Move move;
  };
  // Where a move's noise comes from, and the state that a solver keeps, if it does.
  struct Noise {
    Stream stream;
    Tensor state;  // fp32 [N, state_width()], updated in place
  };

  SmoothieModel(Device& device, const ModelConfig& config, const TextShape& text);

  void add_losses(Examples examples, const Step& step, const Tensor& totals) const override;
  std::vector<std::string> loss_terms() const override { return {"denoising"}; }
  int64_t training_rows(const RowShape& shape) const override;

  // The parts of a solver's step.
  SourceKeys encode(const std::vector<std::span<const Token>>& prompts, const std::vector<int32_t>& numbers,
                    const Pass& pass = {}) const;
  // What `move` needs of each level, as a row of a table.
  Tensor tabulate(const std::vector<Level>& levels) const;
  // Moves each row's state to its level, and gives what the network reads of it.
  virtual Tensor move(const Estimate& clean, const Tensor& levels, const TextRows& rows, const Noise& noise,
                      Tensor* top_entries) const;
  // From the network's output. Without `decodes`, it may have no entries.
  virtual Estimate estimate(const Tensor& output, bool decodes) const;
  Estimate estimate_of(const Tensor& entries) const;

  // In measures.cpp, for evaluations and watchers.
  std::vector<Likelihood> likelihoods(Examples examples, uint64_t seed) const override;
  Measure measure() const override { return Measure::kLoss; }
  // Corrupts the examples to time t, and denoises them in one call with no earlier prediction.
  std::vector<Probe> probe(Examples examples, double t, uint64_t seed) const;
  // How much of each entry there is in the output, from 0 to 1.
  virtual std::vector<float> confidences(const Tensor& output, const Estimate& estimate) const;

  // A token that the table lacks has entry -1. It reads as zeros, and has no loss.
  int32_t entry_of(Token token) const;
  Token token_of(int32_t entry) const { return text_.embeddings->tokens[entry]; }
  Token padding() const { return config_.as_authors && text_.pad != kNoToken ? text_.pad : text_.end; }
  virtual int64_t state_width() const { return embeddings_.rows(); }
  Canvases canvases() const { return {text_, config_.canvas_margin}; }
  const Process& process() const { return *process_; }
  const SmoothieNetwork& network() const { return network_; }

 protected:
  // Examples on their canvases, ready for the network.
  struct Corrupted {
    std::vector<int32_t> numbers, entries;
    std::vector<double> times;
    std::vector<float> weights;  // of each row's loss
    std::optional<TextRows> rows;
    SourceKeys sources;
    Estimate truth;
    Tensor noisy, top_entries;
  };

  SmoothieModel(Device& device, const ModelConfig& config, const TextShape& text,
                std::unique_ptr<Process> process, bool regresses);

  virtual std::vector<float> level_row(const Level& level) const;
  virtual Tensor losses(const Tensor& output, const Corrupted& batch) const;
  const SmoothingTable& table() const;

 private:
  Corrupted corrupt(Examples examples, const Pass& pass, std::optional<double> t) const;
  Tensor first_prediction(const Corrupted& batch, const Pass& pass) const;
  Tensor denoise(const Corrupted& batch, const Pass& pass) const;

  SmoothieConfig config_;
  std::unique_ptr<Process> process_;
  SmoothieNetwork network_;
  Tensor embeddings_;
  mutable SmoothingTable table_;  // made at first use, when the compute type is known
};

}  // namespace dlm
