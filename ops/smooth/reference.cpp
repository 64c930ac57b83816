#include "engine/reference.h"

#include <algorithm>

#include "ops/check/cases.h"
#include "ops/smooth/smooth.h"

namespace dlm {
namespace {

void half_norms(Reference&, const HalfNorms& op) {
  begin_sums({op.y});
  for (int64_t n = 0; n < op.x.rows; ++n) {
    for (int64_t c = 0; c < op.x.cols; ++c) add_to(op.y, n, 0, at(op.x, n, c) * at(op.x, n, c) / 2);
  }
}

void pack_table(Reference&, const PackTable&) {}

double clean_score(const Smooth& op, int64_t n, int64_t v) {
  if (op.scores.token) return op.scores.token.integer(n) == v ? 1 : -1;
  double clean = op.table.keys ? -at(op.table.half_norms, v) : 0;
  for (int64_t c = 0; c < op.scores.query.cols; ++c) {
    const double query = at(op.scores.query, n, c), key = at(op.keys(), v, c);
    clean += op.table.keys ? query * key : -(query - key) * (query - key) / 2;
  }
  return clean;
}

double score(const Smooth& op, int64_t n, int64_t v) {
  const auto& terms = op.scores;
  if (!terms.mix) return clean_score(op, n, v);
  double value = at(terms.mix, n, kMixWeight) * clean_score(op, n, v);
  if (terms.ids) {
    value += at(terms.mix, n, kMixSpread) *
             op.stream(n).normal(terms.ids.integer(n, 0), terms.ids.integer(n, 1), v);
  }
  const double keep = at(terms.mix, n, kMixKeep);
  return terms.state && keep != 0 ? value + keep * at(terms.state, op.slot(n), v) : value;
}

void forward(Reference&, const Smooth& op) {
  begin_sums({op.mean});
  std::vector<double> scores(op.table.values.rows);
  for (int64_t n = 0; n < op.rows(); ++n) {
    for (int64_t v = 0; v < std::ssize(scores); ++v) scores[v] = score(op, n, v);
    if (op.scores.state) std::copy(scores.begin(), scores.end(), &at(op.scores.state, op.slot(n)));
    const auto largest = std::max_element(scores.begin(), scores.end());
    double sum = 0;
    for (const double value : scores) sum += std::exp(value - *largest);
    if (op.token) op.token.integer(n) = largest - scores.begin();
    if (op.confidence) at(op.confidence, n) = 1 / sum;
    for (int64_t v = 0; v < std::ssize(scores); ++v) {
      const double probability = std::exp(scores[v] - *largest) / sum;
      for (int64_t c = 0; c < op.mean.cols; ++c)
        add_to(op.mean, n, c, probability * at(op.table.values, v, c));
    }
  }
}

// What a case's scores are made of.
enum Term { kQuery = 1, kToken = 2, kNoise = 4, kSteps = 8, kState = 16, kSlots = 32 };
constexpr SmoothingOutputs kEverything{true, true, true};

struct Shape {
  int64_t rows, width, vocabulary;

  std::string name() const { return concat(rows, "x", width, "x", vocabulary); }

  SmoothingTable table(Trial& t) const {
    return smoothing_table(t.constant(vocabulary, width, t.compute()), t.compute());
  }

  // The weights give a row's distance scores a deviation near 1 at any width. Some rows have no noise,
  // and some do not keep their state.
  Tensor mix(Trial& t) const {
    std::vector<float> values;
    for (int64_t n = 0; n < rows; ++n) {
      const float u = Trial::stream().uniform(n);
      values.insert(values.end(),
                    {n % 4 == 3 ? 0 : 1 - u / 2, (1 + 3 * u) / std::sqrt(static_cast<float>(width)),
                     n % 41 > 24 ? 0 : 1.5f - u});
    }
    return upload(t.device(), values, kMixColumns);
  }

  Scores scores(Trial& t, int terms) const {
    std::vector<int32_t> stepped_ids, slots;
    for (int32_t n = 0; n < rows; ++n) {
      stepped_ids.insert(stepped_ids.end(), {n / 3, n % 3, n / 3 % 7});
      slots.push_back(static_cast<int32_t>(rows) + 1 - n);
    }
    Scores scores{.mix = mix(t), .stream = Trial::stream()};
    if (terms & kQuery) scores.query = t.constant(rows, width, t.compute());
    if (terms & kToken) scores.token = upload(t.device(), Trial::integers(rows, 0, vocabulary - 1));
    if (terms & kNoise) scores.ids = terms & kSteps ? upload(t.device(), stepped_ids, 3) : t.row_ids(rows);
    if (terms & kState) scores.state = t.constant(rows + 3, vocabulary, DType::kF32);
    if (terms & kSlots) scores.slots = upload(t.device(), slots);
    return scores;
  }
};

Case smoothed(Shape shape, const char* mode, int terms, SmoothingOutputs wanted = kEverything) {
  const auto run = [=](Trial& t) {
    const SmoothingTable table = shape.table(t);
    const Scores scores = shape.scores(t, terms);
    const Smoothed result = smooth(table, scores, wanted);
    if (result.mean) t.output("mean", result.mean);
    if (result.token) t.output("token", result.token);
    if (result.confidence) t.output("confidence", result.confidence);
    if (scores.state) t.output("state", scores.state);
  };
  return {concat(shape.name(), ", ", mode), run};
}

Case large(Shape shape, const char* mode, int terms) {
  Case test = smoothed(shape, mode, terms, {.mean = true});
  test.large = true;
  return test;
}

Case nearest(Shape shape) {
  const auto run = [=](Trial& t) {
    const SmoothingTable table = shape.table(t);
    t.output("token", nearest_tokens(table, t.constant(shape.rows, shape.width, t.compute())));
  };
  return {concat(shape.name(), ", nearest"), run};
}

Case keyed(Shape shape, int64_t latent) {
  const auto run = [=](Trial& t) {
    const Tensor values = t.constant(shape.vocabulary, shape.width, t.compute()),
                 keys = t.constant(shape.vocabulary, latent, DType::kF32),
                 bias = t.constant(1, shape.vocabulary, DType::kF32);
    t.output(
        "mean",
        smooth(keyed_table(values, keys, bias), {.query = t.constant(shape.rows, latent, DType::kF32)}).mean);
  };
  return {concat(shape.name(), ", keys of ", latent), run};
}

// All tokens but one have the top score.
void ties(Trial& t) {
  const Scores scores{.mix = upload(t.device(), std::vector<float>{0, -1, 0, 0, -1, 0}, kMixColumns),
                      .token = upload(t.device(), std::vector<int32_t>{0, 4100})};
  t.output("token", smooth(Shape{2, 2, 4200}.table(t), scores, {.token = true}).token);
}

std::vector<Case> cases() {
  return {smoothed({1, 1, 1}, "distances", kQuery | kNoise),
          smoothed({35, 13, 71}, "distances", kQuery | kNoise),
          smoothed({50, 64, 600}, "own steps", kQuery | kNoise | kSteps, {.mean = true}),
          smoothed({3, 5, 9001}, "many chunks", kQuery | kNoise | kState),
          smoothed({4100, 2, 3}, "many rows", kQuery | kNoise | kState | kSlots),
          smoothed({19, 37, 1031}, "slots", kQuery | kNoise | kSteps | kState | kSlots),
          smoothed({9, 16, 300}, "no noise", kQuery | kState, {.confidence = true}),
          smoothed({21, 8, 531}, "simplex", kToken | kNoise),
          smoothed({10, 24, 260}, "noise alone", kNoise),
          smoothed({10, 3, 261}, "state alone", kNoise | kState, {}),
          nearest({27, 33, 1100}),
          keyed({37, 40, 300}, 16),
          keyed({3, 5, 4500}, 7),
          {"ties", ties},
          large({40, 128, 8192}, "state", kQuery | kNoise | kState),
          large({1280, 128, 8192}, "distances", kQuery | kNoise),
          large({1280, 128, 8192}, "simplex", kToken | kNoise),
          large({320, 768, 28996}, "distances", kQuery | kNoise)};
}

Case sized(Sizes& sizes) {
  const Shape shape{sizes.count("rows", 1280), sizes.count("width", 128), sizes.count("vocabulary", 8192)};
  const std::string clean = sizes.word("scores", {"distances", "simplex"});
  const int noise = sizes.flag("noise", true) ? kNoise : 0, state = sizes.flag("state") ? kState : 0;
  return smoothed(shape, "", (clean == "simplex" ? kToken : kQuery) | noise | state, {.mean = true});
}

const bool registered = add_kernels<half_norms, pack_table, forward>(Reference::kKernels) &&
                        add_cases({"smooth", cases, true, sized});

}  // namespace
}  // namespace dlm
