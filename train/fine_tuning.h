#pragma once

#include "data/safetensors.h"
#include "train/run_folder.h"
#include "train/trainer.h"

namespace dlm {

// Trained weights expect in full what a method fades in. So it fades in again only if the recipe's writer
// chose other steps for that than the parent had.
void skip_fade_ins(Recipe& recipe, const Recipe& parent);

// The run that a new one starts from (--init).
class ParentRun {
 public:
  explicit ParentRun(const std::string& path);

  const RunFolder& folder() const { return folder_; }

  // Gives `recipe` the keys that made this run's tokenizer and table. Throws if its network is another, or if
  // the user gave one of those keys another value.
  void hand_down(Recipe& recipe, const Notice& notice) const;
  // Throws unless this run's weights are the parameters of `recipe`'s model.
  void expect_fit(const Recipe& recipe, const Parameters& parameters) const;
  // Starts the trainer from the averaged weights, with a fresh optimiser.
  void start(Trainer& trainer, const Recipe& recipe) const;

 private:
  RunFolder folder_;
  Recipe recipe_;
  Safetensors weights_;
};

}  // namespace dlm
