#include <algorithm>
#include <set>

#include "engine/host_device.h"
#include "engine/memory/parameters.h"
#include "engine/memory/parcel.h"
#include "engine/memory/replays.h"
#include "engine/tape.h"
#include "ops/copy/copy.h"
#include "ops/loss/loss.h"
#include "tests/catch.h"

namespace dlm {

TEST_CASE("Philox gives its authors' published test vectors") {
  const auto words = [](RandomBlock block) { return std::vector(block.word, block.word + 4); };
  CHECK(words(philox({}, 0, 0)) == std::vector<uint32_t>{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  CHECK(words(philox({{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}}, 0xa4093822, 0x299f31d0)) ==
        std::vector<uint32_t>{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1});
}

TEST_CASE("normals have the first moments of a standard Gaussian") {
  constexpr int kCount = 100000;
  const Stream stream = random_stream(3, Purpose::kLatentNoise);
  double moments[4] = {};
  for (int i = 0; i < kCount; ++i) {
    const double value = stream.normal(i / 16, 0, i % 16);
    for (int power = 1; power <= 4; ++power) moments[power - 1] += std::pow(value, power) / kCount;
  }
  CHECK(moments[0] == Approx(0).margin(0.013));
  CHECK(moments[1] == Approx(1).margin(0.018));
  CHECK(moments[2] == Approx(0).margin(0.05));
  CHECK(moments[3] == Approx(3).margin(0.13));
}

TEST_CASE("permute visits every index once") {
  for (const int64_t count : {1, 2, 3, 4, 5, 17, 256, 1000}) {
    std::set<int64_t> seen;
    for (int64_t i = 0; i < count; ++i)
      seen.insert(permute(i, count, random_stream(count, Purpose::kShuffle)));
    CHECK(std::ssize(seen) == count);
    CHECK(*seen.rbegin() == count - 1);
  }
  const int64_t huge = int64_t{3} << 40;
  CHECK(permute(huge - 1, huge, random_stream(1, Purpose::kShuffle)) < huge);
}

TEST_CASE("bf16 rounds to nearest, ties to even, and keeps NaN") {
  CHECK(from_bf16(to_bf16(1 + 0x1p-8f)) == 1);
  CHECK(from_bf16(to_bf16(1 + 0x3p-8f)) == 1 + 0x1p-6f);
  CHECK(from_bf16(to_bf16(1 + 0x1.1p-8f)) == 1 + 0x1p-7f);
  CHECK(std::isnan(from_bf16(to_bf16(std::nanf("0x3fffff")))));
}

TEST_CASE("arena blocks never overlap, and a shape-only run predicts the peak") {
  const auto churn = [](Device& device) {
    const Stream stream = random_stream(5, Purpose::kCheck);
    std::vector<Tensor> live(40);
    for (int i = 0; i < 2000; ++i) {
      Tensor& slot = live[stream.below(40, i)];
      if (slot && !device.shape_only())
        REQUIRE(read<float>(slot) == std::vector<float>(slot.size(), slot.size()));
      const int size = stream.below(900, i, 1);
      slot = upload(device, std::vector<float>(size, size));
    }
  };
  const auto planner = open_device("cpu", {.shape_only = true}), device = open_device("cpu");
  churn(*planner);
  device->arena().reserve(planner->arena().peak());
  churn(*device);
  CHECK(device->arena().peak() == planner->arena().peak());
  CHECK(device->arena().system_requests() == 1);
  CHECK(device->arena().in_use() == 0);
}

TEST_CASE("sizes are 64-bit") {
  const auto planner = open_device("cpu", {.shape_only = true});
  const Tensor huge(*planner, int64_t{1} << 20, int64_t{1} << 20);
  CHECK(planner->arena().peak() == int64_t{4} << 40);
}

TEST_CASE("the gradients of overlapping ranges add up, and the rest is zero") {
  const auto device = open_device("cpu");
  const Tensor total = zeros(*device, 1, 1);
  Tensor x = upload(*device, std::vector<float>{1, 2, 3, 4, 5, 6, 7, 8}, 2);
  x.track();
  Tape tape;
  add_loss(total, x.col_range(1, 1).row_range(0, 2), upload(*device, std::vector<float>{1, 2}));
  add_loss(total, x.row_range(1, 2).col_range(1, 1), upload(*device, std::vector<float>{10, 20}));
  tape.backward();
  CHECK(read<float>(total)[0] == 2 + 8 + 40 + 120);
  CHECK(read<float>(x.gradient().peek()) == std::vector<float>{0, 1, 0, 12, 0, 20, 0, 0});
}

TEST_CASE("the backward pass returns every block, and a paused tape records nothing") {
  const auto device = open_device("cpu");
  Parameters parameters;
  const Tensor& weight = parameters.declare("weight", 100, 1, Group::kVectors, {1});
  parameters.allocate(*device, DType::kF32, true);
  const Tensor total = zeros(*device, 1, 1);
  const int64_t before = device->arena().in_use();
  Tape tape;
  add_loss(total, cast(cast(weight, DType::kBf16, 2), DType::kF32, 3),
           upload(*device, std::vector<float>(100, 1)));
  {
    const Tape pause(Tape::kPause);
    CHECK_FALSE(cast(weight, DType::kF32).gradient());
  }
  tape.backward();
  CHECK(device->arena().in_use() == before);
  CHECK(read<float>(weight.gradient().peek()) == std::vector<float>(100, 6));
}

TEST_CASE("a parcel carries its tensors both ways, past its first room too") {
  const std::unique_ptr<Device> device = open_device(GENERATE("cpu", "reference"));
  const std::vector<int32_t> integers{7, -1, 3};
  const std::vector<float> reals{0.5f, 1, 2, 3, 4, 5};
  Parcel parcel(*device, 4);
  const Tensor first = parcel.add(integers), second = parcel.add(reals, 2);
  parcel.send();
  CHECK(read<int32_t>(first) == integers);
  CHECK(read<float>(second) == reals);
  write<float>(second.row_range(1, 1), std::vector<float>{8, 9});
  parcel.receive();
  CHECK(parcel.values<float>(second.col_range(1, 1)) == std::vector<float>{1, 9, 5});
  CHECK(parcel.values<int32_t>(first) == integers);
}

TEST_CASE("work is replayed only under the same key, and with the same memory free") {
  struct Recorder : HostDevice {
    using HostDevice::HostDevice;
    std::string description() const override { return ""; }
    bool has_fast_bf16() const override { return false; }
    std::function<void()> record(const std::function<void()>&) override {
      log += "c";
      return [this] { log += "r"; };
    }
    std::string log;
  } device("none", {});
  Replays replays(device);
  const auto run = [&](int64_t key) { replays.run({key}, [&] { device.log += "w"; }); };
  const Tensor before(device, 1, 1);
  for (const int key : {1, 1, 1, 2}) run(key);
  {
    const Tensor in_the_way(device, 1, 1);
    run(1);
  }
  run(1);
  CHECK(device.log == "wcrrwwr");
}

TEST_CASE("an unknown device is refused by name") {
  CHECK_THROWS_WITH(open_device("tpu"), Mentions("tpu") && Mentions("cpu"));
  CHECK_THROWS_AS(open_device("cpu:sse9"), InputError);
}

}  // namespace dlm
