#pragma once

#include "engine/tensor.h"

namespace dlm {

// y = a·b, element by element, in a's type.    da += dy·b,  db += dy·a
Tensor product_of(const Tensor& a, const Tensor& b);

// Forward and backward alike.
struct Multiply {
  static constexpr const char* kName = "multiply";
  In a, b;
  Accum y;
};

}  // namespace dlm
