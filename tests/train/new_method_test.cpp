// A whole method in one file, which the rest of the program has never heard of.
#include "eval/likelihood.h"
#include "ops/embedding/embedding.h"
#include "ops/head/head.h"
#include "ops/loss/loss.h"
#include "tests/catch.h"
#include "tests/chain.h"
#include "tests/scratch_folder.h"
#include "train/recipe/recipe.h"

namespace dlm {
namespace {

struct PairsConfig {
  int rank = 2;
};
struct PairsSampling {
  int stride = 1;  // tokens for each call
};

// Predicts each token from the one before it.
class PairsModel : public Model {
 public:
  PairsModel(Device& device, const ModelConfig& config, const TextShape& text)
      : Model(device, text),
        rank_(config.own.of<PairsConfig>().rank),
        before_(parameters_.declare("before", text.vocabulary, rank_, Group::kMatrices, {0, 0.5})),
        after_(parameters_.declare("after", text.vocabulary, rank_, Group::kMatrices, {0, 0.5})) {}

  void add_losses(Examples examples, const Step& step, const Tensor& totals) const override {
    const Tensor each = losses(examples);
    add_loss(totals, each, upload(device_, std::vector<float>(each.rows(), 1.f / step.tokens)));
  }
  std::vector<std::string> loss_terms() const override { return {"pairs"}; }
  std::vector<Likelihood> likelihoods(Examples examples, uint64_t /*seed*/) const override {
    std::vector<Likelihood> found(examples.size());
    for (size_t i = 0; i < examples.size(); ++i) {
      for (const float loss : read<float>(losses(examples.subspan(i, 1)))) found[i].reconstruction += loss;
    }
    return found;
  }
  Measure measure() const override { return Measure::kExact; }
  int64_t training_rows(const RowShape& shape) const override { return shape.target; }

  Logits logits(const std::vector<Token>& tokens) const {
    return {embedding(before_, RowIndex(device_, tokens)), after_};
  }

 private:
  Tensor losses(Examples examples) const {
    std::vector<Token> inputs, targets;
    for (const Example& example : examples) {
      const auto first = example.tokens.begin() + example.shape.prompt;
      inputs.insert(inputs.end(), first - 1, example.tokens.end() - 1);
      targets.insert(targets.end(), first, example.tokens.end());
    }
    return cross_entropy(logits(inputs), upload(device_, targets));
  }

  int rank_;
  const Tensor &before_, &after_;
};

class PairsSampler : public Sampler {
 public:
  PairsSampler(const Model& model, const SamplerSetup& setup)
      : model_(dynamic_cast<const PairsModel&>(model)),
        stride_(setup.config.own.of<PairsSampling>().stride) {}

  void advance(std::vector<Draft>& drafts) override {
    for (Draft& draft : drafts) {
      ++draft.calls;
      for (int i = 0; i < stride_; ++i)
        draft.tokens.push_back(read<Token>(choose_tokens(model_.logits({draft.tokens.back()}), {}).token)[0]);
    }
  }

 private:
  const PairsModel& model_;
  int stride_;
};

RecipeKeys keys(ModelConfig& model, SampleConfig& sample) {
  return {{"pairs.rank", &model.own.of<PairsConfig>().rank, "of the table of logits", 1, 64},
          {"sample.stride", &sample.own.of<PairsSampling>().stride, "tokens for each call", 1, 8}};
}

std::unique_ptr<Sampler> sampler(const Model& model, const SamplerSetup& setup) {
  return std::make_unique<PairsSampler>(model, setup);
}

Figures figures(const Model& model, const ModelConfig& config) {
  return figures_under({Clock::kSliding, 1, model.text()}, TrainingRows::kClean, model.text(), config.method);
}

const bool registered = add_method({
    .name = "pairs",
    .keys = keys,
    .check =
        [](const ModelConfig& model) {
          require(model.own.of<PairsConfig>().rank % 2 == 0, "pairs.rank is odd");
        },
    .model = construct<PairsModel>,
    .sampling = {.names = {"greedy"}, .make = sampler},
    .figures = figures,
});

Recipe pairs_recipe(std::vector<std::string> more = {}) {
  more.emplace_back("model.method=pairs");
  return small_recipe(more);
}

}  // namespace

TEST_CASE("a new method is stored, trained, scored and sampled") {
  const ScratchFolder folder;
  const Recipe written =
      pairs_recipe({"pairs.rank=8", "train.steps=200", "train.learning_rate=0.05", "train.precision=fp32"});
  const Recipe recipe = Recipe::load(folder.write("recipe.toml", written.to_toml()));
  const Chain chain(1);
  const Trained trained(recipe, chain);
  CHECK(trained.trainer.model().parameters().entries().front().cols == 8);
  const Perplexity result = measure_perplexity(trained.trainer.model(), Chain(2), 1000, 500, 0);
  CHECK(result.per_token.total() == Approx(Chain::kEntropy).margin(0.04));

  // The chain's most probable step is to stay.
  const Sample sample = trained.samples(1, 1, kNoToken, {"stride=2"}).front();
  CHECK(sample.tokens == std::vector(Chain::kLength, sample.tokens.front()));
  CHECK(sample.calls == Chain::kLength / 2);
}

TEST_CASE("a new method's keys are listed, checked and held to it") {
  CHECK_THAT(describe_keys(), Mentions("[pairs]\nrank = 2"));
  CHECK_THROWS_WITH(pairs_recipe({"pairs.rank=65"}), Mentions("from 1 to 64"));
  CHECK_THROWS_WITH(pairs_recipe({"pairs.rank=3"}).check(), Mentions("pairs.rank is odd"));
  CHECK_THROWS_WITH(pairs_recipe({"sample.sampler=ssd"}).sample.resolved({"pairs"}, false),
                    Mentions("does not fit the method pairs, which has greedy"));
  const Use trains{.trains = true};
  for (const char* key : {"pairs.rank", "sample.stride"}) {
    CHECK(why_idle(key, pairs_recipe(), trains).empty());
    CHECK(why_idle(key, small_recipe(), trains) == "the method is clock");
  }
  for (const char* key : {"clock.window", "sample.steps", "sample.top_k", "embeddings.table"})
    CHECK(why_idle(key, pairs_recipe(), trains) == "the method is pairs");
  CHECK(why_idle("pairs.rank", pairs_recipe(), {.writes_texts = true}) == "only training reads it");
}

TEST_CASE("an unknown method is an error, and so is a record that is incomplete or a second of its name") {
  const auto device = open_device("cpu", {1});
  CHECK_THROWS_WITH(make_model(*device, {"gan"}, {5, 9}), Mentions("no method is called gan"));
  CHECK_THROWS_WITH(SampleConfig().resolved({"gan"}, false), Mentions("no method is called gan"));
  CHECK_THROWS_WITH(add_method({.name = "gan"}), Mentions("needs a model"));
  CHECK_THROWS_WITH(add_method(method_named("pairs")), Mentions("two methods are called pairs"));
}

}  // namespace dlm
