// Takes one training step on random rows, and prints enough of its results to compare two devices at full
// size. It writes no file. `make gpu-check` runs it.
//   one_step DEVICE VARIANT RECIPE SHAPE [KEY=VALUE...]

#include <cstdio>
#include <nlohmann/json.hpp>

#include "data/io/stable_hash.h"
#include "engine/tools/tuning.h"
#include "train/step/trainer.h"
#include "train/tools/workload.h"

namespace dlm {
namespace {

constexpr int64_t kStep = 10000;  // after every warm-up

// A gate that starts at zero would leave all that is behind it without a gradient.
void open_gates(Parameters& parameters) {
  uint32_t number = 0;
  for (const Parameters::Entry& entry : parameters.entries()) {
    const bool is_matrix = entry.group == Group::kMatrices;
    if (entry.init.spread > 0 || !(is_matrix || entry.group == Group::kVectors)) continue;
    const Stream stream = random_stream(0, Purpose::kCheck, number++);
    const float spread = is_matrix ? 1 / std::sqrt(static_cast<float>(entry.cols)) : 0.2f;
    std::vector<float> values = read<float>(Parameters::part(parameters.values(), entry));
    for (size_t i = 0; i < values.size(); ++i) values[i] += spread * (2 * stream.uniform(i) - 1);
    parameters.set(entry, values);
  }
}

// A count sketch: each value is added, with a random sign, to a random one of a few sums. Two sketches are
// about as far apart as their vectors.
std::vector<double> sketch_of(const std::vector<float>& values) {
  std::vector<double> sums(64);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint64_t bits = scramble(i);
    sums[bits % sums.size()] += bits >> 63 != 0 ? values[i] : -values[i];
  }
  return sums;
}

uint64_t hash_of(const std::vector<float>& values) {
  return stable_hash({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
}

nlohmann::json one_step(const std::vector<std::string>& words) {
  expect(words.size() >= 4, "give a device, a variant, a recipe, a shape, and any settings");
  Recipe recipe = Recipe::load(words[2]);
  for (size_t i = 4; i < words.size(); ++i) recipe.set(words[i]);
  // Adam's first moment is then the gradient.
  recipe.train.beta1 = recipe.train.clip = 0;
  const Workload workload = random_workload(recipe, Sizes(words[3]));
  const std::unique_ptr<Device> device = open_device(words[0]);
  device->tuning = Tuning::everywhere(std::stoi(words[1]));
  Trainer trainer(*device, workload.recipe, workload.text, *workload.rows);
  Parameters& parameters = trainer.model().parameters();
  open_gates(parameters);
  trainer.step(kStep);

  nlohmann::json result = {{"losses", trainer.collect().front().terms}};
  uint64_t hash = hash_of(read<float>(parameters.values()));
  for (const Parameters::Entry& entry : parameters.entries()) {
    const std::vector<float> gradient = read<float>(Parameters::part(trainer.optimizer().first(), entry));
    result["gradients"][entry.name] = sketch_of(gradient);
    hash = scramble(hash + hash_of(gradient));
  }
  result["hash"] = hash;
  return result;
}

}  // namespace
}  // namespace dlm

int main(int argc, char** argv) try {
  std::puts(dlm::one_step({argv + 1, argv + argc}).dump().c_str());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
