#include "engine/tape.h"
#include "models/additions/guess_loss.h"
#include "ops/loss/loss.h"
#include "ops/matmul/packed.h"
#include "tests/catch.h"
#include "tests/chain.h"

namespace dlm {
namespace {

std::unique_ptr<Model> small_model(Device& device, const std::vector<std::string>& settings,
                                   int context = 9) {
  return make_model(device, small_recipe(settings).model, {Chain::kVocabulary, context});
}

const Transformer& network_of(const Model& model) {
  return dynamic_cast<const DecoderModel&>(model).network();
}

// The last clean row's output.
std::vector<float> read_text(const Model& model, Segment segment, KvCache* cache = nullptr) {
  segment.predictions = 1;
  const Transformer& network = network_of(model);
  Parcel parcel(model.device());
  const Batch batch = network.batch_of(parcel, {}, std::span(&segment, 1), cache);
  parcel.send();
  REQUIRE(batch.angles.rows() >= segment.cached + segment.rows());
  return read<float>(network(network.embed(batch), {}, batch, {.cache = cache}));
}

}  // namespace

TEST_CASE("a long context costs no memory until it is written") {
  const auto peak = [](int context) {
    const auto device = open_device("cpu", {1});
    const Recipe recipe = small_recipe({"sample.max_tokens=2"});
    const auto model = small_model(*device, {}, context);
    model->parameters().allocate_frozen(*device, DType::kF32);
    model->parameters().initialise(0);
    const auto prompt = [](int64_t) { return std::vector<Token>{4}; };
    generate(*model, recipe.sample.resolved(recipe.model, false), {32, prompt, kNoToken},
             [](int64_t, const Sample& sample) { CHECK(sample.tokens.size() == 2); });
    return device->arena().peak();
  };
  CHECK(peak(131072) == peak(2048));
}

TEST_CASE("a cache that grows keeps every slot's keys") {
  constexpr int kLength = 1400, kPiece = 50;
  const auto device = open_device("cpu", {1});
  const auto model = small_model(*device, {}, 131072);
  model->parameters().allocate_frozen(*device, DType::kF32);
  model->parameters().initialise(0);
  std::vector<Token> text(kLength);
  for (int i = 0; i < kLength; ++i) text[i] = i * i / 7 % 4;
  const auto part = [&](int first, int count) { return std::span(text).subspan(first, count); };

  KvCache cache{3};
  read_text(*model, {.clean = part(0, 9), .slot = 2}, &cache);
  std::vector<float> last;
  for (int first = 0; first < kLength; first += kPiece)
    last = read_text(*model, {.clean = part(first, kPiece), .cached = first, .slot = 1}, &cache);
  CHECK(cache.slot_size < 1.3 * kLength);
  const std::vector<float> whole = read_text(*model, {.clean = text}),
                           start = read_text(*model, {.clean = part(0, 10)}),
                           resumed = read_text(*model, {.clean = part(9, 1), .cached = 9, .slot = 2}, &cache);
  for (size_t i = 0; i < whole.size(); ++i) {
    CHECK(last[i] == Approx(whole[i]).margin(1e-5));
    CHECK(resumed[i] == Approx(start[i]).margin(1e-5));
  }
}

TEST_CASE("a frozen model holds its matrices once, and gives the same bits") {
  const auto run = [](const std::function<void(Parameters&, Device&)>& allocate) {
    const auto device = open_device("cpu", {1});
    const auto model = small_model(*device, {"model.width=128"});
    allocate(model->parameters(), *device);
    model->parameters().initialise(0);
    const double bytes = static_cast<double>(device->arena().in_use()) / model->parameters().count();
    return std::pair(bytes, read_text(*model, {.clean = std::vector<Token>{4, 1, 2}}));
  };
  const auto trainable =
      run([](Parameters& own, Device& device) { own.allocate(device, DType::kBf16, false); });
  CHECK(trainable.first > 6);
  for (const Parameters::Pack pack : {Parameters::Pack(), packed}) {
    const auto frozen =
        run([=](Parameters& own, Device& device) { own.allocate_frozen(device, DType::kBf16, pack); });
    CHECK(frozen.first < 2.2);
    CHECK(frozen.second == trainable.second);
  }
  CHECK(run([](Parameters& own, Device& device) {
          own.allocate_frozen(device, DType::kF32, quantised);
        }).first < 1.3);
}

TEST_CASE("the guess loss gives the schedule no gradient, and the bound still does") {
  const Chain chain(1);
  const Trained trained(small_recipe({"clock.kind=block", "train.precision=fp32"}), chain);
  const auto gradients = [&](int weight) {
    const auto model =
        small_model(*trained.device, {"clock.kind=block", concat("clock.guess_weight=", weight)});
    Parameters& parameters = model->parameters();
    parameters.allocate(*trained.device, DType::kF32, true);
    write<float>(parameters.values(), read<float>(trained.trainer.model().parameters().values()));
    constexpr int kExamples = 100;
    std::vector<NumberedExample> examples;
    examples.reserve(kExamples);
    for (int32_t i = 0; i < kExamples; ++i) examples.push_back({chain.at(i), i});
    Tape tape;
    model->add_losses(examples, {0, 0, kExamples, kExamples * Chain::kLength}, zeros(*trained.device, 1, 5));
    tape.backward();
    const auto of = [&](Group group) {
      return read<float>(
          parameters.gradients().col_range(parameters.span(group).first, parameters.span(group).count));
    };
    return std::pair(of(Group::kSchedule), of(Group::kTable));
  };
  const auto none = gradients(0), light = gradients(1), heavy = gradients(16);
  CHECK(light.first == heavy.first);
  CHECK(light.second != heavy.second);
  CHECK((heavy.first[0] != 0 && heavy.first[1] != 0));
  CHECK(std::equal(none.first.begin() + 2, none.first.end(), heavy.first.begin() + 2));  // the curve's shape
}

TEST_CASE("a latent beside shown tokens keeps its own noise level, and a mask has none") {
  const std::unique_ptr<Device> cpu = open_device("cpu");
  const std::vector<Token> clean{1}, shown{kNoToken, 2, kNoToken};
  for (const bool has_levels : {true, false}) {
    const Segment segment{
        .clean = clean, .noisy = 3, .noisy_start = 1, .shown = shown, .has_levels = has_levels};
    Parcel parcel(*cpu);
    const Batch batch(parcel, {1, 4}, {&segment, 1}, 0, {});
    parcel.send();
    CHECK(read<int32_t>(batch.all_rows.condition) ==
          (has_levels ? std::vector{0, 1, 0, 2} : std::vector{0, 0, 0, 0}));
  }
}

TEST_CASE(
    "scattering shows a wide window's true tokens, and leaves a narrow one or a learning schedule alone") {
  const Chain chain(1);
  const TextShape text{Chain::kVocabulary, 9};
  const auto scattered = [&](const NumberedExample& example, Clock::Kind kind, int window, bool learns) {
    Noised row{&example, 0, std::vector<float>(Chain::kLength, 0.5f)};
    scatter(row, Clock(kind, window, text), {.trains_schedule = learns});
    return row;
  };
  constexpr int kExamples = 1000;
  double shown = 0, finished = 0;
  for (int32_t n = 0; n < kExamples; ++n) {
    const NumberedExample example{chain.at(n), n};
    const std::vector<float> own(Chain::kLength, 0.5f);
    REQUIRE(scattered(example, Clock::kSliding, 4, false).times == own);
    REQUIRE(scattered(example, Clock::kBlock, 4, true).times == own);
    const Noised block = scattered(example, Clock::kBlock, 4, false);
    REQUIRE((block.shown.empty() && block.size() == Chain::kLength));
    finished += std::ranges::count(block.times, 0.f);

    const Noised wide = scattered(example, Clock::kSliding, 16, false);
    int latent = 0;
    for (int i = 0; i < std::ssize(wide.shown); ++i)
      REQUIRE(
          (wide.shown[i] == kNoToken ? wide.place(latent++) == i : wide.shown[i] == example.tokens[1 + i]));
    REQUIRE(wide.size() == (wide.shown.empty() ? Chain::kLength : latent));
    shown += Chain::kLength - wide.size();
  }
  // The last row always stays a latent.
  CHECK(std::abs(finished / (kExamples * (Chain::kLength - 1)) - 0.25) < 0.02);
  CHECK(std::abs(shown / (kExamples * (Chain::kLength - 1)) - 0.75 / 2) < 0.04);
}

TEST_CASE("with train.ema = 0 the weights are their own average, and take no second buffer") {
  const Chain chain(1);
  const std::string muon = GENERATE("train.muon=0", "train.muon=2");
  const Trained plain(small_recipe({muon, "train.ema=0", "train.steps=3"}), chain),
      averaged(small_recipe({muon, "train.steps=3"}), chain);
  const Tensor& weights = averaged.trainer.model().parameters().values();
  CHECK(read<float>(plain.trainer.optimizer().average()) == read<float>(weights));
  CHECK(averaged.device->arena().in_use() - plain.device->arena().in_use() == weights.view().bytes());
}

TEST_CASE("a gradient that is forgotten starts at zero, whatever its memory holds") {
  const auto device = open_device("cpu", {1});
  Parameters parameters;
  const Tensor& used = parameters.declare("used", 1, 3, Group::kMatrices, {1});
  parameters.declare("unused", 2, 3, Group::kMatrices, {1});
  parameters.declare("bias", 1, 3, Group::kVectors, {});
  parameters.allocate(*device, DType::kF32, true);
  const Tensor& flat = parameters.gradients();
  write<float>(flat, std::vector<float>(flat.size(), NAN));

  parameters.forget_gradients();
  for (int use = 0; use < 2; ++use) {
    Tape tape;
    add_loss(zeros(*device, 1, 1), linear(upload(*device, std::vector{1.f, 2.f, 3.f}, 3), used),
             upload(*device, std::vector{1.f}));
    tape.backward();
  }
  parameters.settle_gradients({0, flat.size()});
  std::vector<float> expected{2, 4, 6};
  expected.resize(flat.size());
  CHECK(read<float>(flat) == expected);
}

}  // namespace dlm
