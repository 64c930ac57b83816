#include "ops/check/gradients.h"

#include <numeric>

#include "engine/random.h"
#include "engine/tape.h"
#include "ops/copy/copy.h"

namespace dlm {

// The loss is Σ weights·y, with random weights. An op may work in place, so each run has its own inputs.
void check_gradients(const TensorFunction& op, const std::vector<Tensor>& inputs, float step,
                     float tolerance) {
  std::vector<Tensor> tracked;
  for (const Tensor& input : inputs) tracked.emplace_back(cast(input.detached(), DType::kF32)).track();
  Tape tape;
  const Tensor y = op(tracked);
  expect(static_cast<bool>(y.gradient()), "check_gradients: the op recorded no backward step");
  std::vector<float> weights(y.size());
  for (size_t i = 0; i < weights.size(); ++i)
    weights[i] = 2 * random_stream(0, Purpose::kCheck).uniform(i) - 1;
  pass_gradient(y.gradient(), upload(y.device(), weights, y.cols()));
  tape.backward();

  const Tape pause(Tape::kPause);
  const auto loss_with = [&](size_t moved, size_t element, float change) {
    std::vector<Tensor> copies = inputs;
    for (Tensor& copy : copies) copy = cast(copy, DType::kF32);
    std::vector<float> values = read<float>(copies[moved]);
    values[element] += change;
    write<float>(copies[moved], values);
    const std::vector<double> result = read<double>(cast(op(copies), DType::kF32));
    return std::inner_product(result.begin(), result.end(), weights.begin(), 0.0);
  };
  for (size_t input = 0; input < inputs.size(); ++input) {
    const std::vector<double> got = read<double>(tracked[input].gradient().take());
    const double typical =
        std::sqrt(std::inner_product(got.begin(), got.end(), got.begin(), 0.0) / got.size());
    for (size_t i = 0; i < got.size(); ++i) {
      const double slope = (loss_with(input, i, step) - loss_with(input, i, -step)) / (2 * step);
      expect(std::abs(got[i] - slope) <= tolerance * (std::abs(slope) + typical), "check_gradients: input ",
             input, " has the gradient ", std::to_string(got[i]), " at [", i / inputs[input].cols(), ", ",
             i % inputs[input].cols(), "], where the forward pass has the slope ", std::to_string(slope));
    }
  }
}

}  // namespace dlm
