#include "ops/check/check.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "engine/reference.h"

namespace dlm {
namespace {

constexpr double kFp32Tolerance = 5e-5, kBf16Tolerance = 4e-2, kDifferenceTolerance = 1e-6;
constexpr double kDifferenceStep = 1e-6;
enum Use { kValues, kCotangent, kEarlierGradient, kDirection };

// Values that `dtype` holds exactly, so that the reference starts from the same numbers.
std::vector<double> random_values(Use use, size_t number, int64_t count, DType dtype, Range range = {}) {
  const Stream stream = random_stream(1, Purpose::kCheck, use);
  std::vector<double> values(count);
  RandomBlock random{};
  for (int64_t i = 0; i < count; ++i) {
    if (i % 4 == 0) random = stream.block(number, 0, i / 4);
    const float value = range.low + (range.high - range.low) * to_uniform(random.word[i % 4]);
    values[i] = dtype == DType::kBf16 ? from_bf16(to_bf16(value)) : value;
  }
  return values;
}

struct Result {
  std::string name;
  int64_t cols;
  std::vector<double> values;
};

class Run : public Trial {
 public:
  Run(Device& device, DType compute) : device_(device), compute_(compute) {}

  bool adds_to_gradients = false;
  // Moves one of the tracked operands along its direction.
  size_t nudged = SIZE_MAX;
  double nudge = 0;

  std::vector<Result> outputs, gradients;
  double objective = 0;  // Σ result·cotangent, whose gradient the backward pass computes

  void execute(const Case& test, bool backward = true) {
    operand_count_ = 0;
    outputs.clear();
    gradients.clear();
    Tape tape;
    test.run(*this);
    if (backward) {
      tape.backward();
      for (const auto& [name, tensor] : tracked_) {
        gradients.push_back({concat("d", name), tensor.cols(), read<double>(tensor.gradient().peek())});
      }
    }
    tracked_.clear();
  }

  static std::vector<double> direction(size_t operand, int64_t count) {
    return random_values(kDirection, operand, count, DType::kF32);
  }

  Device& device() override { return device_; }
  DType compute() const override { return compute_; }

  Tensor constant(int64_t rows, int64_t cols, DType dtype, Range range) override {
    Tensor tensor(device_, rows, cols, dtype);
    write<double>(tensor, cached(kValues, operand_count_++, rows * cols, dtype, range));
    return tensor;
  }

  Tensor input(const char* name, int64_t rows, int64_t cols, DType dtype, Range range) override {
    Tensor tensor = constant(rows, cols, dtype, range);
    tensor.track();
    return watch(name, tensor);
  }

  Tensor parameter(const char* name, int64_t rows, int64_t cols, DType dtype, Range range) override {
    Tensor tensor = constant(rows, cols, dtype, range);
    tensor.track_into(zeros(device_, rows, cols));
    return watch(name, tensor);
  }

  void output(const char* name, const Tensor& result) override {
    outputs.push_back({name, result.cols(), read<double>(result)});
    if (!result.gradient()) return;
    const std::vector<double>& cotangent = cached(kCotangent, outputs.size(), result.size(), DType::kBf16);
    write<double>(result.gradient().peek(), cotangent);
    for (size_t i = 0; i < cotangent.size(); ++i) objective += outputs.back().values[i] * cotangent[i];
  }

  void loss(const char* name, const Tensor& total) override {
    output(name, total.detached());
    objective += outputs.back().values[0];
  }

 private:
  const std::vector<double>& cached(Use use, size_t number, int64_t count, DType dtype, Range range = {}) {
    std::vector<double>& values = cache_[{use, number}];
    if (values.empty()) values = random_values(use, number, count, dtype, range);
    return values;
  }

  Tensor watch(const char* name, const Tensor& tensor) {
    const size_t number = tracked_.size();
    if (adds_to_gradients) {
      write<double>(tensor.gradient().peek(),
                    cached(kEarlierGradient, number, tensor.size(), DType::kBf16, {-0.25f, 0.25f}));
    }
    if (number == nudged) {
      std::vector<double> values = read<double>(tensor);
      const std::vector<double> along = direction(number, tensor.size());
      for (size_t i = 0; i < values.size(); ++i) values[i] += nudge * along[i];
      write<double>(tensor, values);
    }
    tracked_.emplace_back(name, tensor);
    return tensor;
  }

  Device& device_;
  DType compute_;
  size_t operand_count_ = 0;
  std::vector<std::pair<const char*, Tensor>> tracked_;
  std::map<std::pair<Use, size_t>, std::vector<double>> cache_;
};

// For timing: results are not read, and operands repeat a short run of random values.
class TimedTrial : public Trial {
 public:
  TimedTrial(Device& device, DType compute) : device_(device), compute_(compute) {}

  Device& device() override { return device_; }
  DType compute() const override { return compute_; }

  Tensor constant(int64_t rows, int64_t cols, DType dtype, Range range) override {
    constexpr int64_t kPeriod = 262139;  // a prime, so that no two nearby rows are alike
    Tensor tensor(device_, rows, cols, dtype);
    const int64_t size = device_.shape_only() ? 0 : tensor.size();
    const std::vector<double> values = random_values(kValues, made_++, std::min(size, kPeriod), dtype, range);
    for (int64_t first = 0; first < size; first += kPeriod) {
      const int64_t count = std::min(kPeriod, size - first);
      write<double>(tensor.reshaped(1, count, first), std::span(values).first(count));
    }
    return tensor;
  }

  Tensor input(const char*, int64_t rows, int64_t cols, DType dtype, Range range) override {
    Tensor tensor = constant(rows, cols, dtype, range);
    tensor.track();
    return tensor;
  }

  Tensor parameter(const char*, int64_t rows, int64_t cols, DType dtype, Range range) override {
    Tensor tensor = constant(rows, cols, dtype, range);
    tensor.track_into(constant(rows, cols, DType::kF32, {}));
    return tensor;
  }

  void output(const char*, const Tensor& result) override {
    if (result.gradient())
      result.gradient().adopt(constant(result.rows(), result.cols(), result.dtype(), {}));
  }
  void loss(const char*, const Tensor&) override {}

 private:
  Device& device_;
  DType compute_;
  size_t made_ = 0;
};

void keep_worse(Worst& worst, const Worst& candidate) {
  if (std::isnan(worst.error)) return;
  if (worst.tensor.empty() || !(candidate.error <= worst.error)) worst = candidate;
}

void compare(const std::vector<Result>& got, const std::vector<Result>& expected, Worst& worst) {
  constexpr double kSmallestScale = 1e-2;  // operands are near 1, so a result below this is what cancelled
  for (size_t t = 0; t < expected.size(); ++t) {
    const auto& [name, cols, values] = expected[t];
    double squares = 0;
    for (const double value : values) squares += value * value;
    const double scale = std::max(std::sqrt(squares / values.size()), kSmallestScale);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const double error = std::abs(got[t].values[i] - values[i]) / (std::abs(values[i]) + scale);
      if (error <= worst.error && !worst.tensor.empty()) continue;
      keep_worse(worst, {name, i / cols, i % cols, got[t].values[i], values[i], error, worst.allowed});
    }
  }
}

// Leaves NaN in the memory that the case is about to be given, to expose a read of what was never written.
void poison_arena(Device& device) {
  static const std::vector<float> poison(1 << 18, std::bit_cast<float>(0x7fc07fc0));
  upload(device, poison);
}

}  // namespace

Worst compare_with_reference(const Case& test, Device& device, DType compute) {
  Reference reference({});
  Run plain(reference, compute), tuned(device, compute);
  Worst worst{.allowed = compute == DType::kBf16 ? kBf16Tolerance : kFp32Tolerance};
  for (const bool adds : {false, true}) {
    plain.adds_to_gradients = tuned.adds_to_gradients = adds;
    plain.execute(test);
    poison_arena(device);
    tuned.execute(test);
    compare(tuned.outputs, plain.outputs, worst);
    compare(tuned.gradients, plain.gradients, worst);
    if (plain.gradients.empty() || test.large) break;
  }
  return worst;
}

Worst compare_with_differences(const Case& test) {
  Reference reference({});
  Run exact(reference, DType::kF32);
  exact.execute(test);
  Worst worst{.allowed = kDifferenceTolerance};
  for (size_t operand = 0; test.true_gradient && operand < exact.gradients.size(); ++operand) {
    const auto objective_at = [&](double nudge) {
      Run moved(reference, DType::kF32);
      moved.nudged = operand;
      moved.nudge = nudge;
      moved.execute(test, false);
      return moved.objective;
    };
    const double expected =
        (objective_at(kDifferenceStep) - objective_at(-kDifferenceStep)) / (2 * kDifferenceStep);
    const Result& gradient = exact.gradients[operand];
    const std::vector<double> along = Run::direction(operand, std::ssize(gradient.values));
    double got = 0, squares = 0;
    for (size_t i = 0; i < along.size(); ++i) {
      got += gradient.values[i] * along[i];
      squares += gradient.values[i] * gradient.values[i];
    }
    keep_worse(worst, {gradient.name, 0, 0, got, expected,
                       std::abs(got - expected) / (1 + std::sqrt(squares)), worst.allowed});
  }
  return worst;
}

Profiler time_case(const Case& test, Device& device, DType compute, const Profiler::Repeats& repeats,
                   Passes timed) {
  Profiler profiler;
  profiler.repeats = repeats;
  TimedTrial trial(device, compute);
  const auto pass = [&](bool is_timed, const std::function<void()>& run) {
    const ProfilerScope scope = is_timed ? ProfilerScope(device, profiler) : ProfilerScope(device);
    run();
  };
  Tape tape;
  pass(timed.forward, [&] { test.run(trial); });
  if (timed.backward) pass(true, [&] { tape.backward(); });
  return profiler;
}

}  // namespace dlm
