// What the head's case list does not reach: exactness beside a huge prior, and a row that spans many chunks.

#include "ops/head/head.h"

#include <array>

#include "engine/tools/tally.h"
#include "engine/tools/tuning.h"
#include "ops/check/check.h"
#include "tests/catch.h"

namespace dlm {
namespace {

constexpr int64_t kWidth = 8, kLatent = 16, kChunk = 65536, kVocabulary = 2 * kChunk + 301;

std::vector<float> uniforms(int64_t count, uint32_t example) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = 2 * Trial::stream().uniform(example, 0, i) - 1;
  return values;
}

Tensor tracked(Device& device, const std::vector<float>& values, int64_t cols, DType dtype = DType::kF32) {
  Tensor tensor(device, std::ssize(values) / cols, cols, dtype);
  write<float>(tensor, values);
  tensor.track();
  return tensor;
}

std::vector<float> unit_rows(std::vector<float> table) {
  for (size_t first = 0; first < table.size(); first += kLatent) {
    float squares = 0;
    for (int d = 0; d < kLatent; ++d) squares += table[first + d] * table[first + d];
    for (int d = 0; d < kLatent; ++d) table[first + d] /= std::sqrt(squares);
  }
  return table;
}

TEST_CASE("a one-hot head on CUDA is exact, forward and backward") {
  const DType dtype = GENERATE(DType::kF32, DType::kBf16);
  const std::unique_ptr<Device> gpu = open_device("cuda");
  const std::vector<int32_t> targets{0, 77, kChunk - 1, kChunk, 2 * kChunk + 9, kVocabulary - 1};
  const int64_t rows = std::ssize(targets);
  const std::vector<float> table = unit_rows(uniforms(kVocabulary * kLatent, 0));
  const std::vector<float> destimate = uniforms(rows * kLatent, 1);
  std::vector<float> estimate, query, dtable(table.size());
  for (int64_t i = 0; i < rows * kLatent; ++i) {
    const int64_t element = targets[i / kLatent] * kLatent + i % kLatent;
    estimate.push_back(table[element]);
    query.push_back(1e6f * table[element]);
    dtable[element] = destimate[i];
  }

  Tape tape;
  const Logits logits{tracked(*gpu, uniforms(rows * kWidth, 2), kWidth, dtype),
                      tracked(*gpu, uniforms(kVocabulary * kWidth, 3), kWidth, dtype),
                      tracked(*gpu, uniforms(kVocabulary, 4), kVocabulary),
                      30,
                      tracked(*gpu, query, kLatent),
                      tracked(*gpu, table, kLatent)};
  const Prediction prediction = vocabulary_head(logits, upload(*gpu, targets));
  CHECK(read<float>(prediction.estimate) == estimate);
  CHECK(read<float>(prediction.cross_entropy) == std::vector<float>(rows));

  write<float>(prediction.cross_entropy.gradient().peek(), uniforms(rows, 5));
  write<float>(prediction.estimate.gradient().peek(), destimate);
  tape.backward();
  CHECK((read<float>(logits.table.gradient().peek()) == dtable));
  for (const Tensor& term : {logits.hidden, logits.weight, logits.bias, logits.query}) {
    CHECK((read<float>(term.gradient().peek()) == std::vector<float>(term.size())));
  }
}

TEST_CASE("the head on CUDA carries its sums and its draw across chunks") {
  const auto run = [](Trial& t) {
    const Logits logits{t.input("hidden", 5, kWidth, t.compute()),
                        t.parameter("weight", kVocabulary, kWidth, t.compute())};
    t.output("cross_entropy",
             cross_entropy(logits, upload(t.device(), Trial::integers(5, 0, kVocabulary - 1))));
    const Tape pause(Tape::kPause);
    const Choice choice = choose_tokens(logits, {1, Trial::stream(), t.row_ids(5)});
    if (t.compute() == DType::kF32) t.output("token", choice.token);
  };
  CHECK(
      compare_with_reference({"", run}, *open_device("cuda"), GENERATE(DType::kF32, DType::kBf16)).passes());
}

// With hidden = 0 nothing is rounded to bf16 before the softmax, so the prior's accuracy shows alone.
TEST_CASE("the prior on tensor cores is as accurate as in fp32") {
  constexpr int64_t kRows = 300, kTokens = 424;
  const std::unique_ptr<Device> gpu = open_device("cuda");
  std::vector<float> query = uniforms(kRows * kLatent, 0);
  for (float& value : query) value *= 30;
  const auto results = [&](DType dtype) {
    Tape tape;
    const Logits logits{tracked(*gpu, std::vector<float>(kRows * kWidth), kWidth, dtype),
                        tracked(*gpu, uniforms(kTokens * kWidth, 1), kWidth, dtype),
                        {},
                        30,
                        tracked(*gpu, query, kLatent),
                        tracked(*gpu, unit_rows(uniforms(kTokens * kLatent, 2)), kLatent)};
    const Prediction prediction = vocabulary_head(logits);
    write<float>(prediction.estimate.gradient().peek(), uniforms(kRows * kLatent, 3));
    tape.backward();
    return std::array{read<float>(prediction.estimate), read<float>(logits.query.gradient().peek())};
  };
  const auto split = results(DType::kBf16), plain = results(DType::kF32);
  for (size_t which = 0; which < split.size(); ++which) {
    float worst = 0;
    for (size_t i = 0; i < split[which].size(); ++i)
      worst = std::max(worst, std::abs(split[which][i] - plain[which][i]));
    CHECK(worst < 3e-5f);
  }
}

TEST_CASE("the head on CUDA gives the same bits from kept products as from remade ones") {
  constexpr int64_t kRows = 70, kTokens = 8192 + 11;
  const std::unique_ptr<Device> gpu = open_device("cuda");
  const Tensor hidden = tracked(*gpu, uniforms(kRows * kWidth, 0), kWidth, DType::kBf16),
               weight = tracked(*gpu, uniforms(kTokens * kWidth, 1), kWidth, DType::kBf16),
               targets = upload(*gpu, Trial::integers(kRows, 0, kTokens - 1)),
               dloss = upload(*gpu, uniforms(kRows, 2));
  const auto gradients = [&](const Tensor& products) {
    const LogitTerms<In> logits{hidden, weight, {}, 30};
    const Tensor loss(*gpu, kRows, 1), softmax(*gpu, kRows, 2), dhidden(*gpu, kRows, kWidth, DType::kBf16),
        dweight(*gpu, kTokens, kWidth);
    dispatch(*gpu, HeadForward{logits, targets, loss, {}, softmax, {}, {}, products});
    dispatch(*gpu,
             HeadBackward{logits, targets, softmax, {}, dloss, {}, dhidden, dweight, {}, {}, {}, products});
    return std::pair(read<float>(dhidden), read<float>(dweight));
  };
  CHECK((gradients({}) ==
         gradients(Tensor(*gpu, kRows, round_up(kTokens, 8), DType::kBf16).col_range(0, kTokens))));
}

TEST_CASE("the head's variants agree with the reference, over several stages and bands") {
  const int variant = GENERATE(1, 2);
  const bool has_prior = GENERATE(false, true);
  const auto run = [=](Trial& t) {
    constexpr int64_t kRows = 75, kTokens = 1000;
    const Logits logits{t.input("hidden", kRows, kWidth, t.compute()),
                        t.parameter("weight", kTokens, kWidth, t.compute()),
                        t.parameter("bias", 1, kTokens, DType::kF32),
                        30,
                        has_prior ? t.input("query", kRows, kLatent, DType::kF32) : Tensor(),
                        has_prior ? t.parameter("table", kTokens, kLatent, DType::kF32) : Tensor()};
    const Prediction prediction =
        vocabulary_head(logits, upload(t.device(), Trial::integers(kRows, 0, kTokens - 1)));
    t.output("cross_entropy", prediction.cross_entropy);
    if (has_prior) t.output("estimate", prediction.estimate);
  };
  const std::unique_ptr<Device> gpu = open_device("cuda");
  gpu->tuning = Tuning::everywhere(variant);
  CHECK(compare_with_reference({"", run}, *gpu, DType::kBf16).passes());
}

TEST_CASE("the head on CUDA takes as many launches for any number of rows whose products are kept") {
  const auto launches = [](int64_t rows) {
    Tally tally;
    const auto gpu = open_device("cuda", {.shape_only = true, .tally = &tally});
    Tape tape;
    Logits logits{Tensor(*gpu, rows, 768, DType::kBf16), Tensor(*gpu, 50257, 768, DType::kBf16)};
    logits.hidden.track();
    logits.weight.track();
    cross_entropy(logits, Tensor(*gpu, rows, 1, DType::kI32));
    tape.backward();
    int64_t count = 0;
    for (const Tally::Entry& entry : tally.counts.entries) count += entry.launches;
    return count;
  };
  CHECK(launches(32768) == launches(4096));
}

TEST_CASE("the head on CUDA tells apart two tokens whose logits bf16 would not") {
  const std::unique_ptr<Device> gpu = open_device("cuda");
  std::vector<float> weight(2 * kWidth);
  weight[0] = weight[kWidth] = 20;
  weight[kWidth + 1] = 0.03125f;
  const Logits logits{tracked(*gpu, std::vector<float>(kWidth, 1), kWidth, DType::kBf16),
                      tracked(*gpu, weight, kWidth, DType::kBf16)};
  CHECK(read<int32_t>(choose_tokens(logits, {}).token) == std::vector<int32_t>{1});
}

TEST_CASE("the head on CUDA picks the lowest of tied tokens") {
  const std::unique_ptr<Device> gpu = open_device("cuda");
  std::vector<float> bias(kVocabulary);
  for (const int token : {531, 545, 900, 8192 + 3, int{kChunk} + 3, int{kChunk} + 512}) bias[token] = 1;
  const Logits logits{zeros(*gpu, 1, kWidth), zeros(*gpu, kVocabulary, kWidth),
                      upload(*gpu, bias, kVocabulary)};
  CHECK(read<int32_t>(choose_tokens(logits, {}).token) == std::vector<int32_t>{531});
}

}  // namespace
}  // namespace dlm
