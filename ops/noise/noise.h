#pragma once

#include <cmath>

#include "engine/random.h"
#include "engine/tensor.h"

namespace dlm {

// The variance-preserving process at log noise-to-signal ratio γ: α² = sigmoid(-γ), σ² = sigmoid(γ).
template <class Real>
struct NoiseLevel {
  Real alpha2, sigma2, alpha, sigma;

  DLM_HOST_DEVICE explicit NoiseLevel(Real gamma)
      : alpha2(1 / (1 + std::exp(gamma))),
        sigma2(1 / (1 + std::exp(-gamma))),
        alpha(std::sqrt(alpha2)),
        sigma(std::sqrt(sigma2)) {}
};

// Reparameterised noise, for fp32 e [N, D] and γ [N, 1]. ε is the stream's normal for the row that `ids`
// names.
//   forward   z = α·e + σ·ε
//   backward  de += α·dz,  dγ += Σ_d dz·(σ·α²·ε - α·σ²·e) / 2
// Saves e and γ, and draws ε again.
Tensor add_noise(const Tensor& e, const Tensor& gamma, const Stream& stream, const Tensor& ids);

struct NoiseForward {
  static constexpr const char* kName = "noise";
  In e, gamma, ids;
  Stream stream;
  Out z;
};

struct NoiseBackward {
  static constexpr const char* kName = "noise_backward";
  In dz, e, gamma, ids;
  Stream stream;
  Accum de, dgamma;
};

}  // namespace dlm
