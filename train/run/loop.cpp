#include "train/run/loop.h"

#include <algorithm>
#include <filesystem>
#include <numeric>

#include "engine/tools/finite_watch.h"
#include "engine/tools/profiler.h"
#include "train/run/run_folder.h"

namespace dlm {
namespace {

constexpr const char* kAdvice = ". The last checkpoint is unharmed; a lower train.learning_rate may help";

class Loop {
 public:
  Loop(Trainer& trainer, const Recipe& recipe, const Dataset& dataset, const Overlap& overlap,
       const RunFolder& folder, TrainingObserver& observer)
      : trainer_(trainer),
        ranks_(trainer.ranks()),
        recipe_(recipe),
        config_(recipe.train),
        dataset_(dataset),
        overlap_(overlap),
        folder_(folder),
        ties_(folder.ties()),
        observer_(observer) {
    load();
    if (ranks_.leads()) folder.drop_metrics_after(progress_.step);
    first_step_ = progress_.step;
    started_ = logged_ = saved_ = now();
  }

  int64_t run(int64_t stop_at) {
    last_step_ = std::min<int64_t>(stop_at, config_.steps);
    const int64_t valid_every =
        config_.valid_every > 0 ? config_.valid_every : ceil_div(config_.steps, kValidationsInRun);
    for (bool stopping = progress_.step >= last_step_; !stopping;) {
      trainer_.step(progress_.step++);
      // Signals and clocks differ between ranks, so they vote. That waits for their hosts, and for no device.
      const bool is_due = ranks_.leads() && now() - saved_ >= 60 * config_.checkpoint_minutes;
      const int wish = ranks_.most(observer_.wants_to_stop() ? kStop : is_due ? kSave : kGoOn);
      stopping = progress_.step == last_step_ || wish == kStop;
      const bool validates = progress_.step % valid_every == 0 || progress_.step == config_.steps;
      const bool saves = wish == kSave;
      const bool is_first = progress_.step == first_step_ + 1;
      if (stopping || validates || saves || is_first || progress_.step % config_.log_every == 0) log();
      if (validates) run_validation();
      if (saves && !stopping) save();
    }
    save();
    return progress_.step;
  }

  // A failure shows only when results are read, some steps later. Steps repeat exactly, so the run goes back
  // to its checkpoint and takes the failing one again under watch.
  std::string explain(const NotFinite& failure) {
    trainer_.restart();
    progress_ = {};
    load();
    observer_.on_replay(failure, progress_.step);
    while (progress_.step < failure.step) {
      trainer_.step(progress_.step++);
      if (ranks_.most(observer_.wants_to_stop() ? kStop : kGoOn) == kStop) return "the search was stopped";
    }
    const std::string op = first_non_finite_op(trainer_, failure.step);
    return op.empty() ? "it did not happen again" : "it began in " + op;
  }

 private:
  enum Wish { kGoOn, kSave, kStop };

  void load() {
    // Weights with no checkpoint beside them are somebody's result, which starting afresh would overwrite.
    // A fine-tuning run has a checkpoint from step 0.
    if (recipe_.run.has_parent() || std::filesystem::exists(folder_.checkpoint()) ||
        std::filesystem::exists(folder_.averaged_weights())) {
      progress_ = load_checkpoint(folder_.checkpoint(), trainer_);
    } else {
      trainer_.restart();
    }
    expect_agreement(ranks_, {{"the step of the checkpoint that it sees", concat(progress_.step)}});
  }

  // Also what stops a run whose numbers are no longer finite, so it comes before every save.
  void log() {
    const std::vector<StepResult> results = trainer_.collect();
    if (!ranks_.leads()) return;
    const std::vector<std::string> names = trainer_.model().loss_terms();
    std::vector<double> terms(names.size());
    double tokens = 0, norm = 0;
    for (const StepResult& result : results) {
      for (size_t i = 0; i < terms.size(); ++i) terms[i] += result.terms[i] / results.size();
      norm += result.gradient_norm / results.size();
      tokens += result.tokens;
    }
    const double time = now(), step_seconds = (time - started_) / (progress_.step - first_step_);
    const TrainingStatus status{progress_.step, last_step_, std::accumulate(terms.begin(), terms.end(), 0.0),
                                tokens / (time - logged_), step_seconds * (last_step_ - progress_.step)};
    JsonLine line = JsonLine().integer("step", progress_.step).number("loss", status.loss);
    for (size_t i = 0; i < terms.size(); ++i) line.number(names[i] + "_loss", terms[i]);
    folder_.append_metrics(line.number("gradient_norm", norm)
                               .number("learning_rate", config_.learning_rate *
                                                            learning_rate_factor(config_, progress_.step - 1))
                               .number("tokens_per_second", status.tokens_per_second));
    observer_.on_status(status);
    logged_ = time;
  }

  void run_validation() {
    const Validation validation = validate(*trainer_.averaged_model(), recipe_, dataset_, ranks_);
    ranks_.on_leader([&] { record(validation); });
  }

  void record(const Validation& validation) {
    bool is_best = false;
    if (validation.perplexity) {
      const double nats = validation.perplexity->per_token.total();
      JsonLine line = JsonLine().integer("step", progress_.step);
      folder_.append_metrics(add_overlap(
          trainer_.model().measure() == Measure::kLoss
              ? line.number("valid_loss", nats)
              : line.number("valid_nats", nats).number("valid_perplexity", validation.perplexity->value()),
          overlap_));
      is_best = nats < progress_.best_validation;
      if (is_best) {
        progress_.best_validation = nats;
        save_average(folder_.best_weights());
      }
    }
    observer_.on_validation(progress_.step, validation, is_best);
    logged_ = now();
  }

  void save_average(const std::string& path) const {
    save_weights(path, trainer_.model().parameters(), trainer_.optimizer().average(), progress_.step, ties_);
  }

  void save() {
    // The loss shows an update that overflowed only a step later.
    expect(is_finite(trainer_.model().parameters().values()), "step ", progress_.step,
           ": the weights are not finite; it began in the optimiser", kAdvice);
    ranks_.on_leader([this] {
      save_checkpoint(folder_.checkpoint(), trainer_, progress_, ties_);
      save_average(folder_.averaged_weights());
    });
    logged_ = saved_ = now();
  }

  Trainer& trainer_;
  Ranks& ranks_;
  const Recipe& recipe_;
  const TrainConfig& config_;
  const Dataset& dataset_;
  const Overlap& overlap_;
  const RunFolder& folder_;
  Facts ties_;
  TrainingObserver& observer_;
  Progress progress_;
  int64_t first_step_, last_step_ = 0;
  double started_, logged_, saved_;
};

}  // namespace

int64_t run_loop(Trainer& trainer, const Recipe& recipe, const Dataset& dataset, const Overlap& overlap,
                 const RunFolder& folder, int64_t stop_at, TrainingObserver& observer) {
  Loop loop(trainer, recipe, dataset, overlap, folder, observer);
  try {
    return loop.run(stop_at);
  } catch (const NotFinite& failure) {
    throw Error(concat(failure.what(), "; ", loop.explain(failure), kAdvice));
  }
}

}  // namespace dlm
