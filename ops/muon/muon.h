#pragma once

#include "ops/adamw/adamw.h"

namespace dlm {

// Muon (Jordan et al., 2024) on one dense matrix [M, K]: Nesterov momentum, whose singular values are then
// brought near 1. The buffers and the settings are AdamW's, less the second moment and the limit.
//   g = gradient·min(1, clip / sqrt(squared_norm))
//   first = β1·first + (1 - β1)·g,  u = β1·first + (1 - β1)·g,  X = u / max(|u|, 1e-7)
//   five times, in bf16 if there is a rounded copy:  A = X·Xᵀ,  X = a·X + (b·A + c·A²)·X
//   values -= lr·(sqrt(max(1, M / K))·X + decay·values)
//   ema += (1 - ema_decay)·(values - ema)
// It takes any number of matrices. Small ones of one shape iterate together, which changes no bit.
struct MuonMatrix {
  AdamBuffers<Tensor> state;
  Tensor gradient;
};
void muon_step(std::vector<MuonMatrix> matrices, const Tensor& squared_norm, const AdamSettings& settings);

// The three elementwise passes, on flat [1, M·K] views. The products between them are `StackedMatmul`s.
struct MuonMomentum {
  static constexpr const char* kName = "muon_momentum";
  In gradient, squared_norm;
  InOut first;
  Out u;
  float beta, clip;
};

struct MuonNormalise {
  static constexpr const char* kName = "muon_normalise";
  static constexpr float kLeastNorm = 1e-7f;
  In u, squared_norm;
  Out x;

  DLM_HOST_DEVICE float scale() const { return 1 / fmaxf(sqrtf(squared_norm.get(0)), kLeastNorm); }
};

struct MuonUpdate {
  static constexpr const char* kName = "muon_update";
  In x;
  InOut values, ema;
  Out rounded;         // optional
  float rate, shrink;  // values -= rate·x + shrink·values
  float ema_decay;
};

}  // namespace dlm
