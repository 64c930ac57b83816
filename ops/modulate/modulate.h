#pragma once

#include "engine/tensor.h"

namespace dlm {

// Scales and shifts row n of x by row j = which[n] of `scale`, `shift` or `gate`.
//   modulate   y = x·(1 + scale[j]) + shift[j]     in x's type
//   add_gated  y = base + x·gate[j]                in the base's type
// Both are y = base + x·(offset + scale[j]) + shift[j]. It has no backward. Memory-bound.
Tensor modulate(const Tensor& x, const Tensor& scale, const Tensor& shift, const Tensor& which);
Tensor add_gated(const Tensor& base, const Tensor& x, const Tensor& gate, const Tensor& which);

struct ModulateForward {
  static constexpr const char* kName = "modulate";
  In x, which, scale;
  float offset;
  In shift, base;  // optional
  Out y;
};

}  // namespace dlm
