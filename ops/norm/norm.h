#pragma once

#include "ops/rope/rope.h"

namespace dlm {

// Three normalisations with one pair of kernels. Each acts on every run of C = gain.cols() columns of x: a
// whole row, or one head of it. The gain is fp32, and y has type `dtype`.
//   forward   m = mean(x) if centred, else 0,  r = 1 / sqrt(mean((x - m)²) + eps)
//             n = (x - m)·r,  y = scale·gain·n
//   backward  g = scale·gain·dy
//             dx += r·(g - n·mean(g·n) - mean(g) if centred),  dgain += Σ_runs scale·dy·n
// Saves x, m and r. Memory-bound.
Tensor layer_norm(const Tensor& x, const Tensor& gain, float eps, DType dtype);  // centred
Tensor rms_norm(const Tensor& x, const Tensor& gain, float eps, DType dtype);
// `rms_norm` of each head of q or k, and then RoPE, in one pass. It is for `attention`, which turns the
// gradient back.
Tensor rotary_norm(const Tensor& x, const Tensor& gain, float eps, const Rotation& rotation);
Tensor normalize_rows(const Tensor& x);  // x / |x|: no gain, and scale = 1 / sqrt(C)

struct NormForm {
  int64_t width;  // C
  bool centred;
  float eps, scale;
};

struct NormForward {
  static constexpr const char* kName = "norm";
  NormForm form;
  In x, gain;  // the gain is optional
  Out y;
  Out moments;  // fp32 [runs, 2]: m and r, with a row's runs next to each other
};

// Composed of NormForward and Rope, for a device that has no kernel for it.
struct RotaryNorm : NormForward {
  static constexpr const char* kName = "rotary_norm";
  RotationTerms<In> rotation;
};

void norm_then_rotate(Device& device, const RotaryNorm& op);

struct NormBackward {
  static constexpr const char* kName = "norm_backward";
  NormForm form;
  In dy, x, gain, moments;
  Accum dx, dgain;
};

}  // namespace dlm
