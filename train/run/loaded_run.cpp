#include "train/run/loaded_run.h"

#include "ops/matmul/packed.h"
#include "train/run/checkpoint.h"

namespace dlm {
namespace {

int64_t fill(Parameters& parameters, const Recipe& recipe, const std::string& weights) {
  if (!weights.empty()) return load_weights(weights, parameters);
  parameters.initialise(recipe.train.seed);
  return 0;
}

}  // namespace

int64_t load_for_sampling(Model& model, const Recipe& recipe, const std::string& weights) {
  Device& device = model.device();
  const DType compute = compute_type(recipe.train.precision, device);
  const bool packs = compute == DType::kBf16 && device.takes_packed_weights();
  model.parameters().allocate_frozen(device, compute,
                                     recipe.train.precision == "int8" ? quantised
                                     : packs                          ? packed
                                                                      : nullptr);
  return device.shape_only() ? 0 : fill(model.parameters(), recipe, weights);
}

int64_t load_for_training(Model& model, const Recipe& recipe, const std::string& weights) {
  model.parameters().allocate(model.device(), training_type(recipe.train.precision, model.device()), true);
  return fill(model.parameters(), recipe, weights);
}

void LoadedRun::load(const RunFolder& folder, Recipe changed, const DeviceChoice& choice,
                     const std::optional<std::string>& weights) {
  recipe = std::move(changed);
  recipe.check();
  tokenizer = folder.tokenizer();
  model.reset();
  device = choice.open(recipe.train.precision);
  model = make_model(*device, recipe.model, recipe.text_shape(tokenizer, folder.embeddings()));
  step = load_for_sampling(*model, recipe, weights ? folder.weights(*weights) : "");
}

}  // namespace dlm
