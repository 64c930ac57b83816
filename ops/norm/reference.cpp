#include "engine/reference.h"

#include "ops/check/cases.h"
#include "ops/norm/norm.h"

namespace dlm {
namespace {

void forward(Reference&, const NormForward& op) {
  const int64_t width = op.form.width, runs = op.x.cols / width;
  for (int64_t run = 0; run < op.moments.rows; ++run) {
    const View x = op.x.block(run / runs, 1, run % runs * width, width),
               y = op.y.block(run / runs, 1, run % runs * width, width);
    double mean = 0, variance = 0;
    for (int64_t c = 0; op.form.centred && c < width; ++c) mean += at(x, 0, c) / width;
    for (int64_t c = 0; c < width; ++c) variance += std::pow(at(x, 0, c) - mean, 2) / width;
    const double r = 1 / std::sqrt(variance + op.form.eps);
    for (int64_t c = 0; c < width; ++c)
      at(y, 0, c) = op.form.scale * at_or(1, op.gain, 0, c) * (at(x, 0, c) - mean) * r;
    at(op.moments, run, 0) = mean;
    at(op.moments, run, 1) = r;
  }
}

void backward(Reference&, const NormBackward& op) {
  begin_sums({op.dx, op.dgain});
  const int64_t width = op.form.width, runs = op.x.cols / width;
  for (int64_t run = 0; run < op.moments.rows; ++run) {
    const int64_t row = run / runs, first = run % runs * width;
    const double r = at(op.moments, run, 1);
    const auto n = [&](int64_t c) { return (at(op.x, row, first + c) - at(op.moments, run, 0)) * r; };
    const auto g = [&](int64_t c) {
      return op.form.scale * at_or(1, op.gain, 0, c) * at(op.dy, row, first + c);
    };
    double mean_g = 0, mean_gn = 0;
    for (int64_t c = 0; c < width; ++c) {
      mean_g += op.form.centred ? g(c) / width : 0;
      mean_gn += g(c) * n(c) / width;
    }
    for (int64_t c = 0; c < width; ++c) {
      add_to(op.dx, row, first + c, r * (g(c) - n(c) * mean_gn - mean_g));
      add_to(op.dgain, 0, c, op.form.scale * at(op.dy, row, first + c) * n(c));
    }
  }
}

// One run is the fp32 residual stream; several are the heads of q, inside a wider tensor.
template <auto kNorm>
Case shaped(int64_t rows, int64_t width, int64_t runs = 1, bool large = false) {
  const auto run = [=](Trial& t) {
    const Tensor x = runs == 1
                         ? t.input("x", rows, width, DType::kF32, {-1, 3})
                         : t.input("x", rows, (runs + 1) * width, t.compute()).col_range(width, runs * width);
    t.output("y", kNorm(x, t.parameter("gain", 1, width, DType::kF32), 1e-5f, t.compute()));
  };
  return {concat(rows, "x", runs, "x", width), run, large};
}

template <auto kNorm>
void constant_input(Trial& t) {
  t.output("y", kNorm(t.constant(11, 24, DType::kF32), t.parameter("gain", 1, 24, DType::kF32), 1e-5f,
                      t.compute()));
}

template <auto kNorm>
std::vector<Case> gain_cases() {
  return {shaped<kNorm>(1, 3),
          shaped<kNorm>(7, 37),
          shaped<kNorm>(150, 128),
          shaped<kNorm>(21, 32, 3),
          shaped<kNorm>(10, 520),
          shaped<kNorm>(3, 2100),
          {"constant x", constant_input<kNorm>},
          shaped<kNorm>(2048, 768, 1, true)};
}

// Forward only, since attention does a part of its backward pass.
Case turned(int64_t rows, int64_t heads, int64_t width) {
  const auto run = [=](Trial& t) {
    const Tensor x = t.constant(rows, (heads + 1) * width, t.compute()).col_range(width, heads * width);
    const Rotation rotation{upload(t.device(), Trial::integers(rows, 0, 99)),
                            rope_table(t.device(), 100, width, 100)};
    t.output("y", rotary_norm(x, t.constant(1, width, DType::kF32), 1e-5f, rotation));
  };
  return {concat(rows, "x", heads, "x", width, ", turned"), run};
}

std::vector<Case> rms_cases() {
  std::vector<Case> cases = gain_cases<rms_norm>();
  cases.insert(cases.end(), {turned(3, 2, 10), turned(7, 3, 48), turned(21, 2, 128)});
  return cases;
}

Case unit_rows(int64_t rows, int64_t cols, bool large = false) {
  const auto run = [=](Trial& t) { t.output("y", normalize_rows(t.input("x", rows, cols, DType::kF32))); };
  return {concat(rows, "x", cols), run, large};
}

std::vector<Case> unit_cases() {
  return {unit_rows(1, 2), unit_rows(9, 5), unit_rows(300, 16), unit_rows(50257, 16, true)};
}

template <auto kNorm>
Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 2048), cols = sizes.count("cols", 768);
  return shaped<kNorm>(rows, cols, sizes.count("runs", 1, 1, 4096));
}

Case sized_unit_rows(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 50257), cols = sizes.count("cols", 16);
  return unit_rows(rows, cols);
}

const bool registered = add_kernels<forward, backward>(Reference::kKernels) &&
                        add_cases({"layer_norm", gain_cases<layer_norm>, true, sized<layer_norm>}) &&
                        add_cases({"rms_norm", rms_cases, true, sized<rms_norm>}) &&
                        add_cases({"normalize_rows", unit_cases, false, sized_unit_rows});

}  // namespace
}  // namespace dlm
