#pragma once

#include <memory>
#include <span>

#include "data/corpus/dataset.h"
#include "engine/memory/parameters.h"
#include "models/config.h"

namespace dlm {

// An example, and the number that names its random draws: its place in a step, or in an evaluation.
struct NumberedExample : Example {
  int32_t number = 0;
};
using Examples = std::span<const NumberedExample>;

// What every micro-batch of a training step shares.
struct Step {
  uint64_t seed = 0;
  int64_t number = 0;                // from 0
  int64_t examples = 0, tokens = 0;  // of the whole step; every loss is divided by its scored tokens
  bool trains_schedule = true;       // whether anything follows the noise schedule's gradient
};

// -log p(target | prompt) of one example, or an unbiased estimate of a bound on it, in nats. An exact
// likelihood is all reconstruction.
struct Likelihood {
  double prior = 0, reconstruction = 0, diffusion = 0;

  double total() const { return prior + reconstruction + diffusion; }
};

// What a method's `likelihoods` are. One that has no likelihood gives its training loss, as the diffusion
// term.
enum class Measure { kExact, kBound, kLoss };

// What a denoiser makes of one example at one noise time.
struct Probe {
  double loss = 0;                      // summed over its positions
  std::vector<Token> noisy, predicted;  // the state's top tokens, and the network's
};

// What the data decides about a model.
struct TextShape {
  int vocabulary, context;
  Token end = 0;
  int source_length = 0, target_length = 0;  // as in the recipe's [data] table
  bool conditional = false;
  std::shared_ptr<const EmbeddingTable> embeddings;  // if the method reads a fixed table
  Token pad = kNoToken;                              // BERT's [PAD], if the tokenizer has it
};

// A method: its network, its training loss and its likelihood.
class Model {
 public:
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  // Records one micro-batch's loss on the tape, and adds term i of it to column i of `totals`.
  virtual void add_losses(Examples examples, const Step& step, const Tensor& totals) const = 0;
  virtual std::vector<std::string> loss_terms() const = 0;
  virtual std::vector<Likelihood> likelihoods(Examples examples, uint64_t seed) const = 0;

  // Before each update, which has this learning rate for the noise schedule.
  virtual void decay_schedule(double /*rate*/) const {}

  virtual Measure measure() const = 0;
  // About how many rows of the network an example takes in training.
  virtual int64_t training_rows(const RowShape& shape) const = 0;

  Device& device() const { return device_; }
  const TextShape& text() const { return text_; }
  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }

 protected:
  Model(Device& device, TextShape text) : device_(device), text_(std::move(text)) {}

  Device& device_;
  TextShape text_;
  Parameters parameters_;
};

}  // namespace dlm
