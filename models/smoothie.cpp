#include "models/smoothie.h"

namespace dlm {

std::unique_ptr<Model> make_smoothie_model(Device&, const ModelConfig& config, const TextShape&) {
  throw InputError(concat("the method ", config.method, " is not implemented"));
}

}  // namespace dlm
