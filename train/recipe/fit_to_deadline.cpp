#include <algorithm>
#include <utility>

#include "engine/tools/profiler.h"
#include "train/recipe/resolve.h"
#include "train/run/loop.h"
#include "train/step/trainer.h"

namespace dlm {
namespace {

// In a smaller step the optimiser, whose cost is fixed, would take much of the time.
constexpr double kLeastTokensInStep = 384;
constexpr double kValidationShare = 0.05;  // of the time
constexpr int kLeastValidations = 2, kLeastValidRows = 16;
constexpr int kStepsPerWarmUp = 10, kStepsPerFadeIn = 5;

class Budget {
 public:
  Budget(Recipe& recipe, double deadline, const Dataset& dataset, const DeviceChoice& choice, Ranks& ranks)
      : recipe_(recipe),
        config_(recipe.train),
        deadline_(deadline),
        row_tokens_(mean_tokens(*dataset.train)),
        dataset_(dataset),
        device_(choice.open(recipe.train.precision)),
        ranks_(ranks) {}

  void fit() {
    fit_batch();
    fit_steps_and_validation();
    recipe_.offer(config_.warmup, std::min(config_.warmup, config_.steps / kStepsPerWarmUp));
    for (const RecipeKey& key : keys_of(recipe_)) {
      if (!key.is(kFadesIn) || is_another_methods(key.name, recipe_)) continue;
      int& steps = *std::get<int*>(key.field);
      recipe_.offer(steps, std::min(steps, config_.steps / kStepsPerFadeIn));
    }
  }

 private:
  double seconds_left() const { return ranks_.gather(deadline_ - now()).front(); }

  // The batch is halved as far as it may be, which is cheap to time, and doubles back while enough steps fit.
  void fit_batch() {
    std::vector<int> larger;
    for (TrainConfig half = config_; config_.least_steps > 0 && !recipe_.chose(&config_.batch);) {
      half.batch /= 2;
      if (half.batch < 2 || half.batch * row_tokens_ < kLeastTokensInStep ||
          half.micro_batches() < ranks_.count())
        break;
      larger.push_back(std::exchange(config_.batch, half.batch));
    }
    const int smallest = config_.batch;
    double steps = time_steps();
    while (!larger.empty() && steps / 2 >= config_.least_steps) {
      config_.batch = larger.back();
      larger.pop_back();
      steps /= 2;
    }
    if (config_.batch != smallest) time_steps();
  }

  // A step's tokens over those of a mean one. With few rows in a step, that varies widely.
  double relative_size(int64_t step) const {
    const Corpus& corpus = *dataset_.train;
    double tokens = 0;
    for (int i = 0; i < config_.batch; ++i) {
      const RowShape shape = corpus.shape(scheduled_row(config_, corpus.size(), step, i));
      tokens += shape.prompt + shape.target;
    }
    return tokens / (config_.batch * row_tokens_);
  }

  // Returns how many would fit.
  double time_steps() {
    constexpr double kLongestTrial = 6, kTrialShare = 0.015;
    constexpr int kLeastSteps = 3;
    trainer_.emplace(*device_, recipe_, recipe_.text_shape(dataset_.tokenizer, dataset_.embeddings),
                     *dataset_.train, ranks_);
    trainer_->step(0);
    device_->synchronize();
    const double start = now(), trial = std::min(kLongestTrial, kTrialShare * (deadline_ - start));
    std::vector<double> times;
    while (std::ssize(times) < kLeastSteps || ranks_.gather(start + trial - now()).front() > 0) {
      const int64_t number = std::ssize(times) + 1;
      const double began = now();
      trainer_->step(number);
      device_->synchronize();
      times.push_back((now() - began) / relative_size(number));
    }
    // The median, since the first steps also fault memory in, and any may meet a busy machine.
    std::ranges::sort(times);
    step_seconds_ = ranks_.gather(times[times.size() / 2]).front();
    return seconds_left() / step_seconds_;
  }

  double time_validation(int rows, int samples) const {
    Recipe small = recipe_;
    small.train.valid_rows = rows;
    small.train.samples = samples;
    const double start = now();
    validate(*trainer_->averaged_model(), small, dataset_, ranks_);
    return ranks_.gather(now() - start).front();
  }

  // Validations first become fewer, then score fewer rows, and at last show no samples.
  void fit_steps_and_validation() {
    const int timed = std::clamp(config_.valid_rows, 1, std::max(kLeastValidRows, config_.batch));
    const double row_seconds = time_validation(std::min(timed, config_.valid_rows), 0) / timed,
                 sample_seconds = time_validation(0, config_.samples), left = seconds_left();
    const auto seconds = [&] {
      return scored_rows(config_, dataset_) * row_seconds + (config_.samples > 0 ? sample_seconds : 0);
    };
    const auto whole = [](double count) { return static_cast<int>(std::clamp<double>(count, 1, INT32_MAX)); };
    if (config_.valid_every > 0) {
      config_.steps = whole(left / (step_seconds_ + seconds() / config_.valid_every));
      return;
    }
    const int count =
        !recipe_.chose(&config_.valid_every)
            ? std::clamp(whole(kValidationShare * left / seconds()), kLeastValidations, kValidationsInRun)
            : kValidationsInRun;
    const double each = kValidationShare * left / count;
    if (sample_seconds > each) recipe_.offer(config_.samples, 0);
    if (seconds() > each)
      recipe_.offer(config_.valid_rows,
                    std::min(config_.valid_rows, std::max(kLeastValidRows, whole(each / row_seconds))));
    config_.steps = whole((left - count * seconds()) / step_seconds_);
    if (count < kValidationsInRun) config_.valid_every = static_cast<int>(ceil_div(config_.steps, count));
  }

  Recipe& recipe_;
  TrainConfig& config_;
  double deadline_, row_tokens_, step_seconds_ = 0;
  const Dataset& dataset_;
  std::unique_ptr<Device> device_;
  Ranks& ranks_;
  std::optional<Trainer> trainer_;
};

}  // namespace

void fit_to_deadline(Recipe& recipe, double deadline, const Dataset& dataset, const DeviceChoice& choice,
                     Ranks& ranks) {
  Budget(recipe, deadline, dataset, choice, ranks).fit();
}

}  // namespace dlm
