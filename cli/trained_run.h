#pragma once

#include "cli/flags.h"
#include "cli/sweep.h"
#include "cli/terminal.h"
#include "sample/prompt.h"
#include "train/run/loaded_run.h"
#include "train/run/run_data.h"

namespace dlm {

// What `dlm sample` and `dlm eval` share: their flags, and the run that those name.
class TrainedRun : public LoadedRun {
 public:
  void declare(Flags& flags);
  // The same flags for another folder. Neither run is open yet.
  TrainedRun with_path(std::string path) const;
  // Inside `job.run`. Refuses a key that has no effect on this use, under any setting of the sweeps.
  void open(const Use& use = {.reads_data = true}, const std::vector<std::string>& sweeps = {},
            const DataFlags& data = {});

  const std::string& path() const { return path_; }
  const std::string& weights() const { return weights_; }

  // One for each source. `earlier` prompts came before these, which messages count.
  std::vector<Prompt> prompts_of(std::span<const Record> asked, int64_t earlier = 0,
                                 bool are_raw = false) const;
  // Writes `repeats` texts for each prompt, and hands them over in order, on every rank. A prompt that has
  // been written for since `start_again` gets other texts.
  using Take = std::function<void(const Prompt& prompt, const std::string& text, const Sample& sample)>;
  void write(const std::vector<Prompt>& prompts, int64_t repeats, const Take& take);
  void start_again() { numbers_ = {}; }

  struct Sampling {
    Setting setting;
    SampleConfig config;  // resolved
  };

  Job job;
  std::vector<Sampling> samplings;  // one for each setting; the recipe has the first
  int64_t seed = 0, batch = 32;
  std::function<void(const Draft&)> watch;  // these two as in SampleRequest
  KeptCache* kept = nullptr;

 private:
  void explain_stop(const Prompt& prompt, const Sample& sample);
  void choose_samplings(const Use& use, const std::vector<std::string>& sweeps);

  std::string path_, weights_ = "ema", sampler_;
  std::vector<std::string> assignments_;
  std::optional<int64_t> steps_, best_of_;
  std::optional<double> delta_, eta_;
  NoiseNumbers numbers_;
  bool has_explained_stop_ = false;
};

// The files that the flags name, or else the rows that the run kept out of training.
inline Split held_out(TrainedRun& run, const DataFlags& flags) {
  if (flags.any() && !flags.has_files()) throw InputError("--source and --target go with --data");
  flags.apply(run.recipe);
  return split_to_score(RunFolder(run.path()), run.recipe, run.tokenizer, *run.model, flags.has_files(),
                        print_notice);
}

}  // namespace dlm
