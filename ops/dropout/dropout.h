#pragma once

#include "engine/random.h"
#include "engine/tensor.h"

namespace dlm {

// y = base + keep·x / (1 - rate), in the base's type or else x's. `ids` [N, 2] holds each row's example and
// its place there. The backward pass draws the same mask again, so nothing is saved.
Tensor dropout(const Tensor& x, float rate, const Stream& stream, const Tensor& ids, const Tensor& base = {});

// A word of the stream decides two columns: its low half the even one, and its high half the odd one. A
// column is kept, and scaled, if those 16 bits are at least `threshold`. At 0 the ids are never read.
struct DropoutMask {
  In ids;
  Stream stream;
  uint32_t threshold = 0;
  float scale = 1;

  // For the reference: 0, or the scale.
  double factor(int64_t n, int64_t c) const;
};
DropoutMask dropout_mask(float rate, const Stream& stream, const Tensor& ids);

// Forward and backward alike.
struct Dropout : DropoutMask {
  static constexpr const char* kName = "dropout";
  In x, base;  // the base is optional
  Accum y;
};

}  // namespace dlm
