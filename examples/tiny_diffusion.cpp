// A masked diffusion language model over bytes (Sahoo et al., 2024). It hides a random share of a text's
// bytes and learns to guess them from the rest. To write, it starts with all of them hidden, and reveals one
// at a time.
//   c++ -std=c++20 -O2 tiny_diffusion.cpp $(pkg-config --cflags --libs dlm) -o tiny_diffusion
//   ./tiny_diffusion FILE [STEPS] [DEVICE]
#include <dlm/dlm.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <random>

using namespace dlm;
using Tokens = std::vector<int32_t>;

constexpr int kLayers = 3, kWidth = 128, kHeadSize = 32, kLength = 48, kBatch = 24, kSamples = 6;
constexpr int kBytes = 256, kHidden = kBytes;  // one more token stands for a hidden byte
constexpr float kLearningRate = 3e-3f, kTemperature = 0.8f;

Linear dense(Parameters& parameters, const std::string& name, int in, int out) {
  return {parameters, name, in, out, Linear::usual_spread(in), /*biased=*/false};
}

struct Norm {
  Norm(Parameters& parameters, const std::string& name)
      : gain(parameters.declare(name, 1, kWidth, Group::kVectors, {.centre = 1})) {}
  Tensor operator()(const Tensor& x, DType type) const { return rms_norm(x, gain, 1e-6f, type); }

  const Tensor& gain;
};

// Attention, and then a gated MLP. Each adds to x, which has a row for each token and stays in fp32.
struct Block {
  Block(Parameters& parameters, const std::string& name)
      : attention_norm(parameters, name + ".attention_norm"),
        mlp_norm(parameters, name + ".mlp_norm"),
        qkv(dense(parameters, name + ".qkv", kWidth, 3 * kWidth)),
        out(dense(parameters, name + ".out", kWidth, kWidth)),
        up(dense(parameters, name + ".up", kWidth, 4 * kWidth)),
        down(dense(parameters, name + ".down", 2 * kWidth, kWidth)) {}

  Tensor operator()(Tensor x, const Mask& mask, const Rotation& rotation, DType type) const {
    const Tensor all = qkv(attention_norm(x, type));
    const Tensor q = all.col_range(0, kWidth), k = all.col_range(kWidth, kWidth),
                 v = all.col_range(2 * kWidth, kWidth);
    x = x + out(attention(q, k, v, mask, kHeadSize, rotation));
    return x + down(swiglu(up(mlp_norm(x, type))));
  }

  Norm attention_norm, mlp_norm;
  Linear qkv, out, up, down;
};

// A transformer in which every token of a text sees every other. A batch is its texts, one after another.
struct Denoiser {
  explicit Denoiser(Device& where) : device(where) {
    for (int i = 0; i < kLayers; ++i) blocks.emplace_back(parameters, "blocks." + std::to_string(i));
    parameters.allocate(device, device.has_fast_bf16() ? DType::kBf16 : DType::kF32, /*with_gradients=*/true);
    parameters.initialise(/*seed=*/0);
  }

  // What the head reads, for each token.
  Tensor operator()(const Tokens& tokens) const {
    const std::vector<int32_t> lengths(tokens.size() / kLength, kLength);
    const Mask mask(device, {.clean_block = MaskRule::kEverything}, sequences_of(lengths));
    const Rotation rotation{positions_of(device, lengths), rope_table(device, kLength, kHeadSize, 100)};
    Tensor x = embedding(table, RowIndex(device, tokens), DType::kF32);
    for (const Block& block : blocks) x = block(x, mask, rotation, parameters.compute_type());
    return final_norm(x, parameters.compute_type());
  }

  Device& device;
  Parameters parameters;
  const Tensor& table = parameters.declare("embedding", kBytes + 1, kWidth, Group::kMatrices, {.spread = 1});
  std::vector<Block> blocks;
  Norm final_norm{parameters, "final_norm"};
  Linear head = dense(parameters, "head", kWidth, kBytes);
};

// At time t each byte is hidden with probability t. The cross-entropy of the hidden ones, weighted by 1/t,
// then bounds the text's negative log-likelihood on average. Returns that bound, in nats a byte.
Tensor diffusion_loss(const Denoiser& model, const std::string& text, std::mt19937& random) {
  std::uniform_real_distribution<float> uniform;
  Tokens clean, noisy;
  std::vector<float> weights;
  for (int row = 0; row < kBatch; ++row) {
    const float t = (row + 1 - uniform(random)) / kBatch;  // spread evenly, for a steadier mean
    for (const unsigned char byte : text.substr(random() % (text.size() - kLength + 1), kLength)) {
      const bool hides = uniform(random) < t;
      clean.push_back(byte);
      noisy.push_back(hides ? kHidden : byte);
      weights.push_back(hides ? 1 / (t * kBatch * kLength) : 0);
    }
  }
  const Logits logits{.hidden = model(noisy), .weight = *model.head.weight};
  Tensor loss = zeros(model.device, 1, 1);
  add_loss(loss, cross_entropy(logits, upload(model.device, clean)), upload(model.device, weights));
  return loss;
}

void train(Denoiser& model, const std::string& text, int steps, std::mt19937& random) {
  AdamW optimizer(model.parameters, {.beta2 = 0.99f, .weight_decay = 0.01f, .clip = 1});
  for (int step = 1; step <= steps; ++step) {
    Tape tape;
    const Tensor loss = diffusion_loss(model, text, random);
    tape.backward();
    const float rising = step / 20.f, falling = 2.f * (steps + 1 - step) / steps;
    optimizer.step(kLearningRate * std::min({rising, falling, 1.f}));
    if (step == 1 || step % 100 == 0 || step == steps)
      std::printf("step %4d  loss %.3f\n", step, read<float>(loss)[0]);
  }
}

// The same process backwards in time: the bytes appear in a random order, each drawn given those before it.
std::string sample(const Denoiser& model, std::mt19937& random) {
  Tokens tokens(kLength, kHidden), order(kLength);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (const int place : order) {
    std::vector<float> odds = read<float>(model.head(model(tokens).row_range(place, 1), {.fp32 = true}));
    const float largest = std::ranges::max(odds);
    for (float& logit : odds) logit = std::exp((logit - largest) / kTemperature);
    tokens[place] = std::discrete_distribution(odds.begin(), odds.end())(random);
  }
  return {tokens.begin(), tokens.end()};
}

int main(int argc, char** argv) try {
  expect(argc >= 2, "usage: tiny_diffusion FILE [STEPS] [DEVICE]");
  std::ifstream file(argv[1], std::ios::binary);
  const std::string text(std::istreambuf_iterator<char>(file), {});
  expect(text.size() >= kLength, argv[1], ": give a text file of at least ", kLength, " bytes");
  const int steps = argc >= 3 ? std::atoi(argv[2]) : 4000;
  expect(steps > 0, "STEPS must be a positive number");

  const std::unique_ptr<Device> device = open_device(argc >= 4 ? argv[3] : "auto");
  Denoiser model(*device);
  std::printf("%ld parameters, on %s\n", model.parameters.count(), device->description().c_str());
  std::mt19937 random;
  train(model, text, steps, random);
  for (int i = 0; i < kSamples; ++i) std::printf("---\n%s\n", sample(model, random).c_str());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
