#include "sample/method.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace dlm {
namespace {

std::map<std::string, Method>& registry() {
  static std::map<std::string, Method> records;
  return records;
}

}  // namespace

bool add_method(Method method) {
  const std::string name = method.name;
  expect(method.model != nullptr && !method.sampling.names.empty() && method.sampling.make != nullptr &&
             method.figures != nullptr,
         "the method ", name, " needs a model, samplers and figures");
  expect(registry().emplace(name, std::move(method)).second, "two methods are called ", name);
  return true;
}

const std::map<std::string, Method>& methods() { return registry(); }

const Method& method_named(const std::string& name) {
  if (!methods().contains(name)) throw InputError("no method is called " + name);
  return methods().at(name);
}

std::unique_ptr<Model> make_model(Device& device, const ModelConfig& config, const TextShape& text) {
  return method_named(config.method).model(device, config, text);
}

SampleConfig SampleConfig::resolved(const ModelConfig& model, bool conditional) const {
  SampleConfig chosen = *this;
  chosen.method = &method_named(model.method);
  const Method::Sampling& sampling = chosen.method->sampling;
  if (sampler != "auto" && std::ranges::count(sampling.names, sampler) == 0) {
    throw InputError(fmt::format("the sampler {} does not fit the method {}, which has {}", sampler,
                                 model.method, fmt::join(sampling.names, ", ")));
  }
  sampling.resolve(chosen, model, conditional);
  if (chosen.sampler == "auto") chosen.sampler = sampling.names.front();
  return chosen;
}

}  // namespace dlm
