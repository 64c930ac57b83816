#pragma once

#include "engine/tensor.h"

namespace dlm {

// y = scale·x, in another type if asked.    dx += scale·dy
Tensor cast(const Tensor& x, DType dtype, float scale = 1);

// y = a + b, in a's type.    da += dy,  db += dy
Tensor sum_of(const Tensor& a, const Tensor& b);

// target = x, in the target's type. It has no backward.
void overwrite(const Tensor& target, const Tensor& x);

// The backward step of an addend: dx += dy. Hands over dy's memory when it can, so call it last.
void pass_gradient(const Gradient& dx, const Tensor& dy);

struct Copy {
  static constexpr const char* kName = "copy";
  In x;
  float scale;
  Accum y;
};

}  // namespace dlm
