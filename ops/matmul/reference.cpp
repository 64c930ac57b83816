#include "engine/reference.h"

#include "ops/check/cases.h"
#include "ops/matmul/matmul.h"

namespace dlm {
namespace {

struct Activated {
  double value, slope;
};

Activated activate(Activation activation, double x) {
  if (activation == Activation::kSilu) {
    const double gate = 1 / (1 + std::exp(-x));
    return {x * gate, gate + x * gate * (1 - gate)};
  }
  if (activation == Activation::kGelu) {
    const double root = std::sqrt(2 / M_PI), t = std::tanh(root * (x + 0.044715 * x * x * x));
    return {x * (1 + t) / 2, (1 + t) / 2 + x * (1 - t * t) * root * (1 + 3 * 0.044715 * x * x) / 2};
  }
  return {x, 1};
}

void matmul(Reference&, const Matmul& op) {
  begin_sums({op.y});
  for (int64_t n = 0; n < op.y.rows; ++n) {
    for (int64_t m = 0; m < op.y.cols; ++m) {
      double p = 0;
      for (int64_t k = 0; k < op.depth(); ++k) {
        p += (op.a_transposed ? at(op.a, k, n) : at(op.a, n, k)) *
             (op.b_transposed ? at(op.b, m, k) : at(op.b, k, m));
      }
      if (op.before_activation) at(op.before_activation, n, m) = p;
      add_to(op.y, n, m,
             activate(op.activation, p + at_or(0, op.bias, 0, m)).value + at_or(0, op.addend, n, m));
    }
  }
}

void epilogue_backward(Reference&, const EpilogueBackward& op) {
  begin_sums({op.dbias});
  for (int64_t n = 0; n < op.dy.rows; ++n) {
    for (int64_t m = 0; m < op.dy.cols; ++m) {
      const double dp =
          at(op.dy, n, m) * activate(op.activation, at_or(0, op.p, n, m) + at_or(0, op.bias, 0, m)).slope;
      if (op.dp) at(op.dp, n, m) = dp;
      add_to(op.dbias, 0, m, dp);
    }
  }
}

enum Extra { kBias = 1, kResidual = 2, kFp32 = 4, kStrided = 8, kLarge = 16, kAlsoUntracked = 32 };

Case shaped(int64_t rows, int64_t in, int64_t out, int extras = 0,
            Activation activation = Activation::kNone) {
  const auto run = [=](Trial& t) {
    const int64_t skipped = (extras & kStrided) != 0 ? 3 : 0;
    const float spread = 3 / std::sqrt(static_cast<float>(in));
    const Tensor x = t.input("x", rows, skipped + in, t.compute()).col_range(skipped, in);
    const Tensor w = t.parameter("w", out, in, t.compute(), {-spread, spread});
    Epilogue epilogue{.activation = activation, .fp32 = (extras & kFp32) != 0};
    if ((extras & kBias) != 0) epilogue.bias = t.parameter("bias", 1, out, DType::kF32);
    if ((extras & kResidual) != 0) epilogue.residual = t.input("residual", rows, out, DType::kF32);
    t.output("y", linear(x, w, epilogue));
  };
  std::string shape = concat(rows, "x", in, "x", out);
  for (const auto& [extra, word] :
       {std::pair{kBias, " bias"}, {kResidual, " residual"}, {kFp32, " to fp32"}, {kStrided, " strided"}}) {
    if ((extras & extra) != 0) shape += word;
  }
  return {shape, run, (extras & kLarge) != 0};
}

std::vector<Case> plain_cases() {
  return {
      shaped(1, 1, 1),
      shaped(1, 64, 77, kBias),
      shaped(7, 13, 5, kBias),
      shaped(33, 16, 49, kStrided | kFp32),
      shaped(70, 64, 96, kBias | kResidual),
      shaped(37, 64, 40, kBias),
      shaped(20, 24, 48, kBias | kFp32),
      shaped(9, 1601, 35, kResidual),  // each of these three is deeper than one packed block in one layout
      shaped(1601, 10, 19, kBias),
      shaped(10, 18, 1601),
      shaped(2048, 768, 3072, kLarge),
      shaped(2048, 3072, 768, kLarge),
      shaped(1536, 128, 512, kLarge)};
}

template <Activation kActivation>
std::vector<Case> activation_cases() {
  return {shaped(1, 2, 3, 0, kActivation), shaped(67, 24, 45, kBias, kActivation),
          shaped(20, 32, 128, kBias | kResidual, kActivation),
          shaped(2048, 768, 3072, kBias | kLarge, kActivation)};
}

template <Activation kActivation>
Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 2048), in = sizes.count("in", 768), out = sizes.count("out", 3072);
  const int bias = sizes.flag("bias", kActivation != Activation::kNone) ? kBias : 0;
  return shaped(rows, in, out, bias | (sizes.flag("residual") ? kResidual : 0), kActivation);
}

Case mlp(int64_t rows, int64_t width, int64_t hidden, int extras = 0) {
  const auto run = [=](Trial& t) {
    const auto weight = [&](const char* name, int64_t out, int64_t in) {
      const float spread = 2 / std::sqrt(static_cast<float>(in));
      return t.parameter(name, out, in, t.compute(), {-spread, spread});
    };
    const Tensor x = t.input("x", rows, width, t.compute()), up = weight("up", hidden, width),
                 down = weight("down", width, hidden), bias = t.parameter("bias", 1, hidden, DType::kF32);
    Epilogue epilogue{.fp32 = (extras & kFp32) != 0};
    if ((extras & kBias) != 0) epilogue.bias = t.parameter("down_bias", 1, width, DType::kF32);
    t.output("y", gelu_mlp(x, up, bias, down, epilogue));
    if ((extras & kAlsoUntracked) == 0) return;
    const Tape pause(Tape::kPause);
    t.output("untracked y", gelu_mlp(x, up, bias, down, epilogue));
  };
  return {concat(rows, "x", width, "x", hidden), run, (extras & kLarge) != 0};
}

std::vector<Case> mlp_cases() {
  return {mlp(5, 7, 13, kBias | kAlsoUntracked), mlp(70, 32, 128, kBias),
          mlp(33, 16, 64, kFp32 | kAlsoUntracked), mlp(1024, 768, 3072, kBias | kLarge)};
}

Case sized_mlp(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 2048), in = sizes.count("in", 768), out = sizes.count("out", 3072);
  return mlp(rows, in, out);
}

const bool registered =
    add_kernels<matmul, epilogue_backward>(Reference::kKernels) &&
    add_cases({"matmul", plain_cases, true, sized<Activation::kNone>}) &&
    add_cases({"gelu", activation_cases<Activation::kGelu>, true, sized<Activation::kGelu>}) &&
    add_cases({"gelu_mlp", mlp_cases, true, sized_mlp}) &&
    add_cases({"silu", activation_cases<Activation::kSilu>, true, sized<Activation::kSilu>});

}  // namespace
}  // namespace dlm
