#pragma once

#include "engine/parameters.h"
#include "ops/matmul/matmul.h"

namespace dlm {

// A weight [out, in], uniform in ±spread, and if asked a bias that starts at zero.
struct Linear {
  Linear() = default;
  Linear(Parameters& parameters, const std::string& name, int in, int out, float spread, bool biased)
      : weight(&parameters.declare(name + ".weight", out, in, Group::kMatrices, {0, spread})),
        bias(biased ? &parameters.declare(name + ".bias", 1, out, Group::kVectors, {}) : nullptr) {}
  // A weight that starts from these values, and no bias.
  Linear(Parameters& parameters, const std::string& name, int in, int out, const std::vector<float>& values)
      : weight(&parameters.declare(name + ".weight", out, in, Group::kMatrices, {.values = values})) {}

  static float usual_spread(int in) { return 1 / std::sqrt(static_cast<float>(in)); }
  // A quarter of the usual spread, for a layer that starts as a few chosen paths on top of it.
  static std::vector<float> faint_weights(const Parameters& parameters, int in, int out) {
    const Stream stream = random_stream(0, Purpose::kInit, 0, parameters.entries().size());
    std::vector<float> weights(int64_t{out} * in);
    for (size_t i = 0; i < weights.size(); ++i)
      weights[i] = usual_spread(in) * (stream.uniform(0, 0, i) - 0.5f) / 2;
    return weights;
  }

  Tensor operator()(const Tensor& x, Epilogue epilogue = {}) const {
    if (bias != nullptr) epilogue.bias = *bias;
    return linear(x, *weight, epilogue);
  }

  const Tensor *weight = nullptr, *bias = nullptr;
};

}  // namespace dlm
