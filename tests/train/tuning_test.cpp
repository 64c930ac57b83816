// The tuner's rules, on a device whose times are made up.

#include <unistd.h>

#include <csignal>

#include "engine/host_device.h"
#include "engine/tools/tuning.h"
#include "tests/catch.h"
#include "train/tuning/tuner.h"

namespace dlm {
namespace {

class Scripted : public HostDevice {
 public:
  Scripted() : HostDevice("scripted", {}) { tuning = Tuning::everywhere(0); }
  std::string description() const override { return "a device with a made-up clock"; }
  bool has_fast_bf16() const override { return false; }

  std::function<double()> time(const std::function<void()>& work) override {
    const double start = clock;
    work();
    return [seconds = clock - start] { return seconds; };
  }

  // A site whose variants take these times.
  void visit(const std::string& site, std::vector<double> seconds,
             const std::function<void(int)>& work = {}) {
    tuning->choose(site, static_cast<int>(seconds.size()), [&](int variant) {
      clock += seconds[variant];
      if (work) work(variant);
    });
  }

  double clock = 0;
};

using Winners = std::map<std::string, int>;

// `work` returns the one result. Gives the notices, or fails if the winners are others.
std::string expect_winners(const Winners& expected, const std::function<float(Scripted&)>& work) {
  std::string notices;
  const Notice notice = [&](const std::string& line) { notices += line + "\n"; };
  const auto body = [&](Trials& trials) -> int {
    Scripted device;
    device.tuning->variants = {{"unvisited", 1}};
    const Tensor result(device, 1, 1);
    tune(
        device, [&] { write<float>(result, std::vector{work(device)}); }, {result}, trials, notice);
    Winners all = expected;
    all["unvisited"] = 1;
    _exit(device.tuning->variants == all ? 0 : 1);
  };
  CHECK(Trials::run(body, notice) == 0);
  return notices;
}

TEST_CASE("a variant must win by 3% over all the visits to its site") {
  expect_winners({{"close", 0}, {"clear", 2}, {"twice", 0}}, [](Scripted& device) {
    device.visit("close", {100, 98});
    device.visit("clear", {100, 96, 90, 120});
    device.visit("twice", {10, 5});
    device.visit("twice", {100, 110});
    return 1.f;
  });
}

TEST_CASE("a site that holds another is timed with that one's winner") {
  // Fused, 70 beats the default's 10 + 100, but not 10 + 50.
  expect_winners({{"fusion", 0}, {"product", 1}}, [](Scripted& device) {
    device.visit("fusion", {10, 70}, [&](int variant) {
      if (variant == 0) device.visit("product", {100, 50});
    });
    return 1.f;
  });
}

TEST_CASE("a variant that is wrong, or does not repeat, gives way to the next fastest") {
  expect_winners({{"wrong", 2}, {"nan", 0}, {"restless", 0}, {"rounds", 1}}, [calls = 0.f](
                                                                                 Scripted& device) mutable {
    float result = 1;
    device.visit("wrong", {100, 50, 60}, [&](int variant) { result += variant == 1 ? 0.5f : 0; });
    device.visit("nan", {100, 50}, [&](int variant) { result += variant == 1 ? NAN : 0; });
    device.visit("restless", {100, 50}, [&](int variant) { result += variant == 1 ? ++calls * 1e-6f : 0; });
    device.visit("rounds", {100, 50}, [&](int variant) { result += variant == 1 ? 0.004f : 0; });
    return result;
  });
}

TEST_CASE("a variant that ends its process is left out, and the rest are still tuned") {
  const std::string notices = expect_winners({{"before", 1}, {"fatal", 2}}, [](Scripted& device) {
    device.visit("before", {100, 50});
    device.visit("fatal", {100, 50, 60}, [](int variant) {
      if (variant == 1) std::raise(SIGKILL);
    });
    return 1.f;
  });
  CHECK(notices == "variant 1 of fatal is left out: it failed\n");
}

}  // namespace
}  // namespace dlm
