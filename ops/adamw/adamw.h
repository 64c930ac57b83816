#pragma once

#include <cmath>

#include "engine/tensor.h"

namespace dlm {

// One step's constants. `corrections` are 1 / (1 - β^step).
struct AdamSettings {
  float learning_rate, beta1, beta2, eps, weight_decay;
  float first_correction, second_correction;
  float clip;  // the largest gradient norm; 0 for none
  float ema_decay;
  float limit;  // of a value's magnitude; infinity for none
};

// Flat fp32 [1, P] buffers, updated in place.
template <class Matrix>
struct AdamBuffers {
  Matrix values, first, second;
  Matrix ema;      // optional
  Matrix rounded;  // optional: receives the new values in bf16
};

// total [1, 1] = Σ x² over a flat fp32 buffer, summed in an order that depends on its length alone.
void squared_norm(const Tensor& x, const Tensor& total);

// Clip, AdamW (Loshchilov & Hutter, 2019) and the weights' moving average in one pass over memory. The norm
// is read on the device, so the host does not wait for it.
//   g = gradient·min(1, clip / sqrt(squared_norm))
//   first = β1·first + (1 - β1)·g,  second = β2·second + (1 - β2)·g²
//   values -= lr·(c1·first / (sqrt(c2·second) + eps) + decay·values), and are then clamped to ±limit
//   ema += (1 - ema_decay)·(values - ema)
void adamw_step(const AdamBuffers<Tensor>& state, const Tensor& gradient, const Tensor& squared_norm,
                const AdamSettings& settings);

DLM_HOST_DEVICE inline float clip_scale(const In& squared_norm, float clip) {
  const float norm = sqrtf(squared_norm.get(0));
  return clip > 0 && norm > clip ? clip / norm : 1;
}

struct SquaredNorm {
  static constexpr const char* kName = "squared_norm";
  In x;
  Out total;
};

struct AdamStep {
  static constexpr const char* kName = "adamw";
  AdamBuffers<InOut> state;
  In gradient, squared_norm;
  AdamSettings settings;
};

}  // namespace dlm
