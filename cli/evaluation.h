#pragma once

#include "cli/data_flags.h"
#include "cli/trained_run.h"
#include "eval/likelihood.h"
#include "eval/provenance.h"

namespace dlm {

// The part of `dlm eval` that runs one model on one split, on all the ranks.
class Evaluation {
 public:
  // What one setting of the sampler wrote, and what that cost.
  struct Written {
    std::vector<std::string> texts;
    std::string sampler, settings;
    int64_t unended = 0;
    std::vector<Score> calls, speed;
  };

  // `run` is open. At most `limit` rows and sources are used.
  Evaluation(TrainedRun& run, const DataFlags& data, std::optional<int64_t> limit,
             std::optional<double> error);

  std::span<const Record> pairs() const;
  void measure_likelihood();
  // For each setting: a text for each source, or `samples` plain ones.
  void write(int64_t samples);
  // Has the sources stand in for the model's texts.
  void copy();
  // Prints a line for each record.
  void print_each(bool as_json) const;

  Provenance provenance;
  JsonLine fields;  // that the likelihood was worked out from
  std::vector<Score> likelihood;
  std::vector<Written> written;

 private:
  Written write_with(const SampleConfig& config, const std::vector<Prompt>& prompts, int64_t repeats);

  TrainedRun& run_;
  Split split_;
  Overlap overlap_;
  int64_t limit_;
  LikelihoodOptions options_;
};

}  // namespace dlm
