#pragma once

#include <functional>
#include <vector>

#include "engine/tensor.h"

namespace dlm {

// Throws unless the backward pass of `op` is the derivative of its forward pass at `inputs`, which are small
// dense fp32 tensors. Each element in turn is moved by ±`step`, so keep them that far from any kink.
using TensorFunction = std::function<Tensor(const std::vector<Tensor>&)>;
void check_gradients(const TensorFunction& op, const std::vector<Tensor>& inputs, float step = 1e-2f,
                     float tolerance = 1e-2f);

}  // namespace dlm
