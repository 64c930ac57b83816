#pragma once

#include <span>

#include "engine/cuda/cuda.h"

namespace dlm {

// The most rows that `sum_columns` adds in a single launch.
constexpr int kColumnSumStrip = 256;

// sums [1, C] (+)= Σ_rows x [N, C], in fp32 and in an order that depends on N alone. It does nothing if
// `sums` is absent. A kernel that needs a sum across rows writes a few rows' worth at a time to scratch, and
// ends here.
void sum_columns(Cuda& gpu, const In& x, const Accum& sums);
// The same for up to eight matrices that lie side by side in x, each into row 0 of its target, if that is
// present.
void sum_columns(Cuda& gpu, const In& x, std::span<const Accum> targets);

}  // namespace dlm
