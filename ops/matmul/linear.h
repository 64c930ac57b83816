#pragma once

#include "engine/memory/parameters.h"
#include "ops/matmul/matmul.h"

namespace dlm {

// A weight [out, in], uniform in ±spread, and if asked a bias that starts at zero.
struct Linear {
  Linear() = default;
  Linear(Parameters& parameters, const std::string& name, int in, int out, float spread, bool biased)
      : weight(&parameters.declare(name + ".weight", out, in, Group::kMatrices, {0, spread})),
        bias(biased ? &parameters.declare(name + ".bias", 1, out, Group::kVectors, {}) : nullptr) {}
  // A weight that starts so, and no bias.
  Linear(Parameters& parameters, const std::string& name, int in, int out, Init init)
      : weight(&parameters.declare(name + ".weight", out, in, Group::kMatrices, std::move(init))) {}

  static float usual_spread(int in) { return 1 / std::sqrt(static_cast<float>(in)); }
  // A quarter of the usual spread, for a layer that starts as a few chosen paths on top of it.
  static Init faint_weights(int in) { return {0, usual_spread(in) / 4}; }

  Tensor operator()(const Tensor& x, Epilogue epilogue = {}) const {
    if (bias != nullptr) epilogue.bias = *bias;
    return linear(x, *weight, epilogue);
  }

  const Tensor *weight = nullptr, *bias = nullptr;
};

}  // namespace dlm
