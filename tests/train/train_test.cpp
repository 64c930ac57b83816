#include <numeric>

#include "eval/likelihood.h"
#include "models/clock/clock.h"
#include "tests/catch.h"
#include "tests/chain.h"
#include "tests/cpu_levels.h"
#include "tests/scratch_folder.h"
#include "train/run/loop.h"
#include "train/run/plan.h"
#include "train/step/trainer.h"

namespace dlm {

TEST_CASE("a model of a known chain comes near its entropy, and never below") {
  const std::string method = GENERATE("clock", "ar", "bd3lm");
  const Chain chain(1);
  const Trained trained(small_recipe({"model.method=" + method, "model.dropout=0", "train.steps=250",
                                      "masked.block=4", "train.learning_rate=0.01"}),
                        chain);
  const Perplexity result = measure_perplexity(*trained.trainer.averaged_model(), Chain(2), 3000, 500, 0);
  CHECK(result.per_token.total() > Chain::kEntropy - 4 * result.standard_error);
  CHECK(result.per_token.total() < Chain::kEntropy + (method == "ar" ? 0.04 : 0.12));
}

TEST_CASE("no bit of training depends on the thread count") {
  const std::string precision = GENERATE("fp32", "bf16");
  const Chain chain(1, true);
  const Recipe recipe = small_recipe({"train.precision=" + precision, "model.condition=16", "model.width=64",
                                      "train.batch=100", "train.micro_batch=64", "train.steps=2"});
  for (const std::string& level : cpu_levels()) {
    INFO(level);
    const auto weights = [&](int threads) {
      return read<float>(Trained(recipe, chain, level, threads).trainer.model().parameters().values());
    };
    CHECK((weights(1) == weights(3)));
  }
}

TEST_CASE("micro-batches add up to the whole batch") {
  const Chain chain(1, true);
  const auto gradient = [&](const char* split) {
    const Trained trained(small_recipe({"train.precision=fp32", "train.steps=1", "train.beta1=0", split}),
                          chain);
    return read<float>(trained.trainer.optimizer().first());
  };
  const std::vector<float> whole = gradient("train.micro_batch=0"), pieces = gradient("train.micro_batch=5");
  double difference = 0, norm = 0;
  for (size_t i = 0; i < whole.size(); ++i) {
    difference += std::pow(whole[i] - pieces[i], 2);
    norm += std::pow(whole[i], 2);
  }
  CHECK(std::sqrt(difference / norm) < 1e-5);
}

TEST_CASE("the planned memory is all that a run asks for") {
  const Recipe recipe = small_recipe({"model.condition=16", "train.micro_batch=20"});
  const Dataset dataset{Tokenizer::train({}, 259), std::make_shared<Chain>(1, true)};
  const MemoryPlan plan = plan_memory(recipe, dataset, {"cpu", 2});
  const auto device = open_device("cpu", {2});
  device->arena().reserve(plan.reserve_bytes());
  Trainer trainer(*device, recipe, recipe.text_shape(dataset.tokenizer, dataset.embeddings), *dataset.train);
  for (int step = 0; step < recipe.train.steps; ++step) trainer.step(step);
  CHECK(device->arena().system_requests() == 1);
  CHECK(device->arena().peak() == Approx(plan.peak_bytes).epsilon(0.03));
  CHECK(device->arena().in_use() == plan.state_bytes);
}

TEST_CASE("the schedule's ends cannot run away") {
  const Chain chain(1);
  const Trained trained(
      small_recipe({"train.steps=1", "train.warmup=0", "train.schedule_learning_rate=1000"}), chain);
  const ScheduleCurve curve = dynamic_cast<const ClockModel&>(trained.trainer.model()).curve();
  CHECK(std::abs(curve.at(0).gamma) == Approx(16));
  CHECK(std::abs(curve.at(1).gamma) == Approx(16));
}

TEST_CASE("the schedule's shape descends the mean squared loss, and each row draws time to its own level") {
  constexpr int kRows = 2000;
  const float ends[] = {-3, 6};
  using Shape = std::vector<float>;
  Shape shape(ScheduleCurve::kShapeCount);
  for (size_t i = 0; i < shape.size(); ++i) shape[i] = 1 + std::sin(static_cast<float>(i * i));
  // Mistakes happen only near γ = 1.
  const auto error = [](double gamma) { return std::exp(-2 * std::pow(gamma - 1, 2)); };
  const auto gradient = [&](int first, int end) {
    const ScheduleCurve curve(ends, shape.data());
    ScheduleCurve::Sums sums;
    for (int n = first; n < end; ++n) {
      const ScheduleCurve::Point point = curve.at((n + 0.5) / kRows);
      const auto loss = static_cast<float>(-point.snr_slope * error(point.gamma));
      curve.add_row((n + 0.5) / kRows, 0, -error(point.gamma), &loss, sums);
    }
    curve.finish(sums);
    return std::vector(sums.gradient + 2, std::end(sums.gradient));
  };
  const auto squares = [&](const Shape& moved) {
    const ScheduleCurve curve(ends, moved.data());
    double sum = 0;
    for (int n = 0; n < kRows; ++n) {
      const ScheduleCurve::Point point = curve.at((n + 0.5) / kRows);
      sum += std::pow(point.snr_slope * error(point.gamma), 2);
    }
    return sum;
  };
  for (const int i : {3, 7, 20, 25, 38, 41}) {
    Shape up = shape, down = shape;
    up[i] += 1.f / 128;
    down[i] -= 1.f / 128;
    CHECK(gradient(0, kRows)[i] == Approx((squares(up) - squares(down)) * 64).epsilon(1e-3).margin(1e-2));
  }

  // So no clipping of rows can make the schedule flee from its mistakes.
  for (const int n : {600, 900, 1200}) {
    const std::vector<double> own = gradient(n, n + 1);
    const double norm = std::sqrt(std::inner_product(own.begin(), own.end(), own.begin(), 0.0));
    Shape moved = shape;
    for (size_t i = 0; i < own.size(); ++i) moved[i] -= static_cast<float>(0.01 * own[i] / norm);
    const ScheduleCurve::Point before = ScheduleCurve(ends, shape.data()).at((n + 0.5) / kRows);
    const ScheduleCurve after(ends, moved.data());
    double u = (n + 0.5) / kRows;
    for (int newton = 0; newton < 4; ++newton) u -= (after.at(u).g - before.g) / after.at(u).g_slope;
    CHECK(after.at(u).g_slope < before.g_slope);
  }
}

TEST_CASE("a loss that is not finite names its step") {
  const Chain chain(1);
  Trained trained(small_recipe({"train.steps=2"}), chain);
  Parameters& parameters = trained.trainer.model().parameters();
  parameters.set(parameters.entries().front(), std::vector<float>(Chain::kVocabulary * 32, NAN));
  trained.trainer.step(2);
  CHECK_THROWS_WITH(trained.trainer.collect(), Mentions("step 3: the loss is not finite"));
}

TEST_CASE("the first op that overflows is named, and none in a sound step") {
  const Chain chain(1, true);
  Trained trained(small_recipe({"train.steps=1", "model.condition=16", "train.micro_batch=16"}), chain);
  CHECK(first_non_finite_op(trained.trainer, 1).empty());
  Parameters& parameters = trained.trainer.model().parameters();
  for (const Parameters::Entry& entry : parameters.entries()) {
    if (entry.name != "blocks.1.qkv.weight") continue;
    std::vector<float> huge(entry.rows * entry.cols);
    for (size_t i = 0; i < huge.size(); i += 2) huge[i] = 3e38f;
    parameters.set(entry, huge);
  }
  CHECK(first_non_finite_op(trained.trainer, 2) == "matmul");
}

TEST_CASE("the head and each block are complete, last first, while the backward pass goes on") {
  const Chain chain(1);
  Trained trained(small_recipe({"train.steps=2", "model.tied=false", "train.micro_batch=0"}), chain);
  Parameters& parameters = trained.trainer.model().parameters();
  const auto gradient = [&](Parameters::Span span) {
    return read<float>(parameters.gradients().col_range(span.first, span.count));
  };
  std::vector<std::pair<Parameters::Span, std::vector<float>>> heard;
  parameters.on_gradient_complete([&](Parameters::Span span) { heard.emplace_back(span, gradient(span)); });
  trained.trainer.step(2);
  REQUIRE(heard.size() == 3);
  CHECK(heard[2].first.first + heard[2].first.count == heard[1].first.first);
  for (const auto& [span, early] : heard) CHECK((early == gradient(span)));
}

TEST_CASE("the learning rate rises, holds and falls") {
  const TrainConfig config{.steps = 100, .warmup = 10, .decay_share = 0.4};
  for (const auto& [step, factor] : {std::pair{0, 0.1}, {9, 1}, {60, 1}, {80, 0.5}, {99, 0.025}, {500, 0}}) {
    CHECK(learning_rate_factor(config, step) == Approx(factor));
  }
}

TEST_CASE("a recipe survives being written and read") {
  const ScratchFolder folder;
  for (const BuiltInRecipe& built_in : built_in_recipes()) {
    Recipe recipe = Recipe::load(built_in.name);
    recipe.check();
    recipe.data.files = {"a \"b\"\\\n\x01 é.txt", "c"};
    recipe.train.seed = INT64_MAX;
    recipe.train.learning_rate = 0.1 + 0.2;
    const Recipe again = Recipe::load(folder.write("recipe.toml", recipe.to_toml()));
    CHECK(again.to_toml() == recipe.to_toml());
    CHECK(again.data.files == recipe.data.files);
    CHECK(again.train.learning_rate == recipe.train.learning_rate);
  }
  CHECK(Recipe::load(folder.write("keys.toml", describe_keys())).to_toml() == Recipe().to_toml());
}

TEST_CASE("a bad recipe is refused with its line and cause") {
  const ScratchFolder folder;
  const auto load = [&](const char* text) { return Recipe::load(folder.write("r.toml", text)); };
  CHECK_THROWS_WITH(load("[model]\n\nwidht = 3"),
                    Mentions("r.toml:3: unknown key model.widht; the nearest is model.width"));
  CHECK_THROWS_WITH(load("[train]\ndropout = 0.1"), Mentions("the nearest is model.dropout"));
  CHECK_THROWS_WITH(load("[model]\nlayers = 2.5"), Mentions("r.toml:2: model.layers must be a whole number"));
  CHECK_THROWS_WITH(load("[model]\ndropout = nan"), Mentions("model.dropout must be a number from 0"));
  CHECK_THROWS_WITH(load("[model]\nmethod = 'gan'"), Mentions("one of ar, bd3lm, clock"));
  CHECK_THROWS_WITH(load("[model\n"), Mentions("r.toml:1: "));
  CHECK_THROWS_WITH(load("format = 2"), Mentions("format 1"));
  CHECK_THROWS_WITH(load("[model]\nheads = 7").check(), Mentions("model.heads must divide"));
  CHECK(load("\xEF\xBB\xBF"
             "base = 'ar-tiny'\r\n[train]\r\nsteps = 1e3\r\n")
            .train.steps == 1000);
}

}  // namespace dlm
