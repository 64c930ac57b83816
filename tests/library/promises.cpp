// Uses what docs/library.md promises and the examples leave out. It is built against the installed
// library. A release may add to this file, and never changes what is here.
#include <dlm/dlm.h>

#include <algorithm>
#include <cstdio>

using namespace dlm;
using Floats = std::vector<float>;

namespace {

void expect_near(const char* what, const Floats& got, const Floats& expected, float allowed = 1e-5f) {
  expect(got.size() == expected.size(), what, " has ", got.size(), " values");
  for (size_t i = 0; i < got.size(); ++i)
    expect(std::abs(got[i] - expected[i]) <= allowed, what, " differs at ", i);
}

template <class Expected, class Body>
void expect_throw(const char* what, const Body& body) {
  try {
    body();
  } catch (const Expected&) {
    return;
  }
  throw Error(what);
}

struct Widen {
  static constexpr const char* kName = "widen";
  In x, absent;
  Out y;
};

void widen(Cpu& cpu, const Widen& op) {
  const View& x = op.x;
  cpu.for_rows(x.rows, x.cols, [&](int64_t n) {
    for (int64_t c = 0; c < x.cols; ++c) op.y.put(n, c, op.absent ? 0 : x.integer(n, c));
  });
}

void kernels(Device& device) {
  const Tensor x = upload(device, std::vector<int32_t>{1, 2, 3, 4}, 2), y(device, 2, 2, DType::kF32);
  expect(x.dtype() == DType::kI32 && read<int32_t>(x.row_range(1, 1)).front() == 3, "integers");
  expect_throw<Error>("an op ran with no kernel", [&] { dispatch(device, Widen{x, Tensor(), y}); });
  add_kernels<widen>(device.kernels());
  dispatch(device, Widen{x.col_range(0, 1), Tensor(), y.col_range(1, 1)});
  dispatch(device, Widen{x.col_range(1, 1), Tensor(), y.col_range(0, 1)});
  expect_near("widen", read<float>(y), {2, 1, 4, 3});
  expect_throw<Error>("a wrong shape passed", [&] { expect_shape("y", y, y.rows(), y.cols() + 1); });
}

void ops(Device& device) {
  const Tensor table = upload(device, Floats{3, 4, -1, 1}, 2), gain = upload(device, Floats{1, 2}, 2);
  const Tensor x = embedding(table, RowIndex(device, {1, -1}));
  expect_near("embedding", read<float>(x), {-1, 1, 0, 0});
  expect_near("layer_norm", read<float>(layer_norm(table, gain, 0, DType::kF32)), {-1, 2, -1, 2});
  expect_near("rms_norm", read<float>(rms_norm(x, gain, 1e-9f, DType::kF32)), {-1, 2, 0, 0});
  expect_near("cast", read<float>(cast(x, DType::kBf16)), {-1, 1, 0, 0});
  const Epilogue epilogue{.activation = Activation::kSilu, .residual = x};
  expect_near("linear", read<float>(linear(x, table, epilogue)), {-0.268941f, 2.761594f, 0, 0});
}

void tape(Device& device) {
  Tensor x = upload(device, Floats{1, 2});
  const Gradient dx = x.track();
  Tape tape;
  expect(dx && Tape::wants(x) && !Tape::wants(x.detached()), "what is tracked");
  {
    const Tape pause(Tape::kPause);
    expect(!Tape::wants(x), "a paused tape records");
  }
  add_loss(zeros(device, 1, 1), x, upload(device, Floats{3, 5}));
  tape.backward();
  expect_near("a gradient", read<float>(dx.take()), {3, 5});
}

// The loss is slope·(3·matrix + 4·vector), and only the first step's gradient is long enough to be clipped.
void optimizer(Device& device, DType compute) {
  Parameters parameters;
  const Tensor& matrix = parameters.declare("matrix", 1, 1, Group::kMatrices, {.values = {1}});
  const Tensor& vector = parameters.declare("vector", 1, 1, Group::kVectors, {.centre = 2});
  parameters.allocate(device, compute, true);
  parameters.initialise(0);
  AdamW adamw(parameters,
              AdamWOptions{.beta1 = 0.5f, .beta2 = 0.75f, .eps = 0.1f, .weight_decay = 0.2f, .clip = 1});
  double values[] = {1, 2}, first[2] = {}, second[2] = {};
  int step = 0;
  for (const float slope : {2.f, -0.125f}) {
    Tape tape;
    add_loss(zeros(device, 1, 1), cast(matrix, DType::kF32), upload(device, Floats{3 * slope}));
    add_loss(zeros(device, 1, 1), vector, upload(device, Floats{4 * slope}));
    tape.backward();
    adamw.step(0.5f);
    ++step;
    for (int i = 0; i < 2; ++i) {
      const double g = (3 + i) * std::min<double>(slope, 0.2);
      first[i] = 0.5 * first[i] + 0.5 * g;
      second[i] = 0.75 * second[i] + 0.25 * g * g;
      const double direction =
          first[i] / (1 - std::pow(0.5, step)) / (std::sqrt(second[i] / (1 - std::pow(0.75, step))) + 0.1);
      values[i] -= 0.5 * (direction + (i == 0 ? 0.2 * values[i] : 0));
    }
  }
  expect_near("the matrix", read<float>(matrix), Floats(1, values[0]),
              compute == DType::kBf16 ? 2e-3f : 1e-5f);
  expect_near("the vector", read<float>(vector), Floats(1, values[1]));
}

// With equal scores, attention is the mean of the visible values. Two sequences hold 1, 2, 3 and 10, 20.
void attending(Device& device) {
  const Tensor v = upload(device, Floats{1, 0, 2, 0, 3, 0, 10, 0, 20, 0}, 2), same = zeros(device, 5, 2);
  const auto means = [&](const MaskRule& rule, const std::vector<Sequence>& sequences) {
    return read<float>(
        cast(attention(same, same, v, Mask(device, rule, sequences), 2).col_range(0, 1), DType::kF32));
  };
  const std::vector<Sequence> two = sequences_of({3, 2});
  expect_near("causal", means({}, two), {1, 1.5f, 2, 10, 15});
  expect_near("both ways", means({.clean_block = MaskRule::kEverything}, two), {2, 2, 2, 15, 15});
  expect_near("blocks", means({.clean_block = 2}, two), {1.5f, 1.5f, 2, 15, 15});
  const Sequence noisy{
      .first_query = 0, .queries = 5, .first_key = 0, .keys = 5, .clean = 3, .noisy_start = 1, .shift = 0};
  expect_near("a noisy group", means({.group = 2}, {noisy}), {1, 1.5f, 2, 31.f / 3, 31.f / 3});

  const Rotation rotation{positions_of(device, {2, 1}), rope_table(device, 2, 2, 10000)};
  const Tensor x = upload(device, Floats{1, 0, 1, 0, 1, 0}, 2);
  rope_in_place(x, rotation.positions, rotation.table);
  expect_near("rope", read<float>(x), {1, 0, std::cos(1.f), std::sin(1.f), 1, 0});
}

void layers(Device& device) {
  const Tensor a = upload(device, Floats{1, 2}, 2), b = upload(device, Floats{3, -1}, 2);
  expect_near("a + a * b", read<float>(a + a * b), {4, 0});
  expect_near("swiglu", read<float>(swiglu(a)), {2 / (1 + std::exp(-1.f))});
  const Tensor identity = upload(device, Floats{1, 0, 0, 1}, 2),
               first = upload(device, std::vector<int32_t>{0});
  expect_near("cross_entropy",
              read<float>(cross_entropy(Logits{.hidden = a, .weight = identity, .bias = b}, first)),
              {std::log(1 + std::exp(-3.f))});

  const Tensor ones = upload(device, Floats(4000, 1), 40);
  const Floats dropped = read<float>(dropout(ones, 0.5f, 7));
  const auto kept = std::count(dropped.begin(), dropped.end(), 2.f);
  expect(kept > 1800 && kept < 2200 && kept + std::count(dropped.begin(), dropped.end(), 0.f) == 4000,
         "dropout");
  expect(dropped == read<float>(dropout(ones, 0.5f, 7)) && dropped != read<float>(dropout(ones, 0.5f, 8)),
         "its seed");
}

void gradients(Device& device) {
  const Tensor x = upload(device, Floats{.3f, -.8f, .5f, .1f, -.4f, .9f, .7f, -.2f, .6f, -.5f, .2f, .8f}, 4);
  const Mask mask(device, {}, sequences_of({3}));
  const Rotation rotation{positions_of(device, {3}), rope_table(device, 3, 4, 100)};
  const auto network = [&](const std::vector<Tensor>& in) {
    const Tensor y = attention(in[0], in[1], in[2], mask, 4, rotation);
    return swiglu(dropout(y * y + in[2], 0.25f, 1));
  };
  check_gradients(network, {x, x * x, x + x});
  expect_throw<Error>("half of a gradient passed", [&] {
    check_gradients([](const std::vector<Tensor>& in) { return in[0] * in[0].detached(); }, {x});
  });
}

void files(Device& device) {
  const auto output = [&](uint64_t seed, int width, const std::function<void(Parameters&)>& change) {
    Parameters parameters;
    const Linear layer(parameters, "layer", 2, width, Linear::usual_spread(2), true);
    parameters.allocate(device, device.has_fast_bf16() ? DType::kBf16 : DType::kF32, false);
    parameters.initialise(seed);
    change(parameters);
    expect(parameters.count() == 3 * width && layer.weight->rows() == layer.bias->cols(),
           "a layer's parameters");
    return read<float>(
        layer(embedding(upload(device, Floats{1, 2}, 2), RowIndex(device, {0}), parameters.compute_type()),
              {.fp32 = true}));
  };
  const auto load = [](Parameters& parameters) { load_weights("layer.safetensors", parameters); };
  const Floats saved =
      output(1, 3, [](Parameters& parameters) { save_weights("layer.safetensors", parameters); });
  expect(output(2, 3, load) == saved && output(2, 3, [](Parameters&) {}) != saved,
         "the weights that were saved");
  expect_throw<InputError>("weights of another shape loaded", [&] { output(1, 4, load); });
}

}  // namespace

int main() try {
  expect_throw<InputError>("an unknown device opened", [] { open_device("abacus"); });
  for (const char* name : {"cpu", "cpu:portable"}) {
    const std::unique_ptr<Device> device = open_device(name, {.threads = 1});
    ops(*device);
    tape(*device);
    for (const auto test : {attending, layers, gradients, files}) test(*device);
    for (const DType compute : {DType::kF32, DType::kBf16}) optimizer(*device, compute);
    device->synchronize();
    std::puts(device->description().c_str());
  }
  kernels(*open_device("cpu"));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
