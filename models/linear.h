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
  static float usual_spread(int in) { return 1 / std::sqrt(static_cast<float>(in)); }

  Tensor operator()(const Tensor& x, Epilogue epilogue = {}) const {
    if (bias != nullptr) epilogue.bias = *bias;
    return linear(x, *weight, epilogue);
  }

  const Tensor *weight = nullptr, *bias = nullptr;
};

}  // namespace dlm
