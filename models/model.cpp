#include "models/model.h"

#include "models/autoregressive.h"
#include "models/clock.h"
#include "models/masked.h"
#include "models/smoothie.h"

namespace dlm {

std::unique_ptr<Model> make_model(Device& device, const ModelConfig& config, const TextShape& text) {
  if (config.reads_embeddings()) return make_smoothie_model(device, config, text);
  if (config.method == "clock") return std::make_unique<ClockModel>(device, config, text);
  if (config.is_masked()) return std::make_unique<MaskedModel>(device, config, text);
  expect(config.method == "ar", "no method is called ", config.method);
  return std::make_unique<AutoregressiveModel>(device, config, text);
}

}  // namespace dlm
