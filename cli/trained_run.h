#pragma once

#include "cli/job.h"
#include "train/run_folder.h"

namespace dlm {

// What `dlm sample` and `dlm eval` share: their flags, and the run that those name.
class TrainedRun {
 public:
  void declare(Flags& flags);
  // Inside `job.run`.
  void open();

  const std::string& path() const { return path_; }
  // The [sample] table as it would be after these further assignments.
  SampleConfig sampling_with(const std::vector<std::string>& assignments) const;

  // Writes `repeats` texts for each prompt, and hands them over in order, on every rank.
  using Take = std::function<void(const std::string& prompt, const std::string& text, const Sample& sample)>;
  void write(const std::vector<std::string>& prompts, int64_t repeats, const Take& take) const;

  Job job;
  Recipe recipe;  // with --set applied, and the [sample] table resolved
  Tokenizer tokenizer;
  std::unique_ptr<Device> device;
  std::unique_ptr<Model> model;
  int64_t step = 0, seed = 0, batch = 32;
  std::function<void(const Draft&)> watch;  // as in SampleRequest

 private:
  SampleConfig unresolved_;
  std::string path_, weights_ = "ema", sampler_;
  std::vector<std::string> assignments_;
  std::optional<int64_t> steps_;
  std::optional<double> delta_, eta_;
};

}  // namespace dlm
