// Defines a new op, the log-cosh loss, and fits a sine with it.
//   c++ -std=c++20 -O2 new_op.cpp $(pkg-config --cflags --libs dlm) -o new_op
#include <dlm/dlm.h>

#include <cstdio>

using namespace dlm;

// The contract: y = log cosh(x - target), and dx += dy·tanh(x - target), for columns [N, 1].
struct LogCosh {
  static constexpr const char* kName = "log_cosh";
  In x, target;
  Out y;
};
struct LogCoshBackward {
  static constexpr const char* kName = "log_cosh_backward";
  In dy, x, target;
  Accum dx;  // `put` adds to it if another op has written there already
};

// The kernels.
void forward(Cpu& cpu, const LogCosh& op) {
  cpu.for_rows(op.x.rows, 1, [&](int64_t n) {
    const float error = std::abs(op.x.get(n) - op.target.get(n));
    op.y.put(n, 0, error + std::log((1 + std::exp(-2 * error)) / 2));  // cosh itself would overflow
  });
}
void backward(Cpu& cpu, const LogCoshBackward& op) {
  cpu.for_rows(op.x.rows, 1,
               [&](int64_t n) { op.dx.put(n, 0, op.dy.get(n) * std::tanh(op.x.get(n) - op.target.get(n))); });
}

// The glue: allocate, dispatch, and record the backward step.
Tensor log_cosh(const Tensor& x, const Tensor& target) {
  expect_shape("log_cosh: x", x, target.rows(), 1);
  Tensor y = empty_like(x);
  dispatch(x.device(), LogCosh{x, target, y});
  if (Tape::wants(x)) {
    Tape::record([x, target, dy = y.track()] {
      dispatch(x.device(), LogCoshBackward{dy.take(), x, target, x.gradient().accumulate()});
    });
  }
  return y;
}

int main() try {
  constexpr int kPoints = 256, kWidth = 32, kSteps = 1000;
  const std::unique_ptr<Device> device = open_device("cpu");
  add_kernels<forward, backward>(device->kernels());

  Parameters parameters;
  const Tensor& up = parameters.declare("up", kWidth, 1, Group::kMatrices, {.spread = 1});
  const Tensor& bias = parameters.declare("bias", 1, kWidth, Group::kVectors, {.spread = 2});
  const Tensor& down = parameters.declare("down", 1, kWidth, Group::kMatrices, {.spread = 0.1f});
  parameters.allocate(*device, DType::kF32, /*with_gradients=*/true);
  parameters.initialise(/*seed=*/0);
  AdamW optimizer(parameters);

  std::vector<float> angles, sines;
  for (int i = 0; i < kPoints; ++i) {
    angles.push_back(6.f * i / kPoints - 3);
    sines.push_back(std::sin(angles.back()));
  }
  const Tensor x = upload(*device, angles), target = upload(*device, sines);
  const Tensor mean = upload(*device, std::vector(kPoints, 1.f / kPoints));

  for (int step = 0; step <= kSteps; ++step) {
    Tape tape;
    const Tensor hidden = linear(x, up, {.bias = bias, .activation = Activation::kGelu});
    const Tensor loss = zeros(*device, 1, 1);
    add_loss(loss, log_cosh(linear(hidden, down), target), mean);
    tape.backward();
    optimizer.step(/*learning_rate=*/0.01f);
    if (step % 200 == 0) std::printf("step %4d  loss %.6f\n", step, read<float>(loss)[0]);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
