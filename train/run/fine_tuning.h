#pragma once

#include "data/io/safetensors.h"
#include "train/recipe/recipe.h"
#include "train/run/run_folder.h"
#include "train/transformers/tensor_names.h"

namespace dlm {

// A checkpoint as `transformers` saves it, seen as one of our runs: a Llama or Qwen, or a released DiT.
class PretrainedModel {
 public:
  static constexpr int kUsualSteps = 300;

  // `name` is a folder or a name on the hub. Any other architecture or option is refused before weights are
  // fetched.
  explicit PretrainedModel(const std::string& name);

  // Its network and tokenizer, and settings that suit its fine-tuning.
  const Recipe& recipe() const { return recipe_; }
  // Throws unless each of its tensors is a part of one of the parameters, and has that shape.
  void expect_fit(const Parameters& parameters) const;
  // Returns how many values it had: none of a parameter that a next-token model lacks.
  int64_t read(const Parameters::Entry& entry, const TakeValues& take) const;

 private:
  bool predicts_next_token() const { return recipe_.method().start.is_next_token; }
  std::vector<TensorPart> parts_of(const Parameters::Entry& entry) const;
  const StoredTensor& checked(const TensorPart& part) const;

  Recipe recipe_;
  ModelWeights weights_;
};

// What a new run starts from (--init): one of our runs, or a published model.
class Parent {
 public:
  explicit Parent(const std::string& name);

  const RunFolder* folder() const { return published_ ? nullptr : &folder_; }

  const std::string& name() const { return folder_.path(); }
  const Recipe& recipe() const { return recipe_; }
  // From next-token prediction to diffusion.
  bool converts(const Recipe& recipe) const {
    return recipe_.method().start.is_next_token && !recipe.method().start.is_next_token;
  }

  // Throws unless the weights are the parameters of `recipe`'s model.
  void expect_fit(const Recipe& recipe, const Parameters& parameters) const;
  // Hands over the first values of one of those parameters. A run's weights are the averaged ones.
  void start(const Parameters& parameters, const Parameters::Entry& entry, const Recipe& recipe,
             const Corpus& corpus, const TakeValues& take) const;

 private:
  // Returns how many values it had.
  int64_t read(const Parameters::Entry& entry, const TakeValues& take) const;

  RunFolder folder_;
  std::optional<PretrainedModel> published_;
  std::optional<Safetensors> weights_;  // a run's
  Recipe recipe_;
};

}  // namespace dlm
