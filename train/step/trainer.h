#pragma once

#include "models/model.h"
#include "train/step/gradient_sum.h"
#include "train/step/optimizer.h"

namespace dlm {

// The row that is example `index` of a step. Each pass over the corpus has a new order.
int64_t scheduled_row(const TrainConfig& config, int64_t rows, int64_t step, int64_t index);
// What the micro-batches of step `number` share.
Step scheduled_step(const TrainConfig& config, const Corpus& corpus, int64_t number);

DType compute_type(const std::string& precision, const Device& device);
// The same, for a precision that must have a backward pass.
DType training_type(const std::string& precision, const Device& device);
// What "auto" stands for on this device. Any other precision is itself.
std::string resolved_precision(const std::string& precision, const Device& device);

struct StepResult {
  std::vector<double> terms;  // of the loss, as the model names them
  double gradient_norm = 0;   // the network's, before clipping
  int64_t tokens = 0;
};

struct NotFinite : Error {
  NotFinite(int64_t number, bool in_loss)
      : Error(concat("step ", number + 1, ": the ", in_loss ? "loss" : "gradient", " is not finite")),
        step(number),
        is_loss(in_loss) {}

  int64_t step;  // counted from 0
  bool is_loss;
};

// A model with its optimiser, stepping through a corpus. A step is a fixed list of micro-batches, which the
// ranks share out. Every rank holds the same weights, and sees the same results.
class Trainer {
 public:
  enum Start { kFromSeed, kBlank };  // blank weights are for a caller that sets them all

  Trainer(Device& device, const Recipe& recipe, const TextShape& text, const Corpus& corpus,
          Ranks& ranks = Ranks::alone(), Start start = kFromSeed);
  // Goes to the weights of the recipe's seed, and forgets what the optimiser has seen.
  void restart();
  // Takes the present weights as the first.
  void restart_optimizer() { optimizer_.start(); }

  // Queues step `number`, counted from 0, and does not wait for the device.
  void step(int64_t number);
  // The results of the steps since the last call. Throws NotFinite if a loss or a gradient was.
  std::vector<StepResult> collect();

  Ranks& ranks() const { return ranks_; }
  Model& model() const { return *model_; }
  const Optimizer& optimizer() const { return optimizer_; }
  // A second model over the averaged weights, valid until the next step.
  std::unique_ptr<Model> averaged_model() const;

 private:
  // Step `number` up to its gradients, which stay in the parameters' buffer. Returns its scored tokens.
  int64_t compute_gradients(int64_t number, const Tensor& losses);
  void read_results();

  Device& device_;
  Recipe recipe_;
  const Corpus& corpus_;
  Ranks& ranks_;
  Ranks::Share share_;  // of a step's micro-batches
  std::unique_ptr<Model> model_;
  Optimizer optimizer_;
  GradientSum gradient_sum_;
  int64_t terms_;
  Tensor unread_results_;  // a row for each step: the squared norms, then each micro-batch's loss terms
  std::vector<std::pair<int64_t, int64_t>> unread_steps_;  // the number and tokens of each
  std::vector<StepResult> results_;
};

}  // namespace dlm
