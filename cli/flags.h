#pragma once

#include <omp.h>

#include "cli/command.h"
#include "engine/ranks/ranks.h"
#include "eval/metrics/metrics.h"
#include "eval/programs/programs.h"
#include "train/recipe/recipe.h"
#include "train/run/plan.h"

namespace dlm {

// The flags of every command that computes.
class DeviceFlags {
 public:
  void declare(Flags& flags) {
    flags.add("--device", name_,
              "cpu, cuda or another name from `dlm info` (default: a GPU if there is one)");
    flags.add_count("--threads", threads_, 1, 1024, "CPU threads (default: all)");
    flags.add("--tuning", tuning_, "A GPU: take the variants of its kernels from this table of `dlm tune`");
  }

  // The thread count also holds for what runs beside the device, such as tokenising.
  DeviceChoice choice() const {
    if (threads_ > 0) omp_set_num_threads(static_cast<int>(threads_));
    return {name_, static_cast<int>(threads_), {tuning_}};
  }

 private:
  std::string name_ = "auto", tuning_;
  int64_t threads_ = 0;
};

// The flags that let the CPU help a device that is being ported. See docs/porting.md.
class PortingFlags {
 public:
  void declare(Flags& flags);
  // Runs `body` with that help, and returns its exit status.
  int run(const std::function<int()>& body) const;

 private:
  bool fallback_ = false, compare_ = false;
  std::optional<double> tolerance_;
};

// The flags and the life of a command that can run on several ranks.
class Job {
 public:
  void declare(Flags& flags);

  // Runs `body` on every rank and returns its exit status. Only rank 0 prints, unless another fails alone.
  int run(const std::function<int()>& body);

  // Before `run`, for a command that only plans: starts no ranks for --gpus, and returns its number.
  std::optional<int64_t> only_plan();

  // Inside `run`.
  Ranks& ranks() const { return *ranks_; }
  const DeviceChoice& device() const { return device_; }

 private:
  void start();
  [[noreturn]] void fail(int status, const char* reason) const;

  DeviceFlags device_flags_;
  PortingFlags porting_flags_;
  int64_t gpus_ = 0, timeout_ = 600;
  bool plans_gpus_ = false;
  Ranks* ranks_ = nullptr;
  DeviceChoice device_;
};

// --data, --source and --target, each of which overrides its recipe key when given.
class DataFlags {
 public:
  void declare(Flags& flags, const std::string& files_help) {
    flags.add("--data", files_, files_help);
    flags.add("--source", source_, "The column of a pair's input: a name, a number, or a+b for several");
    flags.add("--target", targets_, "The column of the text; several are alternatives");
  }

  bool has_files() const { return !files_.empty(); }
  bool any() const { return has_files() || source_ || !targets_.empty(); }

  void apply(DataOptions& options) const {
    if (has_files()) options.files = files_;
    if (source_) options.read.source = *source_;
    if (!targets_.empty()) options.read.targets = targets_;
  }

  void apply(Recipe& recipe) const {
    apply(recipe.data);
    if (source_) recipe.note_flag(&recipe.data.read.source, "--source");
    if (!targets_.empty()) recipe.note_flag(&recipe.data.read.targets, "--target");
  }

 private:
  std::vector<std::string> files_, targets_;
  std::optional<std::string> source_;
};

// The flags that `dlm score` and `dlm eval` share.

inline const std::vector<std::string> kMetricFlags{"--bleu", "--bleu-tokenizer", "--rouge-stem"};
inline const std::vector<std::string> kProgramFlags{"--verdicts", "--python", "--program-seconds",
                                                    "--program-memory", "--allow-unconfined"};

inline void declare_metric_flags(Flags& flags, MetricOptions& options) {
  flags.add_choice("--bleu", options.bleu, {"words", "paradetox", "tokens"},
                   "BLEU's protocol: words is sacrebleu's and the default, and paradetox is over characters");
  flags.add("--bleu-tokenizer", options.bleu_tokenizer,
            "The tokenizer of --bleu tokens (multilingual BERT's)");
  flags.add("--rouge-stem", options.rouge_stem, "Stem words before ROUGE compares them");
}

struct ProgramOptions {
  SandboxOptions sandbox;
  std::optional<std::string> verdicts_path;
};

inline void declare_program_flags(Flags& flags, ProgramOptions& options) {
  flags.add("--verdicts", options.verdicts_path,
            "Write each program and its verdict to this file, as JSON lines");
  flags.add("--python", options.sandbox.python, "The interpreter that runs programs (python3)");
  flags.add("--program-seconds", options.sandbox.seconds, "Processor time for each program (5)");
  flags.add_count("--program-memory", options.sandbox.mebibytes, 64, 1 << 20,
                  "MiB of memory for each program (512)");
  flags.add("--allow-unconfined", options.sandbox.allow_unconfined,
            "Run programs even where they cannot be kept from your files and network");
}

}  // namespace dlm
