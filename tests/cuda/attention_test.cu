// What attention's case list does not reach: every shape of mask, empty splits, and operands in awkward
// places.

#include "ops/attention/attention.h"

#include "engine/tools/tuning.h"
#include "ops/attention/cuda_async_tiles.cuh"
#include "ops/check/check.h"
#include "ops/copy/copy.h"
#include "tests/catch.h"

namespace dlm {
namespace {

// Three warpgroups copy 48 rows of 64 columns at once, and would overrun a tile.
static_assert(flash::threads_divide_tile(64, 256, 64) && !flash::threads_divide_tile(64, 384, 64));

void expect_agreement(const std::function<void(Trial&)>& run, int variant = 0) {
  const std::unique_ptr<Device> gpu = open_device("cuda");
  gpu->tuning = Tuning::everywhere(variant);
  for (const DType compute : {DType::kF32, DType::kBf16}) {
    if (compute == DType::kF32 && variant > 0) continue;
    const Worst worst = compare_with_reference({"", run}, *gpu, compute);
    INFO(worst.tensor << "[" << worst.row << "," << worst.col << "] is " << worst.got << ", not "
                      << worst.expected);
    CHECK(worst.passes());
  }
}

// `offset` columns come before the first head.
void attend(Trial& t, const MaskRule& rule, const std::vector<Sequence>& list, int64_t head_size,
            int64_t offset = 0) {
  const Mask mask(t.device(), rule, list);
  const auto operand = [&](const char* name, int64_t rows) {
    return t.input(name, rows, offset + head_size, t.compute(), {-2, 2}).col_range(offset, head_size);
  };
  const Tensor q = operand("q", mask.query_rows), k = operand("k", mask.key_rows),
               v = operand("v", mask.key_rows);
  t.output("y", attention(q, k, v, mask, head_size));
}

// Lengths on both sides of a tile's, with any number of the keys clean and any number of them queries.
std::vector<Sequence> random_sequences(const MaskRule& rule, int count, int seed) {
  const Stream stream = random_stream(seed, Purpose::kCheck);
  std::vector<Sequence> list;
  int32_t queries = 0, keys = 0;
  for (int i = 0; i < count; ++i) {
    Sequence s{.first_query = queries, .first_key = keys, .keys = 1 + stream.below(i < 2 ? 200 : 40, i, 0)};
    s.queries = i % 2 == 0 ? s.keys : 1 + stream.below(s.keys, i, 1);
    s.clean = stream.below(s.keys + 1, i, 2);
    s.noisy_start = stream.below(s.clean + 2, i, 3);
    s.shift = stream.below(rule.group, i, 4);
    queries += s.queries;
    keys += s.keys;
    list.push_back(s);
  }
  return list;
}

TEST_CASE("attention on CUDA follows every mask rule over random sequences") {
  const int clean_block = GENERATE(int{MaskRule::kEverything}, 1, 5, 64), group = GENERATE(1, 3, 16, 90);
  CAPTURE(clean_block, group);
  const MaskRule rule{clean_block, group};
  expect_agreement([&](Trial& t) {
    attend(t, rule, random_sequences(rule, 8, 100 * clean_block + group),
           clean_block % 2 == group % 2 ? 64 : 32);
  });
}

TEST_CASE("attention's variants follow the mask over several tiles") {
  const int64_t head_size = GENERATE(64, 128);
  const int variant = GENERATE(1, 2, 3);
  if (head_size == 128 && variant == 3) return;  // it has no such variant
  CAPTURE(head_size, variant);
  expect_agreement(
      [&](Trial& t) {
        attend(t, {1, 3}, {{0, 290, 0, 290, 150, 5, 1}, {290, 30, 290, 45, 20}}, head_size);
      },
      variant);
}

TEST_CASE("attention on CUDA turns q itself, or leaves that to the pass that turns k") {
  const int32_t rows = GENERATE(9, 70, 260);
  const int64_t head_size = GENERATE(32, 64, 128);
  // So many keys, with one head, are split between blocks.
  if (rows > 256 && head_size > 32) return;
  const int64_t queries = (rows > 256 ? 1 : 2) * head_size;
  const int variant = GENERATE(0, 1);
  CAPTURE(head_size, rows, variant);
  const auto run = [&](Trial& t) {
    const Tensor qkv = cast(t.input("qkv", rows, queries + 2 * head_size, t.compute()), t.compute(), 2);
    const Rotation rotation{upload(t.device(), Trial::integers(rows, 0, 99)),
                            rope_table(t.device(), 100, head_size, 1e4)};
    t.output("y", attention(qkv.col_range(0, queries), qkv.col_range(queries, head_size),
                            qkv.col_range(queries + head_size, head_size),
                            Mask(t.device(), {}, {{0, rows, 0, rows, rows}}), head_size, rotation));
  };
  expect_agreement(run, variant);
}

TEST_CASE("attention on CUDA rescales its sums when later keys score far higher") {
  const auto [size, variant] = GENERATE(std::pair{32, 0}, std::pair{64, 0}, std::pair{64, 2});
  const auto run = [head_size = int64_t{size}](Trial& t) {
    constexpr int32_t kRows = 200;
    const auto operand = [&](float low, float high) {
      return t.constant(kRows, head_size, t.compute(), {low, high});
    };
    std::vector<float> rising(kRows * head_size);
    for (int64_t i = 0; i < std::ssize(rising); ++i) {
      const int64_t eighth_of_row = i / head_size / 8;
      rising[i] = static_cast<float>(eighth_of_row) / 2;
    }
    const Tensor k(t.device(), kRows, head_size, t.compute());
    write<float>(k, rising);
    t.output("y", attention(operand(-0.5f, 1), k, operand(-1, 1),
                            Mask(t.device(), {}, {{0, kRows, 0, kRows, kRows}}), head_size));
  };
  expect_agreement(run, variant);
}

TEST_CASE("attention on CUDA takes operands that are not aligned for the tensor cores") {
  expect_agreement([](Trial& t) { attend(t, {}, {{0, 40, 0, 40, 40}}, 32, 3); });
}

TEST_CASE("attention on CUDA merges splits in which a query sees no key") {
  // Ten queries end the first group, and ten make the second.
  expect_agreement([](Trial& t) {
    const Tape pause(Tape::kPause);
    attend(t, {1, 300}, {{0, 20, 0, 310, 0}}, 64);
  });
}

TEST_CASE("attention on CUDA merges splits only in the rows that a sequence has") {
  expect_agreement([](Trial& t) {
    const Tape pause(Tape::kPause);
    attend(t, {}, {{7, 3, 0, 300, 300}, {15, 1, 300, 270, 270}}, 64);
  });
}

}  // namespace
}  // namespace dlm
