#include "train/step/gradient_sum.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "engine/reference.h"
#include "engine/tape.h"
#include "tests/catch.h"

namespace dlm {
namespace {

struct NoSum : Reducer {
  void start(const View&) override {}
  void finish() override {}
};

// Rank 0 of two. The other always says what `word` held, or with none what this one says.
struct Pair : Ranks {
  explicit Pair(std::string& said) : Ranks(0, 2), word(said) {}
  void all_gather(const void* mine, void* all, size_t bytes) override {
    if (word.empty()) word.assign(static_cast<const char*>(mine), bytes);
    std::memcpy(all, mine, bytes);
    std::memcpy(static_cast<char*>(all) + bytes, word.data(), bytes);
  }
  std::string& word;
};

// The status of a process in which a rank uses two equal layers in order, and another in the given one.
int status_with(bool swapped) {
  const pid_t child = fork();
  if (child == 0) {
    std::ignore = std::freopen("/dev/null", "w", stderr);
    add_reducer(Reference::kKernels,
                [](Device&, Ranks&) -> std::unique_ptr<Reducer> { return std::make_unique<NoSum>(); });
    const std::unique_ptr<Device> device = open_device("reference");
    Parameters parameters;
    const Tensor &a = parameters.declare("a", 2, 2, Group::kMatrices, {}),
                 &b = parameters.declare("b", 2, 2, Group::kMatrices, {});
    parameters.allocate(*device, DType::kF32, true);
    TrainConfig config;
    config.batch = 2, config.micro_batch = 1, config.exact_sum = false;
    std::string word;
    for (const bool swaps : {false, swapped}) {
      Pair ranks(word);
      GradientSum(parameters, config, ranks).over(1, [&](int64_t) {
        Tape tape;
        for (const Tensor* layer : {swaps ? &b : &a, swaps ? &a : &b})
          parameters.announce_use(*layer, *layer);
        tape.backward();
      });
    }
    std::_Exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

TEST_CASE("ranks that send their gradients in different orders end the job") {
  CHECK(status_with(false) == 0);
  CHECK(status_with(true) == 1);
}

}  // namespace
}  // namespace dlm
