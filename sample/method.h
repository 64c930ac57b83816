#pragma once

#include <functional>
#include <map>

#include "models/clock/clocks.h"
#include "sample/keys.h"
#include "sample/sampler.h"

namespace dlm {

// The pictures of a method that dlm report draws, for a short text.
struct Figures {
  std::string title;  // the method, with the settings that tell its variants apart

  // What each row of a training sequence attends to. The clean rows come first, and start with the prompt.
  struct Attention {
    int prompt = 0, clean = 0, noisy = 0;
    std::vector<Visible> visible;
    std::string remark;
  } mask;

  // Each position's noise time at each step of sampling.
  struct Ladder {
    std::vector<std::vector<double>> times;
    std::string remark;
  } ladder;

  struct Schedule {
    std::string title, x, y;
    std::function<double(double)> at;  // from 0 to 1; absent if there is no schedule
    bool is_learned = false;           // then `at` reads the model's present weights
  } schedule;
};

// Which rows a training sequence has.
enum class TrainingRows { kClean, kNoisy, kBoth, kBothAndNextToken };

// The mask and the ladder of a method whose positions follow this clock.
Figures figures_under(const Clock& clock, TrainingRows rows, const TextShape& text, std::string title);

// All that the rest of the program knows of a method. A new one fills in a record in a file in methods/, and
// registers it:   const bool registered = add_method({.name = "mine", …});
// It must have a name, a model, samplers and figures.
struct Method {
  std::string name;  // for model.method

  // Its own keys, tied to structs in the two configs' `own`. They are in a table of its own, or in [sample].
  // Methods may share them.
  RecipeKeys (*keys)(ModelConfig&, SampleConfig&) = [](ModelConfig&, SampleConfig&) { return RecipeKeys(); };
  // Which it reads of the shared keys that are kSomeMethods.
  KeyNames reads;
  // When a key that it reads has no effect after all.
  Scopes (*scopes)(const ModelConfig&, const SampleConfig&,
                   bool conditional) = [](const ModelConfig&, const SampleConfig&, bool) { return Scopes(); };
  // Throws if its keys contradict each other.
  void (*check)(const ModelConfig&) = [](const ModelConfig&) {};

  std::unique_ptr<Model> (*model)(Device&, const ModelConfig&, const TextShape&) = nullptr;
  bool reads_table = false;  // the fixed embeddings that [embeddings] describes
  // How far past the context a training row may reach.
  int (*overhang)(const ModelConfig&) = [](const ModelConfig&) { return 0; };

  struct Sampling {
    std::vector<std::string> names;  // the first is the default
    // Is given the model that `model` made.
    std::unique_ptr<Sampler> (*make)(const Model&, const SamplerSetup&) = nullptr;
    // Makes the automatic choices, and refuses what this model cannot do. It may leave the sampler "auto".
    void (*resolve)(SampleConfig&, const ModelConfig&, bool conditional) = [](SampleConfig&,
                                                                              const ModelConfig&, bool) {};
    // Which keys the chosen sampler ignores.
    Scopes (*scopes)(const ModelConfig&, const SampleConfig& resolved) =
        [](const ModelConfig&, const SampleConfig&) { return Scopes(); };
    std::string steps_key = "sample.updates";  // what --steps sets
    bool streams = true;                       // tokens are committed before the last call
    std::string sweep;                         // flags of dlm eval that trade calls for quality
    // Makes the draws of --best-of differ, in a model that would otherwise give its likeliest answer.
    std::string varied = "sample.temperature=0.7";
    // Whether it denoises a whole canvas, and honours a draft's pattern.
    bool (*fills_gaps)(const ModelConfig&, const SampleConfig& resolved) =
        [](const ModelConfig&, const SampleConfig&) { return false; };
  } sampling;

  // For dlm report. The model has no weights yet.
  Figures (*figures)(const Model&, const ModelConfig&) = nullptr;
  // For dlm diagnose, if it has one noise time for a whole text.
  std::vector<Probe> (*probe)(const Model&, Examples, double t, uint64_t seed) = nullptr;

  // What it can start from (--init). Each of its keys says the rest.
  struct Start {
    std::vector<std::string> methods;  // those, besides itself, whose weights it takes
    // Makes a next-token model one of its own, through keys that are kAsParent. Without it, it takes none.
    void (*from_next_token)(ModelConfig&) = nullptr;
    // Defaults that suit a published model's weights, for keys that are kTunesPretrained.
    void (*when_pretrained)(ModelConfig& wanted, const ModelConfig& written) = [](auto&, const auto&) {};
    // The sampler that writes what the published model would.
    const char* (*faithful_sampler)(const ModelConfig&) = [](const ModelConfig&) { return "auto"; };
    // Makes it the model that its authors release, whose `model_type` is the method's name.
    void (*as_released)(ModelConfig&, int block) = nullptr;
    bool is_next_token = false;
  } start;
};

bool add_method(Method method);
const std::map<std::string, Method>& methods();
// Throws if there is none of that name.
const Method& method_named(const std::string& name);

// The parameters are declared, and not yet allocated.
std::unique_ptr<Model> make_model(Device& device, const ModelConfig& config, const TextShape& text);

// For a record: `.model = construct<MyModel>`, with any further arguments of its constructor.
template <class Made, auto... kArguments>
std::unique_ptr<Model> construct(Device& device, const ModelConfig& config, const TextShape& text) {
  return std::make_unique<Made>(device, config, text, kArguments...);
}

// For a record's `check`.
inline void require(bool condition, const std::string& rule) {
  if (!condition) throw InputError("recipe: " + rule);
}

}  // namespace dlm
