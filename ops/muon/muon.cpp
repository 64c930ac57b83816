#include "ops/muon/muon.h"

#include <algorithm>

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "ops/copy/copy.h"
#include "ops/matmul/matmul.h"

namespace dlm {
namespace {

OpDescription describe_momentum(Device&, const MuonMomentum& op) {
  return {.reads = {{"gradient", op.gradient}, {"squared_norm", op.squared_norm}},
          .writes = {{"u", op.u}},
          .updates = {{"first", op.first}},
          .flops = 6.0 * op.u.size()};
}

OpDescription describe_normalise(Device&, const MuonNormalise& op) {
  return {.reads = {{"u", op.u}, {"squared_norm", op.squared_norm}},
          .writes = {{"x", op.x}},
          .flops = 1.0 * op.x.size()};
}

OpDescription describe_update(Device&, const MuonUpdate& op) {
  return {.reads = {{"x", op.x}},
          .writes = {{"rounded", op.rounded}},
          .updates = {{"values", op.values}, {"ema", op.ema}},
          .flops = 7.0 * op.x.size()};
}

const bool described = describe_ops<describe_momentum, describe_normalise, describe_update>();

Tensor flat(const Tensor& matrix) { return matrix ? matrix.reshaped(1, matrix.size()) : matrix; }

// scale·base + left·right, for each of `count` matrices that lie one below another.
Tensor plus_product(float scale, const Tensor& base, const Tensor& left, const Tensor& right, int64_t count) {
  Tensor sum = cast(base, base.dtype(), scale);
  Accum y = sum;
  y.add = true;
  dispatch(base.device(), StackedMatmul{{left, false, right, false, y}, count});
  return sum;
}

// Takes each singular value s to a·s + b·s³ + c·s⁵. A tall X multiplies by XᵀX, which is the smaller.
Tensor newton_schulz(const Tensor& x, int64_t count) {
  constexpr float kA = 3.4445f, kB = -4.775f, kC = 2.0315f;
  const bool is_tall = x.rows() / count > x.cols();
  const int64_t side = std::min(x.rows() / count, x.cols());
  const Tensor gram(x.device(), count * side, side, x.dtype());
  dispatch(x.device(), StackedMatmul{{x, is_tall, x, !is_tall, gram}, count});
  const Tensor polynomial = plus_product(kB, gram, cast(gram, x.dtype(), kC), gram, count);
  return is_tall ? plus_product(kA, x, x, polynomial, count) : plus_product(kA, x, polynomial, x, count);
}

void step_together(std::span<const MuonMatrix> matrices, const Tensor& squared_norm,
                   const AdamSettings& settings) {
  constexpr int kIterations = 5;
  Device& device = squared_norm.device();
  const int64_t count = std::ssize(matrices), rows = matrices[0].gradient.rows(),
                cols = matrices[0].gradient.cols();
  Tensor x(device, count * rows, cols, matrices[0].state.rounded ? DType::kBf16 : DType::kF32);
  for (int64_t i = 0; i < count; ++i) {
    const auto& [state, gradient] = matrices[i];
    for (const Tensor* buffer : {&gradient, &state.values, &state.first, &state.ema})
      expect_shape("muon: a buffer", *buffer, rows, cols, DType::kF32);
    expect_shape("muon: rounded", state.rounded, rows, cols, DType::kBf16);
    const Tensor u(device, 1, rows * cols), squares(device, 1, 1);
    dispatch(device,
             MuonMomentum{flat(gradient), squared_norm, flat(state.first), u, settings.beta1, settings.clip});
    dlm::squared_norm(u, squares);
    dispatch(device, MuonNormalise{u, squares, flat(x.row_range(i * rows, rows))});
  }
  for (int i = 0; i < kIterations; ++i) x = newton_schulz(x, count);
  const float rate = settings.learning_rate, gain = std::sqrt(std::max(1.f, static_cast<float>(rows) / cols));
  for (int64_t i = 0; i < count; ++i) {
    const AdamBuffers<Tensor>& state = matrices[i].state;
    dispatch(device,
             MuonUpdate{flat(x.row_range(i * rows, rows)), flat(state.values), flat(state.ema),
                        flat(state.rounded), rate * gain, rate * settings.weight_decay, settings.ema_decay});
  }
}

}  // namespace

void muon_step(std::vector<MuonMatrix> matrices, const Tensor& squared_norm, const AdamSettings& settings) {
  constexpr int64_t kMostTogether = 1 << 19;  // elements, which stay in the caches
  const auto shape = [](const MuonMatrix& one) {
    return std::pair(one.gradient.rows(), one.gradient.cols());
  };
  std::ranges::stable_sort(matrices, {}, shape);
  for (auto first = matrices.begin(), end = first; first != matrices.end(); first = end) {
    const int64_t most = std::max<int64_t>(1, kMostTogether / first->gradient.size());
    while (end != matrices.end() && end - first < most && shape(*end) == shape(*first)) ++end;
    step_together({first, end}, squared_norm, settings);
  }
}

}  // namespace dlm
