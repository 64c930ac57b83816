#include <map>
#include <set>

#include "models/baselines/masked.h"
#include "sample/commit_rules.h"
#include "sample/lookup.h"
#include "sample/windows.h"
#include "tests/catch.h"
#include "tests/chain.h"

namespace dlm {
namespace {

using Settings = std::vector<std::string>;

const Chain kChain(1);

auto texts_and_calls(const std::vector<Sample>& samples, bool with_calls = true) {
  std::vector<std::pair<std::vector<Token>, int>> list;
  list.reserve(samples.size());
  for (const Sample& sample : samples) list.emplace_back(sample.tokens, with_calls ? sample.calls : 0);
  return list;
}

// The estimates of a Clock model's latents, which are the same numbers for a position in any layout.
std::vector<float> estimates(const ClockModel& model, const Segment& segment, KvCache* cache = nullptr) {
  Device& device = model.device();
  const int width = model.config().latent;
  std::vector<float> z, gamma;
  for (int position = segment.noisy_start; position < segment.noisy_start + segment.noisy; ++position) {
    gamma.push_back(static_cast<float>(position % 4));
    for (int d = 0; d < width; ++d) z.push_back(std::sin(static_cast<float>(7 * position + d)));
  }
  Parcel parcel(device);
  const Batch batch = model.network().batch_of(parcel, model.mask_rule(), std::span(&segment, 1), cache);
  parcel.send();
  const ClockModel::Latents latents{upload(device, z, width), upload(device, gamma),
                                    upload(device, z, width)};
  return read<float>(
      choose_tokens(model.denoise(batch, latents, model.table(), {.cache = cache}, 1).logits, {}).estimate);
}

}  // namespace

TEST_CASE("the three clocks are one formula") {
  const TextShape text{4, 64};
  const Clock sliding(Clock::kSliding, 4, text), block(Clock::kBlock, 4, text), full(Clock::kFull, 4, text);
  // Token 2 of 8 completes at t = φ/r, and the window then holds u = 0, 1/S, …, (S - 1)/S.
  for (int j = 0; j <= 4; ++j) CHECK(sliding.time(2 + j, 8, 1.25 / 2.75) == Approx(j / 4.0).margin(1e-12));
  for (int token = 0; token < 8; ++token) {
    CHECK(block.time(token, 8, 0.6) == Approx(token < 4 ? 0.2 : 1));
    CHECK(full.time(token, 8, 0.6) == Approx(0.6));
  }
}

TEST_CASE("no latent sees a clean token of its own or a later group, and the cache changes nothing") {
  const std::string kind = GENERATE("sliding", "block", "full");
  const int joint = GENERATE(0, 1), prompt = GENERATE(1, 3);
  CAPTURE(kind, joint, prompt);
  const Trained trained(
      small_recipe({"clock.kind=" + kind, concat("clock.joint_weight=", joint), "data.context=16",
                    "model.condition=8", "train.steps=4", "train.warmup=0", "train.precision=fp32"}),
      kChain);
  const auto& model = dynamic_cast<const ClockModel&>(trained.trainer.model());
  const int shift = kind == "sliding" ? 1 : 0, size = model.clock().window(), noisy = 11,
            width = model.config().latent;
  std::vector<Token> tokens(prompt + noisy, 1);
  const Segment row{.clean = tokens, .noisy = noisy, .noisy_start = prompt, .shift = shift};
  const std::vector<float> before = estimates(model, row);
  const auto group_start = [&](int i) { return std::max(0, (i + shift) / size * size - shift); };

  for (int changed = 0; changed < prompt + noisy; ++changed) {
    tokens[changed] = 2;
    const std::vector<float> after = estimates(model, row);
    tokens[changed] = 1;
    for (int i = 0; i < noisy; ++i) {
      const bool is_same = std::equal(&after[i * width], &after[i * width] + width, &before[i * width]);
      CHECK(is_same == (changed >= prompt + group_start(i)));
    }
  }

  KvCache cache;
  for (int first = 0, cached = 0; first < noisy;) {
    const int end = std::min(noisy, group_start(first + size));
    const std::vector<float> fused =
        estimates(model,
                  {.clean = std::span(tokens).subspan(cached, prompt + first - cached),
                   .noisy = (end > first ? end : noisy) - first,
                   .noisy_start = prompt + first,
                   .cached = cached},
                  &cache);
    for (size_t j = 0; j < fused.size(); ++j)
      CHECK(fused[j] == Approx(before[first * width + j]).margin(1e-5));
    cached = prompt + first;
    first += static_cast<int>(fused.size()) / width;
  }
}

TEST_CASE("each clock takes the calls that its formula says") {
  const std::string kind = GENERATE("sliding", "block", "full");
  const Trained trained(small_recipe({"clock.kind=" + kind, "train.steps=1"}), kChain);
  for (const int updates : {1, 2, 4, 6, 16}) {
    for (const Sample& sample : trained.samples(3, 3, kNoToken, {concat("updates=", updates)})) {
      const int64_t length = std::ssize(sample.tokens);
      CHECK(sample.calls == (kind == "sliding" ? (length + 3) * updates / 4
                             : kind == "block" ? ceil_div(length, 4) * updates
                                               : updates + 1));
    }
  }
}

TEST_CASE("a masked sampler reveals from one token a call to a whole block") {
  const Trained trained(small_recipe({"model.method=bd3lm", "masked.block=4", "train.steps=1"}), kChain);
  const auto calls = [&](const Settings& settings) {
    return trained.samples(1, 1, kNoToken, settings)[0].calls;
  };
  CHECK(calls({"sampler=first-hitting"}) == 8);
  CHECK(calls({"sampler=confidence", "threshold=1"}) == 8);
  CHECK(calls({"sampler=confidence", "threshold=0"}) == 2);
  CHECK(calls({"sampler=ancestral", "updates=1"}) == 2);
}

TEST_CASE("one block is as long as the longest target, and so is a sample") {
  const std::string setting = GENERATE("model.method=mdlm", "clock.kind=full");
  const Recipe recipe = small_recipe({setting});
  const auto device = open_device("cpu", {1});
  const auto model = make_model(*device, recipe.model, {.vocabulary = 5, .context = 30, .target_length = 5});
  model->parameters().allocate(*device, DType::kF32, false);
  model->parameters().initialise(0);
  generate(*model, recipe.sample.resolved(recipe.model, false),
           {1, [](int64_t) { return std::vector<Token>{4}; }, kNoToken},
           [](int64_t, const Sample& sample) { CHECK((sample.tokens.size() == 6 && !sample.ended)); });
}

TEST_CASE("confidence commits the longest eligible prefix") {
  const std::vector<float> top{0.98f, 0.96f, 0.70f, 0.99f}, certain{1, 1, 1, 1};
  const std::vector<int> young{3, 2, 1, 0}, old{4, 4, 4, 1};
  CHECK(commit_confident({top, young, 4, 0.95}) == 2);
  CHECK(commit_confident({top, old, 4, 0.95}) == 4);
  CHECK(commit_confident({certain, old, 4, 1}) == 3);
}

TEST_CASE("confidence is the standard sampler at η = 1, and takes a window a call at 0") {
  const std::string kind = GENERATE("sliding", "block");
  const Trained trained(small_recipe({"clock.kind=" + kind, "train.steps=2"}), kChain);
  CHECK(texts_and_calls(trained.samples(6, 6, 0, {"sampler=confidence", "threshold=1"})) ==
        texts_and_calls(trained.samples(6, 6, 0)));
  CHECK(trained.samples(1, 1, kNoToken, {"sampler=confidence", "threshold=0"})[0].calls == 2);
}

TEST_CASE("self-speculative decoding writes what autoregressive decoding does, in no more calls") {
  const std::string variant =
      GENERATE("model.condition=16", "model.network=qwen3", "clock.kind=block", "train.precision=bf16");
  const Trained trained(small_recipe({variant, "data.context=24"}), kChain);
  for (Settings settings :
       {Settings{"temperature=0"}, Settings{"temperature=1"},
        Settings{"top_k=3", "top_p=0.9", "repetition_penalty=1.5", "min_tokens=4", "length_penalty=1.2"}}) {
    CAPTURE(variant, settings);
    settings.emplace_back("sampler=ar");
    const std::vector<Sample> plain = trained.samples(12, 5, 0, settings);
    settings.back() = "sampler=ssd";
    for (const auto& [lookup, batch] :
         {std::pair("lookup=false", 7), {"lookup=true", 7}, {"lookup=true", 1}}) {
      settings.emplace_back(lookup);
      const std::vector<Sample> drafted = trained.samples(12, batch, 0, settings);
      CHECK(texts_and_calls(drafted, false) == texts_and_calls(plain, false));
      for (size_t i = 0; i < plain.size(); ++i) CHECK(drafted[i].calls <= plain[i].calls);
    }
  }
}

TEST_CASE("once its guesses hold, each call of self-speculative decoding commits a whole window") {
  struct Counting : Corpus {
    int64_t size() const override { return 1 << 20; }
    RowShape shape(int64_t /*row*/) const override { return {1, 17}; }
    Example at(int64_t row) const override {
      Example example{shape(row), {4}};
      for (int i = 0; i < example.shape.target; ++i) example.tokens.push_back(i % 3);
      return example;
    }
  } const counting;
  const std::string variant = GENERATE("model.shifted=false", "model.shifted=true");
  const Trained trained(small_recipe({variant, "data.context=18", "clock.guess_weight=1", "train.batch=8",
                                      "train.steps=200", "train.learning_rate=5e-3"}),
                        counting);
  const Sample sample = trained.samples(1, 1, kNoToken, {"sampler=ssd", "temperature=0"})[0];
  const std::vector<Token> text = counting.at(0).tokens;
  CHECK(sample.tokens == std::vector<Token>(text.begin() + 1, text.end()));
  CHECK(sample.calls == 1 + 16 / 4);
  const Sample looked_up =
      trained.samples(1, 1, kNoToken, {"sampler=ssd", "temperature=0", "lookup=true"})[0];
  CHECK(looked_up.tokens == sample.tokens);
  CHECK(looked_up.calls < sample.calls);
}

TEST_CASE("lookup takes the longest match, steps over a replaced token, and learns how far to trust either") {
  Lookup lookup;
  const auto guess = [&](const std::vector<Token>& text) { return lookup.guess(text); };
  CHECK(guess({1, 2, 3, 9, 2, 4, 1, 2}).token == 3);
  CHECK(guess({1, 2, 3, 1, 4, 1}).token == 4);
  CHECK(guess({1, 2, 3, 9, 1, 7}).token == 3);
  CHECK(guess({1, 2, 3}).confidence == 0);
  const float before = guess({5, 6, 5}).confidence;
  CHECK(lookup.learn(std::vector<Token>{1, 2, 1, 2}));
  CHECK(guess({5, 6, 5}).confidence > before);
  for (int miss = 0; miss < 3; ++miss) CHECK(!lookup.learn(std::vector<Token>{1, 2, 1, 3}));
  CHECK(guess({5, 6, 5}).confidence < before);
}

TEST_CASE("the soft input of latents that have not moved is the one that they get beside others") {
  const Trained trained(small_recipe({"clock.soft_input=true", "model.shifted=true"}), kChain);
  const auto third_texts_guesses = [&](int batch) {
    Recipe recipe = trained.recipe;
    recipe.set("sample.temperature=0");
    std::map<int64_t, std::vector<float>> confidences;
    // The texts differ in length, so in a batch the third starts while the first is under way.
    SampleRequest request{3, [](int64_t i) { return std::vector<Token>(i == 1 ? 8 : 1, 4); }, kNoToken, 1,
                          batch};
    request.watch = [&](const Draft& draft) {
      for (const Guess& guess : draft.guesses) confidences[draft.place].push_back(guess.confidence);
    };
    generate(trained.trainer.model(), recipe.sample.resolved(recipe.model, false), request,
             [](int64_t, const Sample&) {});
    return confidences.at(2);
  };
  CHECK(third_texts_guesses(1) == third_texts_guesses(2));
}

TEST_CASE("a sample depends on neither the batch size nor its neighbours") {
  const std::string variant = GENERATE("model.condition=16", "clock.kind=block", "clock.kind=full",
                                       "model.method=bd3lm", "model.method=setdlm");
  const Trained trained(small_recipe({variant, "masked.block=3", "sample.threshold=0.5", "sample.updates=5"}),
                        kChain);
  for (const std::string& sampler : trained.recipe.method().sampling.names) {
    CAPTURE(variant, sampler);
    const auto alone = texts_and_calls(trained.samples(16, 1, 0, {"sampler=" + sampler}));
    CHECK(alone == texts_and_calls(trained.samples(16, 7, 0, {"sampler=" + sampler})));
    CHECK(std::set(alone.begin(), alone.end()).size() > 4);
  }
}

TEST_CASE("a kept cache spares the tokens that it holds, and changes no number") {
  const std::string variant = GENERATE("model.condition=16", "clock.kind=block", "model.shifted=true");
  const Trained trained(small_recipe({variant, "clock.joint_weight=1", "data.context=24",
                                      "sample.max_tokens=4", "sample.temperature=0"}),
                        kChain);
  const auto confidences = [&](const std::vector<Token>& prompt, KeptCache* kept) {
    std::vector<float> seen;
    const auto watch = [&](const Draft& draft) {
      for (const Guess& guess : draft.guesses) seen.push_back(guess.confidence);
    };
    generate(trained.trainer.model(), trained.recipe.sample.resolved(trained.recipe.model, false),
             {.count = 1,
              .prompt = [&](int64_t) { return prompt; },
              .ends = kNoToken,
              .watch = watch,
              .kept = kept},
             [](int64_t, const Sample&) {});
    return seen;
  };
  const std::vector<Token> longer{4, 1, 2, 3, 3, 1, 0, 2}, other{4, 2, 2, 1, 3, 1, 0, 2};
  KeptCache kept;
  confidences({4, 1, 2, 3}, &kept);
  CHECK(confidences(other, &kept) == confidences(other, nullptr));
  CHECK(confidences(longer, &kept) == confidences(longer, nullptr));
  // Told that it holds the other prompt, it reads only the last token of that.
  kept.tokens = other;
  CHECK(confidences(other, &kept)[0] == confidences(longer, nullptr)[0]);
  CHECK(confidences(other, nullptr)[0] != confidences(longer, nullptr)[0]);
}

TEST_CASE("filters and penalties do what they say") {
  const Trained trained(small_recipe({"sample.sampler=ar", "train.steps=60", "train.learning_rate=0.01",
                                      "clock.guess_weight=0", "clock.joint_weight=2", "clock.gamma1=4.5"}),
                        kChain);
  const auto texts = [&](const Settings& settings, Token end) {
    return texts_and_calls(trained.samples(30, 30, end, settings));
  };
  const auto greedy = texts({"temperature=0"}, kNoToken);
  CHECK(texts({"top_k=1"}, kNoToken) == greedy);
  CHECK(texts({"top_p=0.01"}, kNoToken) == greedy);
  CHECK(texts({"top_k=5"}, kNoToken) == texts({}, kNoToken));
  // The chain's likeliest next token is its last, until that is penalised.
  CHECK(greedy[0].first[0] == greedy[0].first[1]);
  const std::vector<Token> varied = texts({"temperature=0", "repetition_penalty=100"}, kNoToken)[0].first;
  CHECK(varied[0] != varied[1]);
  for (const char* sampler : {"sampler=ar", "sampler=standard"}) {
    for (const auto& [text, calls] : texts({sampler, "min_tokens=5"}, 0)) CHECK(text.size() >= 5);
  }
  for (const auto& [text, calls] : texts({"length_penalty=100", "length_penalty_start=2"}, 0))
    CHECK(text.size() <= 4);
}

TEST_CASE("a posterior step takes the process's marginal at t to its marginal at s") {
  const auto sigma2 = [](double gamma) { return 1 / (1 + std::exp(-gamma)); };
  const PosteriorStep step(1.5, -2, 1);
  CHECK(step.keep * std::sqrt(sigma2(-1.5)) + step.towards == Approx(std::sqrt(sigma2(2))));
  CHECK(step.keep * step.keep * sigma2(1.5) + step.spread * step.spread == Approx(sigma2(-2)));
}

TEST_CASE("latents that start together are committed no faster than by the standard sampler") {
  const Trained trained(small_recipe({"train.steps=1"}), kChain);
  const Settings never_sure{"sampler=confidence", "threshold=0.999999", "stagger=false", "updates=4"};
  for (const Sample& sample : trained.samples(3, 3, kNoToken, never_sure))
    CHECK(sample.calls >= std::ssize(sample.tokens) + 3);
}

}  // namespace dlm
