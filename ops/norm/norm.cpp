#include "ops/norm/norm.h"

#include <cmath>

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"

namespace dlm {
namespace {

Tensor norm(const Tensor& x, const Tensor& gain, NormForm form, DType dtype, const Rotation& rotation = {}) {
  expect_shape("norm: gain", gain, 1, form.width, DType::kF32);
  expect(x.cols() % form.width == 0, "norm: a gain of ", form.width, " does not divide rows of ", x.cols());
  Tensor y(x.device(), x.rows(), x.cols(), dtype);
  const Tensor moments(x.device(), x.size() / form.width, 2);
  const RotaryNorm op{{form, x, gain, y, moments}, {rotation.positions, rotation.table}};
  rotation.table ? dispatch(x.device(), op) : dispatch<NormForward>(x.device(), op);
  if (Tape::wants(x, gain)) {
    Tape::record([form, x, gain, moments, output = y.track()] {
      dispatch(x.device(), NormBackward{form, output.take(), x, gain, moments, x.gradient().accumulate(),
                                        gain.gradient().accumulate()});
    });
  }
  return y;
}

OpDescription describe_forward(Device&, const NormForward& op) {
  return {.reads = {{"x", op.x}, {"gain", op.gain}},
          .writes = {{"y", op.y}, {"moments", op.moments}},
          .flops = (op.form.centred ? 6.0 : 4.0) * op.x.size(),
          .equation = "y = gain·n, with n = (x - m)·r"};
}

OpDescription describe_rotary(Device& device, const RotaryNorm& op) {
  OpDescription description = describe_forward(device, op);
  description.reads.insert(description.reads.end(),
                           {{"positions", op.rotation.positions}, {"table", op.rotation.table}});
  description.equation = "y = gain·x·r for each head, turned by θ";
  return description;
}

OpDescription describe_backward(Device&, const NormBackward& op) {
  return {.reads = {{"x", op.x}, {"gain", op.gain}, {"dy", op.dy}, {"moments", op.moments}},
          .writes = {{"dx", op.dx}, {"dgain", op.dgain}},
          .flops = (op.form.centred ? 12.0 : 9.0) * op.x.size(),
          .equation = "dx += r·(g - n·mean(g·n) - mean(g) if centred), with g = gain·dy"};
}

const bool described = describe_ops<describe_forward, describe_rotary, describe_backward>() &&
                       add_kernels<norm_then_rotate>(kComposed);

}  // namespace

void norm_then_rotate(Device& device, const RotaryNorm& op) {
  dispatch<NormForward>(device, op);
  dispatch(device, Rope{op.y, op.rotation.positions, op.rotation.table, 1});
}

Tensor layer_norm(const Tensor& x, const Tensor& gain, float eps, DType dtype) {
  return norm(x, gain, {gain.cols(), true, eps, 1}, dtype);
}

Tensor rms_norm(const Tensor& x, const Tensor& gain, float eps, DType dtype) {
  return norm(x, gain, {gain.cols(), false, eps, 1}, dtype);
}

Tensor rotary_norm(const Tensor& x, const Tensor& gain, float eps, const Rotation& rotation) {
  expect_shape("norm: positions", rotation.positions, x.rows(), 1, DType::kI32);
  expect_shape("norm: gain", gain, 1, rotation.table.cols());
  return norm(x, gain, {gain.cols(), false, eps, 1}, x.dtype(), rotation);
}

Tensor normalize_rows(const Tensor& x) {
  constexpr float kAgainstZeroRows = 1e-20f;
  return norm(x, {}, {x.cols(), false, kAgainstZeroRows, 1 / std::sqrt(static_cast<float>(x.cols()))},
              x.dtype());
}

}  // namespace dlm
