// The second half of bench/smoothing.py: smoothing_bench DEVICE THREADS PRECISION ROUNDS [key=value]...
// Smoothie and Embedding sample side by side with random weights. Each round prints the seconds of a step of
// each.
#include <cstdio>
#include <exception>

#include "engine/tools/profiler.h"
#include "sample/solvers.h"
#include "train/step/trainer.h"
#include "train/tools/profile.h"

namespace dlm {
namespace {

class Sampling {
 public:
  Sampling(Device& device, Recipe recipe, const char* method) {
    recipe.model.method = method;
    const Workload workload = random_workload(recipe);
    model_ = make_model(device, recipe.model, workload.text);
    model_->parameters().allocate(device, compute_type(recipe.train.precision, device), false);
    model_->parameters().initialise(0);
    const int batch = recipe.train.batch;
    sampler_ = recipe.method().sampling.make(
        *model_, {recipe.sample.resolved(recipe.model, false), 0, batch, workload.text.end});
    for (int32_t i = 0; i < batch; ++i)
      drafts_.push_back({.number = i, .slot = i, .tokens = {0}, .prompt = 1});
    step_seconds();  // the first step starts from noise alone, and prepares the table
  }

  double step_seconds() {
    const double start = now();
    sampler_->advance(drafts_);
    model_->device().synchronize();
    return now() - start;
  }

 private:
  std::unique_ptr<Model> model_;
  std::unique_ptr<Sampler> sampler_;
  std::vector<Draft> drafts_;
};

void compare_steps(const std::vector<std::string>& arguments) {
  expect(arguments.size() >= 4, "usage: smoothing_bench DEVICE THREADS PRECISION ROUNDS [key=value]...");
  const std::unique_ptr<Device> device = open_device(arguments[0], {.threads = std::stoi(arguments[1])});
  const int rounds = std::stoi(arguments[3]);
  Recipe recipe;
  recipe.train.precision = arguments[2];
  recipe.sample.own.of<SolverConfig>().steps = rounds + 2;  // the last step also decodes, and is not reached
  for (size_t i = 4; i < arguments.size(); ++i) recipe.set(arguments[i]);
  Sampling smoothie(*device, recipe, "smoothie"), embedding(*device, recipe, "embedding");
  for (int round = 0; round < rounds; ++round) {
    std::printf("%f ", smoothie.step_seconds());
    std::printf("%f\n", embedding.step_seconds());
  }
}

}  // namespace
}  // namespace dlm

int main(int argc, char** argv) try {
  dlm::compare_steps({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
