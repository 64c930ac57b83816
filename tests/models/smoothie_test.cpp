#include "models/smoothie/variants.h"
#include "sample/method.h"
#include "sample/solvers.h"
#include "tests/catch.h"

namespace dlm {
namespace {

ModelConfig small(const std::string& method) {
  ModelConfig config{method, {.layers = 2, .width = 16, .heads = 2}};
  auto& smoothie = config.own.of<SmoothieConfig>();
  smoothie.encoder_layers = smoothie.self_conditioning_layers = 1;
  return config;
}

std::unique_ptr<SmoothieModel> made(Device& device, const ModelConfig& config, const TextShape& text) {
  return std::unique_ptr<SmoothieModel>(
      dynamic_cast<SmoothieModel*>(make_model(device, config, text).release()));
}

// Its rows are the even tokens'.
TextShape text_with(std::vector<float> values, int width, bool conditional) {
  EmbeddingTable table{width, std::move(values)};
  for (size_t row = 0; row < table.values.size() / width; ++row)
    table.tokens.push_back(static_cast<Token>(2 * row));
  return {static_cast<int>(2 * table.rows()),     16, 0, 0, 0, conditional,
          std::make_shared<EmbeddingTable>(table)};
}

TextShape random_text(int rows, int width, bool conditional) {
  std::vector<float> values(int64_t{rows} * width);
  for (size_t i = 0; i < values.size(); ++i) values[i] = random_stream(1, Purpose::kCheck).normal(0, 0, i);
  return text_with(values, width, conditional);
}

void start(Model& model) {
  model.parameters().allocate(model.device(), DType::kF32, false);
  model.parameters().initialise(3);
}

struct Moments {
  double mean = 0, variance = 0;
};

Moments column_moments(const Tensor& state, int64_t column) {
  const std::vector<float> values = read<float>(state);
  Moments found;
  for (int64_t n = 0; n < state.rows(); ++n)
    found.mean += double{values[n * state.cols() + column]} / state.rows();
  for (int64_t n = 0; n < state.rows(); ++n)
    found.variance += std::pow(values[n * state.cols() + column] - found.mean, 2) / state.rows();
  return found;
}

// The factor on the clean value, and the variance that DDPM and DDIM take, from the papers' formulas.
Moments stated(const ModelConfig& config, double t, int width) {
  if (config.method == "embedding") {
    const double alpha = 1 / std::hypot(1, 5 * std::tan(M_PI * t / 2));
    return {alpha, 1 - alpha * alpha};
  }
  if (config.method == "simplex")
    return {5 * std::cos(M_PI * t / 2), std::pow(5 * std::sin(M_PI * t / 2), 2)};
  const double sigma = 198.5 * 2 / M_PI * std::atan(std::sqrt(t / (1 - t)) / 5) + 1.5;
  return {768 / (width * sigma * sigma),
          1 - std::pow((config.own.of<SmoothieConfig>().variance == "code" ? 1.5 : 1) / sigma, 4)};
}

}  // namespace

// From `Solver.step` of ashaba1in/smoothie at 2875ad0, from t = 0.1 to 0.05, with σ from 1.5 to 200, d_s = 5
// (9 for Embedding), δ = 1 and k = 5. Their clean value is ours over σmin² in Smoothie, and k times ours in
// Simplex.
TEST_CASE("the solvers' steps are the authors'") {
  const auto check = [](const Process& process, double unit, std::initializer_list<Move> theirs) {
    const Move* wanted = theirs.begin();
    for (const Solver solver : {Solver::kRebuild, Solver::kDdpm, Solver::kDdim}) {
      const Move ours = process.step(solver, 0.1, 0.05, 1);
      CHECK(std::abs(ours.keep - wanted->keep) + std::abs(ours.weight / unit - wanted->weight) +
                std::abs(ours.spread - wanted->spread) <
            1e-5);
      ++wanted;
    }
  };
  check(SmoothieProcess({.variance = "code"}, 768), 1 / 2.25,
        {{0, 0.04228962, 0.9991054}, {0.5408329, 0.02990423, 0.8401576}, {0.9993675, 0.01940353, 0}});
  const auto device = open_device("cpu");
  const TextShape text = text_with({1, 0, 0, 1}, 2, false);
  ModelConfig embedding = small("embedding");
  embedding.own.of<SmoothieConfig>().schedule_scale = 9;
  check(made(*device, embedding, text)->process(), 1,
        {{0, 0.8160314, 0.5780076}, {0.3508409, 0.614543, 0.5015985}, {0.706055, 0.4105429, 0}});
  check(made(*device, small("simplex"), text)->process(), 5,
        {{0, 0.9969056, 0.3930392}, {0.2497171, 0.7502685, 0.3409708}, {0.5020489, 0.5010489, 0}});
}

TEST_CASE("three tokens are smoothed as in the paper") {
  // Squared distances of 0, 4 and 36 from the first. Column 1 then shows the second's share, and 2 the
  // third's.
  constexpr int kWidth = 768;
  std::vector<float> values(size_t{3} * kWidth);
  values[kWidth + 1] = 2;
  values[2 * kWidth + 2] = 6;
  const auto device = open_device("cpu", {.threads = 1});
  for (const auto [sigma, second, third] :
       {std::array{1.5, 0.2913, 0.0002}, {3, 0.4136, 0.0699}, {6, 0.3706, 0.2376}}) {
    ModelConfig config = small("smoothie");
    config.own.of<SmoothieConfig>().sigma_min = sigma;
    config.own.of<SmoothieConfig>().sigma_max = sigma + 1e-6;
    const SmoothieModel model(*device, config, text_with(values, kWidth, false));
    const Tensor level = model.tabulate({{0.5, model.process().marginal(0.5, 0)}});
    const auto first = model.estimate_of(zeros(*device, 1, 1, DType::kI32));
    const std::vector<float> h =
        read<float>(model.move(first, level, TextRows(*device, {0}, {1}), {}, nullptr));
    CHECK(std::abs(h[1] / 2 - second) < 1e-4);
    CHECK(std::abs(h[2] / 6 - third) < 1e-4);
  }
}

// Given the true clean value, DDPM and DDIM must carry the process's marginal at t into that at s, and differ
// in how much of the old noise they keep.
TEST_CASE("each solver's step has the mean and variance of its process") {
  constexpr int kRows = 20000, kWidth = 4;
  constexpr double kDelta = 0.7;
  const auto device = open_device("cpu", {.threads = 1});
  const TextShape text = random_text(kWidth, kWidth, false);
  const std::vector<float>& e = text.embeddings->values;
  const TextRows rows(*device, {0}, {kRows});
  for (const std::string name : {"smoothie", "code", "embedding", "simplex"}) {
    ModelConfig config = small(name == "code" ? "smoothie" : name);
    if (name == "code") config.own.of<SmoothieConfig>().variance = name;
    const auto model = made(*device, config, text);
    const SmoothieModel::Estimate truth = model->estimate_of(zeros(*device, kRows, 1, DType::kI32));
    double clean = name == "embedding" ? e[1] : name == "simplex" ? -1 : 0;  // of column 1
    for (int c = 0; config.method == "smoothie" && c < kWidth; ++c)
      clean -= std::pow(e[c] - e[kWidth + c], 2) / 2;
    // Smoothie's variance is far from constant only at the very start.
    const double t = config.method == "smoothie" ? 0.003 : 0.5,
                 s = config.method == "smoothie" ? 0.0005 : 0.2;
    const Moments before = stated(config, t, kWidth), after = stated(config, s, kWidth);

    for (const Solver solver : {Solver::kRebuild, Solver::kDdpm, Solver::kDdim}) {
      INFO(name << ", solver " << static_cast<int>(solver));
      const Tensor state = zeros(*device, kRows, kWidth);
      const auto apply = [&](Move move, uint64_t seed) {
        model->move(truth, model->tabulate({{t, move}}), rows, {random_stream(seed, Purpose::kCheck), state},
                    nullptr);
      };
      apply({0, before.mean, kDelta * std::sqrt(before.variance)}, 1);
      const std::vector<float> old = read<float>(state);
      const Moments drawn = column_moments(state, 1);
      apply(model->process().step(solver, t, s, kDelta), 2);
      const std::vector<float> fresh = read<float>(state);

      const double variance =
          kDelta * kDelta * (solver == Solver::kRebuild && name == "smoothie" ? 1 : after.variance);
      const Moments found = column_moments(state, 1);
      CHECK(std::abs(found.mean - after.mean * clean) < 4 * std::sqrt(variance / kRows));
      CHECK(std::abs(found.variance / variance - 1) < 0.04);
      double covariance = 0;
      for (int64_t n = 0; n < kRows; ++n)
        covariance += (old[n * kWidth + 1] - drawn.mean) * (fresh[n * kWidth + 1] - found.mean) / kRows;
      // A Markov chain's x_t is x_s times the ratio of their signals, plus new noise.
      const double chained = before.mean / after.mean * std::sqrt(after.variance / before.variance);
      const double correlation = solver == Solver::kRebuild ? 0 : solver == Solver::kDdim ? 1 : chained;
      CHECK(std::abs(covariance / std::sqrt(found.variance * drawn.variance) - correlation) < 0.03);
    }
  }
}

TEST_CASE("the end token is decided apart from the others") {
  const auto device = open_device("cpu", {.threads = 1});
  const SmoothieModel model(*device, small("smoothie"), text_with({2, 0, 0, 1}, 2, false));
  const auto adjusted = [&](const SolverConfig& config) {
    // These hold 0.6 and 0.5 of the end token's embedding, (2, 0).
    const Tensor output = upload(*device, std::vector<float>{1.2f, 3, 1, -4}, 2);
    return read<float>(adjusted_estimator(model, config, 0)(output, false).embeddings);
  };
  CHECK(adjusted({}) == std::vector<float>{1.2f, 3, 1, -4});
  CHECK(adjusted({.end_threshold = 0.55}) == std::vector<float>{2, 0, 0, -4});
  const std::vector<float> scaled = adjusted({.end_threshold = 0.55, .strength = 3});
  CHECK(std::hypot(scaled[0] - std::sqrt(18), std::hypot(scaled[1], scaled[2]), scaled[3] + std::sqrt(18)) <
        1e-5);
}

TEST_CASE("neighbours that lean to one token are turned apart, and padding stays") {
  const auto device = open_device("cpu", {.threads = 1});
  const SmoothieModel model(*device, small("smoothie"), text_with({1, 1, 1, -1}, 2, true));
  // All have length 5. Half of the first's part along the second is (2, 0), which leaves (2, 3).
  const Tensor estimates = upload(*device, std::vector<float>{4, 3, 5, 0, 0, 5, 0, 5}, 2);
  const double strength = 5 / std::sqrt(2), scale = 5 / std::hypot(2, 3);
  repulsion(model, {.strength = strength, .repulsion = 0.5})(estimates, RowIndex(*device, {1, 2, 3, -1}));
  const std::vector<double> wanted{2 * scale, 3 * scale, 5, 0, 0, 5, 0, 5};
  const std::vector<float> found = read<float>(estimates);
  for (size_t i = 0; i < wanted.size(); ++i) CHECK(std::abs(found[i] - wanted[i]) < 1e-5);
  CHECK_FALSE(repulsion(model, {.strength = 1}));
}

TEST_CASE("Simplex ends a text only when it is sure enough") {
  const auto device = open_device("cpu", {.threads = 1});
  const auto model = made(*device, small("simplex"), random_text(3, 16, false));
  start(*model);
  const Tensor output = upload(*device, random_text(200, 16, false).embeddings->values, 16);
  const Logits terms = dynamic_cast<SimplexModel&>(*model).logits(output);
  const std::vector<float> logits = read<float>(linear(terms.hidden, terms.weight, {.bias = terms.bias}));
  const std::vector<int32_t> entries =
      read<int32_t>(adjusted_estimator(*model, {.end_probability = 0.5}, 0)(output, true).entries);
  int ended = 0, held_back = 0;
  for (size_t n = 0; n < entries.size(); ++n) {
    const double end = std::exp(logits[3 * n]), first = std::exp(logits[3 * n + 1]),
                 second = std::exp(logits[3 * n + 2]);
    CHECK(entries[n] == (end > first + second ? 0 : first > second ? 1 : 2));
    if (end > std::max(first, second)) ++(entries[n] == 0 ? ended : held_back);
  }
  CHECK(std::min(ended, held_back) > 10);
}

TEST_CASE("a solver's samples ignore the batch, the threads and any watcher") {
  for (const std::string method : {"smoothie", "embedding", "simplex"}) {
    for (const bool conditional : {false, true}) {
      INFO(method << (conditional ? ", conditional" : ""));
      ModelConfig config = small(method);
      config.own.of<SmoothieConfig>().canvas_margin = 1;
      int64_t watched = 0, retried = 0;
      const auto write = [&](int batch, int threads, bool watches) {
        const auto device = open_device("cpu", {.threads = threads});
        const auto model = made(*device, config, random_text(40, 12, conditional));
        start(*model);
        // The odd tokens have no row.
        SampleRequest request{
            12, [](int64_t i) { return std::vector<Token>(2 + i % 4, static_cast<Token>(i + 1)); }, 0, 5,
            batch};
        const auto watch = [&](const Draft& draft) {
          for (const Guess& guess : draft.guesses) {
            REQUIRE((guess.token % 2 == 0 && guess.confidence >= 0 && guess.confidence <= 1));
            REQUIRE(guess.noise == 1 - draft.calls % 4 / 4.f);
            ++watched;
          }
        };
        if (watches) request.watch = watch;
        std::vector<std::vector<Token>> texts;
        SampleConfig sampling{.sampler = "hybrid"};
        sampling.own.of<SolverConfig>() = {.steps = 4, .delta = 1};
        generate(*model, sampling.resolved(config, conditional), request, [&](int64_t, const Sample& sample) {
          texts.push_back(sample.tokens);
          retried += sample.calls == 8 ? 1 : 0;
        });
        return texts;
      };
      const auto alone = write(1, 1, false);
      CHECK(alone != decltype(alone)(12));
      CHECK(write(5, 3, false) == alone);
      CHECK(write(12, 1, true) == alone);
      CHECK(watched > 0);
      CHECK((retried > 0) == conditional);
    }
  }
}

}  // namespace dlm
