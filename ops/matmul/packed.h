#pragma once

#include "engine/tensor.h"

// Copies of a weight [M, K] for products on the CPU that have no backward pass. They lie in the order in
// which a product reads them: each whole panel of kPackedRows rows is transposed, as a matrix of 4-byte
// words. A copy is absent unless K is a multiple of 32, and may be cut only between panels.
namespace dlm {

constexpr int64_t kPackedRows = 32;

// In bf16. Its products have the bits of a plain bf16 weight's.
Tensor packed(Device& device, std::span<const float> weight, int64_t depth);

// In 8 bits. A row is K integers within ±127, and then the fp32 scale by which they give its values.
Tensor quantised(Device& device, std::span<const float> weight, int64_t depth);

// Transposes up to a panel's rows, and fills up with zeros.
void pack_panel(const View& rows, void* panel);

}  // namespace dlm
