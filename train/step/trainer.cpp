#include "train/step/trainer.h"

#include <algorithm>
#include <utility>

#include "engine/tape.h"
#include "models/additions/next_token_start.h"
#include "ops/copy/copy.h"

namespace dlm {
namespace {

constexpr int64_t kMostUnreadSteps = 256, kNorms = Optimizer::kNorms;

std::unique_ptr<Model> allocated_model(Device& device, const Recipe& recipe, const TextShape& text) {
  std::unique_ptr<Model> model = make_model(device, recipe.model, text);
  model->parameters().allocate(device, training_type(recipe.train.precision, device), true);
  return model;
}

bool all_finite(std::span<const float> values) {
  return std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); });
}

}  // namespace

int64_t scheduled_row(const TrainConfig& config, int64_t rows, int64_t step, int64_t index) {
  const int64_t seen = step * config.batch + index;
  return permute(seen % rows, rows, random_stream(config.seed, Purpose::kShuffle, seen / rows));
}

Step scheduled_step(const TrainConfig& config, const Corpus& corpus, int64_t number) {
  Step step{static_cast<uint64_t>(config.seed), number, config.batch, 0, config.schedule_learning_rate > 0};
  for (int i = 0; i < config.batch; ++i)
    step.tokens += corpus.shape(scheduled_row(config, corpus.size(), number, i)).target;
  return step;
}

DType compute_type(const std::string& precision, const Device& device) {
  if (precision == "int8" && !device.takes_packed_weights())
    throw InputError("train.precision = int8 runs only on the CPU: give --device cpu, or use bf16");
  return precision == "bf16" || (precision == "auto" && device.has_fast_bf16()) ? DType::kBf16 : DType::kF32;
}

DType training_type(const std::string& precision, const Device& device) {
  if (precision == "int8")
    throw InputError("train.precision = int8 is for sampling and scoring, and cannot train");
  return compute_type(precision, device);
}

std::string resolved_precision(const std::string& precision, const Device& device) {
  if (precision != "auto") return precision;
  return compute_type(precision, device) == DType::kBf16 ? "bf16" : "fp32";
}

Trainer::Trainer(Device& device, const Recipe& recipe, const TextShape& text, const Corpus& corpus,
                 Ranks& ranks, Start start)
    : device_(device),
      recipe_(recipe),
      corpus_(corpus),
      ranks_(ranks),
      share_(ranks.share_of(recipe.train.micro_batches())),
      model_(allocated_model(device, recipe, text)),
      optimizer_(model_->parameters(), recipe.train),
      gradient_sum_(model_->parameters(), recipe.train, ranks),
      terms_(std::ssize(model_->loss_terms())),
      unread_results_(zeros(device, kMostUnreadSteps, kNorms + share_.count * terms_)) {
  if (start == kFromSeed) restart();
}

void Trainer::restart() {
  fill_zero(model_->parameters().values());  // a failed step may have left NaN between the parameters
  model_->parameters().initialise(recipe_.train.seed);
  if (!device_.shape_only()) start_from_unigram(model_->parameters(), corpus_);
  optimizer_.start();
}

int64_t Trainer::compute_gradients(int64_t number, const Tensor& losses) {
  const TrainConfig& config = recipe_.train;
  const Step step = scheduled_step(config, corpus_, number);
  const int size = config.rows_per_micro_batch();
  gradient_sum_.over(share_.count, [&](int64_t own) {
    const auto first = static_cast<int32_t>((share_.first + own) * size);
    std::vector<NumberedExample> examples;
    for (int32_t i = first; i < std::min(first + size, config.batch); ++i)
      examples.push_back({corpus_.at(scheduled_row(config, corpus_.size(), number, i)), i});
    Tape tape;
    model_->add_losses(examples, step, losses.col_range(own * terms_, terms_));
    tape.backward();
  });
  return step.tokens;
}

void Trainer::step(int64_t number) {
  if (std::ssize(unread_steps_) == kMostUnreadSteps) read_results();
  const Tensor row = unread_results_.row_range(std::ssize(unread_steps_), 1);
  const int64_t tokens = compute_gradients(number, row.col_range(kNorms, row.cols() - kNorms));
  model_->decay_schedule(recipe_.train.schedule_learning_rate * learning_rate_factor(recipe_.train, number));
  optimizer_.update(number, row.col_range(0, kNorms));
  unread_steps_.emplace_back(number, tokens);
}

// The losses are added here, in the order of their micro-batches, so they too ignore who computed which.
void Trainer::read_results() {
  const auto steps = std::exchange(unread_steps_, {});
  const std::vector<std::vector<float>> tables =
      ranks_.gather_lists(read<float>(unread_results_.row_range(0, std::ssize(steps))));
  fill_zero(unread_results_);
  for (size_t i = 0; i < steps.size(); ++i) {
    const auto row_of = [&](const std::vector<float>& table) {
      return std::span(table).subspan(i * (table.size() / steps.size()), table.size() / steps.size());
    };
    std::vector<float> terms(terms_);
    for (const std::vector<float>& table : tables) {
      const std::span losses = row_of(table).subspan(kNorms);
      for (size_t j = 0; j < losses.size(); ++j) terms[j % terms_] += losses[j];
    }
    const std::span norms = row_of(tables.front()).first(kNorms);
    const auto [number, tokens] = steps[i];
    if (!all_finite(terms) || !all_finite(norms)) throw NotFinite(number, !all_finite(terms));
    results_.push_back({{terms.begin(), terms.end()}, std::sqrt(double{norms.front()}), tokens});
  }
}

std::vector<StepResult> Trainer::collect() {
  read_results();
  return std::exchange(results_, {});
}

std::unique_ptr<Model> Trainer::averaged_model() const {
  std::unique_ptr<Model> averaged = make_model(device_, recipe_.model, model_->text());
  const Tensor& rounded = model_->parameters().rounded();
  averaged->parameters().share(
      optimizer_.average(),
      rounded ? cast(optimizer_.average().col_range(0, rounded.cols()), DType::kBf16) : Tensor());
  return averaged;
}

}  // namespace dlm
