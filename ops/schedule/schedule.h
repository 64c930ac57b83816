#pragma once

#include "engine/tensor.h"
#include "ops/schedule/curve.h"

namespace dlm {

struct NoiseLevels {
  Tensor gamma, snr_slope;  // [N, 1] each

  // Makes the shape descend Σ loss² instead of Σ loss, which lowers the bound's variance. Each loss must be
  // proportional to its SNR'. Row n's part of the gradient is loss²·∂ log γ', taken at its γ rather than at
  // its u, so time always moves towards the levels that have losses. The ends keep the true gradient.
  void lower_variance_of(const Tensor& losses) const;

  std::shared_ptr<Tensor> squared_losses;
};

// γ(u) and SNR'(u) for times u [N, 1], from ends [1, 2] and shape [3, K], all fp32. See curve.h.
NoiseLevels noise_schedule(const Tensor& u, const Tensor& ends, const Tensor& shape);

struct ScheduleForward {
  static constexpr const char* kName = "schedule";
  In u, ends, shape;
  Out gamma, snr_slope;
};

struct ScheduleBackward {
  static constexpr const char* kName = "schedule_backward";
  In dgamma, dsnr_slope, u, ends, shape;
  In losses;  // optional
  Accum dends, dshape;
};

}  // namespace dlm
