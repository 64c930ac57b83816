#include "ops/smooth/smooth.h"

#include <algorithm>

#include "tests/catch.h"
#include "tests/cpu_levels.h"

namespace dlm {
namespace {

constexpr SmoothingOutputs kEverything{true, true, true};

Tensor normals(Device& device, int64_t rows, int64_t cols, uint64_t seed) {
  const Stream stream = random_stream(seed, Purpose::kCheck);
  std::vector<float> values(rows * cols);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(stream.normal(0, 0, i));
  return upload(device, values, cols);
}

template <class T>
Tensor repeated(Device& device, int64_t rows, const std::vector<T>& row) {
  std::vector<T> values;
  for (int64_t n = 0; n < rows; ++n) values.insert(values.end(), row.begin(), row.end());
  return upload(device, values, std::ssize(row));
}

// Some rows of one batch of 130, in which every term is present.
std::vector<float> smoothed_rows(Device& device, DType compute, int64_t first, int64_t count) {
  constexpr int64_t kRows = 130, kWidth = 21, kVocabulary = 1100;
  std::vector<float> mix;
  std::vector<int32_t> ids;
  for (int32_t n = 0; n < kRows; ++n) {
    mix.insert(mix.end(), {n % 3 == 0 ? 0 : 0.5f, 0.3f, n % 50 < 20 ? 0 : 1.f});
    ids.insert(ids.end(), {n / 10, n % 10, n / 20});
  }
  const Scores scores{.mix = upload(device, mix, kMixColumns).row_range(first, count),
                      .query = normals(device, kRows, kWidth, 1).row_range(first, count),
                      .ids = upload(device, ids, 3).row_range(first, count),
                      .state = normals(device, kRows, kVocabulary, 2).row_range(first, count)};
  const Smoothed result =
      smooth(smoothing_table(normals(device, kVocabulary, kWidth, 3), compute), scores, kEverything);
  const std::vector<int32_t> tokens = read<int32_t>(result.token);
  std::vector<float> all;
  for (int64_t n = 0; n < count; ++n) {
    all.push_back(static_cast<float>(tokens[n]));
    for (const Tensor& part : {result.mean, result.confidence, scores.state}) {
      const std::vector<float> row = read<float>(part.row_range(n, 1));
      all.insert(all.end(), row.begin(), row.end());
    }
  }
  return all;
}

// The arena's peak, beyond the operands and the result.
int64_t scratch_bytes(int64_t rows, int64_t vocabulary) {
  constexpr int64_t kWidth = 768;
  const auto device = open_device("cpu", {.threads = 2, .shape_only = true});
  const SmoothingTable table = smoothing_table(Tensor(*device, vocabulary, kWidth), DType::kF32);
  const Scores scores{.mix = Tensor(*device, rows, kMixColumns),
                      .query = Tensor(*device, rows, kWidth),
                      .ids = Tensor(*device, rows, 2, DType::kI32)};
  const Smoothed result = smooth(table, scores, kEverything);
  return device->arena().peak() - device->arena().in_use();
}

}  // namespace

TEST_CASE("three tokens at squared distances 0, 4 and 36 get the paper's weights") {
  const auto [sigma, weights] =
      GENERATE(table<float, std::vector<float>>({{1.5f, {0.7085f, 0.2913f, 0.0002f}},
                                                 {3.f, {0.5165f, 0.4136f, 0.0699f}},
                                                 {6.f, {0.3918f, 0.3706f, 0.2376f}}}));
  const auto device = open_device("cpu");
  // Each far token has an axis to itself, so the mean shows its weight.
  const Tensor embeddings = upload(*device, std::vector<float>{1, 1, 3, 1, 1, 7}, 2);
  const Smoothed result = smooth(
      smoothing_table(embeddings, DType::kF32),
      {.mix = repeated<float>(*device, 1, {0, 1 / (sigma * sigma), 0}), .query = embeddings.row_range(0, 1)},
      kEverything);
  const std::vector<float> mean = read<float>(result.mean);
  CHECK(std::abs(read<float>(result.confidence)[0] - weights[0]) < 1e-4);
  CHECK(std::abs((mean[0] - 1) / 2 - weights[1]) < 1e-4);
  CHECK(std::abs((mean[1] - 1) / 6 - weights[2]) < 1e-4);
  CHECK(read<int32_t>(result.token)[0] == 0);
}

TEST_CASE("at the least noise, smoothing and decoding give back a wide table's own rows") {
  const DType compute = GENERATE(DType::kF32, DType::kBf16);
  const auto device = open_device("cpu");
  const SmoothingTable table = smoothing_table(normals(*device, 600, 768, 1), compute);
  const Tensor query = table.values.row_range(510, 4);
  const Scores scores{.mix = repeated<float>(*device, 4, {0, 1 / 2.25f, 1}),
                      .query = query,
                      .ids = repeated<int32_t>(*device, 4, {0, 0})};
  CHECK(read<float>(smooth(table, scores).mean) == read<float>(query));
  CHECK(read<int32_t>(nearest_tokens(table, query)) == std::vector{510, 511, 512, 513});
}

TEST_CASE("rows too many and too wide for one round of scratch are all smoothed") {
  constexpr int64_t kWidth = 6000;
  const auto device = open_device("cpu", {.threads = 2});
  const Tensor embeddings = normals(*device, 5, kWidth, 1);
  const Tensor query = repeated(*device, 140, read<float>(embeddings)).reshaped(700, kWidth);
  const Smoothed result = smooth(smoothing_table(embeddings, DType::kF32),
                                 {.mix = repeated<float>(*device, 700, {0, 1, 0}), .query = query});
  CHECK((read<float>(result.mean) == read<float>(query)));
}

TEST_CASE("a row that keeps nothing does not read its state, and its own step adds to the stream's") {
  constexpr int64_t kVocabulary = 11;
  const auto device = open_device("cpu");
  const Scores scores{.mix = repeated<float>(*device, 1, {0, 0, 2}),
                      .stream = random_stream(5, Purpose::kSamplerNoise, 10),
                      .ids = repeated<int32_t>(*device, 1, {8, 9, 3}),
                      .state = upload(*device, std::vector<float>(kVocabulary, NAN), kVocabulary)};
  smooth(smoothing_table(normals(*device, kVocabulary, 2, 1), DType::kF32), scores, {});
  const std::vector<float> state = read<float>(scores.state);
  for (int v = 0; v < kVocabulary; ++v)
    CHECK(std::abs(state[v] - 2 * random_stream(5, Purpose::kSamplerNoise, 13).normal(8, 9, v)) < 1e-5);
}

TEST_CASE("a smoothed row's bits depend on neither its neighbours nor the threads") {
  const DType compute = GENERATE(DType::kF32, DType::kBf16);
  for (const std::string& level : cpu_levels()) {
    INFO(level);
    const std::vector<float> batch = smoothed_rows(*open_device(level, {.threads = 1}), compute, 0, 130);
    const auto device = open_device(level, {.threads = 3});
    for (const auto& [first, count] : {std::pair{19, 1}, {3, 120}}) {
      const std::vector<float> part = smoothed_rows(*device, compute, first, count);
      CHECK(std::equal(part.begin(), part.end(), batch.begin() + first * std::ssize(part) / count));
    }
  }
}

TEST_CASE("smoothing's memory does not grow with rows or vocabulary") {
  const int64_t usual = scratch_bytes(2560, 28996);
  CHECK(usual > 0);
  CHECK(usual < 20 << 20);  // the scores would take 283 MiB
  CHECK(scratch_bytes(2560, 500000) == usual);
  CHECK(scratch_bytes(102400, 28996) - usual <= int64_t{102400} * 4);  // a norm for each query
}

}  // namespace dlm
