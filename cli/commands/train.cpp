#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <sstream>

#include "cli/flags.h"
#include "cli/tables.h"
#include "cli/terminal.h"
#include "engine/ranks/launcher_pause.h"
#include "engine/tools/profiler.h"
#include "train/run/loop.h"
#include "train/run/run.h"

namespace dlm {
namespace {

volatile std::sig_atomic_t received = 0;

void note_signal(int number) {
  received = number;
  if (number == SIGTERM) pause_launcher();
  if (number != SIGHUP) std::signal(number, SIG_DFL);  // a closing terminal sends two
}

std::string duration(double seconds) {
  const auto whole = static_cast<int64_t>(seconds);
  return whole < 3600 ? fmt::format("{}m{:02}s", whole / 60, whole % 60)
                      : fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

// Shows a run on stderr, and turns Ctrl-C, SIGTERM, SIGHUP or SIGUSR1 into a request to save and stop. A
// second one kills.
class TrainingDisplay : public TrainingObserver {
 public:
  TrainingDisplay(Measure measure, const Overlap& overlap) : measure_(measure) {
    const auto rows = std::ranges::count(overlap.rows, true),
               sources = std::ranges::count(overlap.sources, true);
    if (rows > 0) {
      caveat_ = fmt::format("; {} of its {} rows are in training", rows, overlap.rows.size());
    } else if (sources > 0) {
      caveat_ = fmt::format("; {} of its {} sources are in training", sources, overlap.sources.size());
    }
    if (!overlap.complete) caveat_ += "; an earlier run's data is gone, and may hold its rows";
    std::signal(SIGINT, note_signal);
    std::signal(SIGTERM, note_signal);
    std::signal(SIGUSR1, note_signal);  // the one that mpirun passes on and survives
    if (std::signal(SIGHUP, note_signal) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // under nohup
    // Ctrl-C also kills the tee that stderr may lead to, and the checkpoint must still be written.
    std::signal(SIGPIPE, SIG_IGN);
  }

  bool wants_to_stop() override { return received != 0; }

  void on_status(const TrainingStatus& status) override {
    constexpr double kSecondsBetweenLogLines = 10;
    const std::string line =
        fmt::format("step {}/{}  loss {:.3f}  {:.0f} tokens/s  {} left", status.step, status.last_step,
                    status.loss, status.tokens_per_second, duration(status.seconds_left));
    if (status_is_shown() && status.step < status.last_step) {
      print_status(line);
    } else if (now() - last_line_ >= kSecondsBetweenLogLines || status.step == status.last_step) {
      print_notice(line);
      last_line_ = now();
    }
  }

  void on_validation(int64_t step, const Validation& validation, bool is_best) override {
    if (validation.perplexity) {
      const Perplexity& result = *validation.perplexity;
      const bool is_loss = measure_ == Measure::kLoss;
      print_notice(fmt::format("step {}  validation {} {:.5g}{}{}", step,
                               is_loss                       ? "loss"
                               : measure_ == Measure::kBound ? "perplexity ≤"
                                                             : "perplexity =",
                               is_loss ? result.per_token.total() : result.value(),
                               is_best ? "  (best so far)" : "", caveat_));
    }
    for (const Record& sample : validation.samples) {
      print_notice(concat("  ", sample.source, sample.source.empty() ? "" : "  →  ", sample.targets.front()));
    }
  }

  void on_replay(const NotFinite& failure, int64_t from) override {
    print_notice(concat(failure.what(), "; going back to step ", from, " to find the op"));
  }

 private:
  Measure measure_;
  std::string caveat_;  // on each validation
  double last_line_ = 0;
};

void print_profile(const Profiler& profiler, double seconds) {
  const Peaks peaks = measure_peaks(*profiler.device);
  const std::vector<OpRow> rows = op_rows(profiler, peaks, 1, false);
  double outside = seconds - profiler.own_seconds;
  for (const OpRow& row : rows) outside -= row.seconds;
  std::istringstream table(peaks_text(peaks) + "\n" + op_table(rows, outside));
  for (std::string line; std::getline(table, line);) print_notice(line);
}

double mebibytes(int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

class TrainCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("recipe", recipe_name_, "A TOML file, or a name from `dlm recipes`");
    flags.add("--out", out_, "The new run's folder");
    flags.add("--resume", resume_, "Continue the run in this folder");
    flags.add(
        "--init", init_,
        "Start from a Llama or Qwen model's name or folder, or from a run, whose recipe is then the default");
    data_flags_.declare(
        flags, "Files of text or tables; folders; shards (a tiny recipe's default: the built-in task)");
    flags.add("--valid", valid_, "Files for validation, in place of a share of the others");
    flags.add_count("--steps", steps_, 0, INT32_MAX,
                    "The schedule's length; 0 only converts what --init names");
    flags.add("--minutes", minutes_, "Time a few steps, then fix the length that takes this long");
    flags.add_count("--stop-at", stop_at_, 1, INT32_MAX, "Save and stop after this step");
    flags.add_count("--seed", seed_, 0, INT64_MAX, "Decides every random number");
    flags.add_repeated("--set", assignments_, "key=value, over the recipe's (see `dlm recipes --keys`)");
    flags.add("--dry-run", dry_run_,
              "Print the run's tokens, FLOPs, memory, disk and time, and train nothing");
    flags.add_count("--ranks", ranks_, 1, 1 << 16, "With --dry-run: plan for this many GPUs or processes");
    flags.add("--profile", profile_, "End with the time that each op took");
    flags.add("--json", json_, "Print the result as JSON");
    job_.declare(flags);
  }

  int run() override {
    if (!dry_run_) refuse({"--ranks"}, "goes with --dry-run; to train on several, give --gpus or use mpirun");
    if (const auto gpus = dry_run_ ? job_.only_plan() : std::nullopt) {
      refuse({"--ranks"}, "and --gpus say the same; give one");
      ranks_ = gpus;
    }
    return job_.run([this] {
      Run run({.folder = folder(),
               .origin = origin(),
               .device = dry_run_ ? job_.device().for_planning() : job_.device(),
               .is_dry = dry_run_,
               .minutes = minutes_,
               .stop_at = stop_at_},
              job_.ranks(), print_notice);
      if (dry_run_) return print_forecast(run);
      run.start();
      if (!run.was_finished()) print_start(run);
      return train(run);
    });
  }

 private:
  const std::string& folder() const { return resume_.empty() ? out_ : resume_; }

  std::optional<RunOrigin> origin() const {
    if (!resume_.empty()) {
      refuse({"--tuning"}, "does not go with --resume: a run keeps the table that it started with");
      if (!recipe_name_.empty() || !out_.empty() || !init_.empty() || data_flags_.any() || !valid_.empty() ||
          steps_ || minutes_ || seed_ || !assignments_.empty()) {
        throw InputError(
            "--resume takes the recipe and the data from the run; leave out the flags that would change "
            "them");
      }
      return std::nullopt;
    }
    if (recipe_name_.empty() && (init_.empty() || !RunFolder(init_).holds_run()))
      throw InputError(
          init_.empty()
              ? "give a recipe, such as clock-tiny, or --resume DIR"
              : init_ + ": not a run folder; to start from a model, give a recipe too, such as clock-tiny");
    if (out_.empty() && !dry_run_) throw InputError("give --out DIR, a new folder for the run");
    if (steps_ && minutes_) throw InputError("give --steps or --minutes, not both");
    if (minutes_ && !(*minutes_ > 0 && *minutes_ < 1e7))
      throw InputError("--minutes must be a positive number");
    return RunOrigin{recipe_name_, init_, data_flags_.has_files(), [this](Recipe& recipe) { apply(recipe); }};
  }

  void apply(Recipe& recipe) const {
    for (const std::string& assignment : assignments_) recipe.set(assignment);
    data_flags_.apply(recipe);
    if (!valid_.empty()) {
      recipe.data.valid = valid_;
      recipe.note_flag(&recipe.data.valid, "--valid");
    }
    if (steps_) recipe.set(concat("train.steps=", *steps_), "--steps");
    if (seed_) recipe.train.seed = *seed_;
  }

  int print_forecast(const Run& run) const {
    const Workload workload = run.workload();
    const DeviceChoice device = job_.device().for_planning();
    const Forecast whole = forecast(
        workload, run.plan(),
        {device.name, static_cast<int>(ranks_.value_or(job_.ranks().count())), minutes_, device.stands_in});
    if (device.stands_in)
      print_notice(
          "this build has no CUDA, so the time and the memory are rougher than those of `make emulate`");
    print_result(json_ ? forecast_json(whole, run.plan()) : forecast_text(whole, run.plan(), workload));
    return 0;
  }

  void print_start(const Run& run) const {
    const TrainConfig& config = run.recipe().train;
    const int ranks = job_.ranks().count();
    const std::string size = concat(run.plan().parameters, " parameters, ", run.dataset().tokenizer.size(),
                                    " tokens in the vocabulary");
    if (config.steps == 0) return print_notice(size);
    print_notice(fmt::format("{}, {} rows; {} steps of {} in {}, {:.1f} MiB at peak; {}{}", size,
                             run.dataset().train->size(), config.steps, config.batch, config.precision,
                             mebibytes(run.plan().peak_bytes),
                             ranks > 1 ? concat(ranks, " ranks, each on ") : "", run.device().description()));
  }

  int train(Run& run) const {
    TrainingDisplay display(run.measure(), run.overlap());
    Profiler profiler;
    std::optional<ProfilerScope> profiling;
    if (profile_) profiling.emplace(run.device(), profiler);
    const double start = now();
    const int64_t done = run.train(display), steps = run.recipe().train.steps;
    const double seconds = now() - start;
    if (profile_) print_profile(profiler, seconds);
    const Cuts& cuts = run.dataset().cuts;
    JsonLine result = JsonLine()
                          .integer("step", done)
                          .integer("steps", steps)
                          .number("seconds", seconds)
                          .integer("peak_bytes", run.device().arena().peak())
                          .integer("sources_cut", cuts.sources)
                          .integer("targets_cut", cuts.targets)
                          .integer("records_dropped", cuts.dropped)
                          .integer("tokens_dropped", cuts.dropped_tokens);
    run.finish();
    if (json_) print_result(add_overlap(result, run.overlap()).str());
    print_notice(done < steps
                     ? concat("saved at step ", done, "; to go on: dlm train --resume ", folder())
                     : concat("finished ", done, " steps; to see what it writes: dlm sample ", folder()));
    const int signal = job_.ranks().most(received);
    return signal == 0 ? 0 : 128 + signal;
  }

  std::string recipe_name_, out_, resume_, init_;
  std::vector<std::string> valid_, assignments_;
  std::optional<int64_t> steps_, seed_, ranks_;
  std::optional<double> minutes_;
  int64_t stop_at_ = INT64_MAX;
  bool dry_run_ = false, profile_ = false, json_ = false;
  DataFlags data_flags_;
  Job job_;
};

const bool registered = add_command<TrainCommand>(
    {"train", "Train a model, or continue a run",
     "dlm train clock-tiny --data pairs.tsv --source toxic --target neutral --out run --minutes 10"});

}  // namespace
}  // namespace dlm
