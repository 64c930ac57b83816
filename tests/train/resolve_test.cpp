#include "train/recipe/resolve.h"

#include "tests/catch.h"
#include "tests/scratch_folder.h"
#include "train/run/run.h"

namespace dlm {
namespace {

constexpr const char* kSmall = R"(base = "clock-tiny"
[model]
layers = 1
width = 16
heads = 2
)";

class Resolving {
 public:
  Resolving() {
    std::string rows = "source\ttarget\n";
    for (int i = 0; i < 20; ++i) {
      for (int word = 0; word < 150; ++word) rows += concat(" ", (i * 7 + word * word) % 997);
      rows += concat("\tanswer ", i, "\n");
    }
    pairs_ = folder.write("pairs.tsv", rows);
  }

  RunOrigin origin(const std::string& more, const std::vector<std::string>& assignments,
                   std::string init = "") const {
    return {folder.write("recipe.toml", kSmall + more), std::move(init), true,
            [this, assignments](Recipe& recipe) {
              recipe.data.files = {pairs_};
              recipe.data.read = {.source = "source", .targets = {"target"}};
              for (const std::string& assignment : assignments) recipe.set(assignment);
            }};
  }

  static Recipe resolved(const RunOrigin& origin, std::optional<double> deadline = {}) {
    return resolve(origin, {{"cpu", 1}, Ranks::alone(), false, deadline}, [](const std::string&) {}).recipe;
  }

  ScratchFolder folder;

 private:
  std::string pairs_;
};

TEST_CASE_METHOD(Resolving, "a flag beats the file, which beats its base") {
  const Recipe recipe = resolved(origin("[train]\nbatch = 6\nwarmup = 7\n", {"train.warmup=8"}));
  CHECK(recipe.train.muon == 2.5);
  CHECK(recipe.train.batch == 6);
  CHECK(recipe.train.warmup == 8);
  CHECK(recipe.given.at("train.batch").source == KeyOrigin::kFile);
  CHECK(recipe.given.at("train.warmup").source == KeyOrigin::kSet);
  CHECK(!recipe.given.contains("train.muon"));
}

TEST_CASE_METHOD(Resolving, "the data and the deadline set only what the user left open") {
  CHECK(resolved(origin("", {})).data.context > 256);
  const std::string shortened = "[data]\ncontext = 24\n";
  CHECK(resolved(origin(shortened, {})).data.context == 24);
  // A deadline that has passed leaves one step.
  const Recipe hurried = resolved(origin(shortened, {}), 0),
               chosen = resolved(origin(shortened, {"train.warmup=8", "clock.prior_warmup=9"}), 0);
  CHECK((hurried.train.steps == 1 && hurried.train.warmup == 0));
  CHECK(hurried.values().at("clock.prior_warmup") == "0");
  CHECK(chosen.train.warmup == 8);
  CHECK(chosen.values().at("clock.prior_warmup") == "9");
}

TEST_CASE_METHOD(Resolving,
                 "a parent beats the built-in recipe, and refuses a choice that it cannot honour") {
  struct Silent : TrainingObserver {
    void on_status(const TrainingStatus&) override {}
    void on_validation(int64_t, const Validation&, bool) override {}
    void on_replay(const NotFinite&, int64_t) override {}
    bool wants_to_stop() override { return false; }
  } silent;
  const std::string shortened = "[data]\ncontext = 24\n", parent = folder.write("x", "") + ".run";
  Run run({parent, origin(shortened, {"model.qk_norm=false", "train.steps=1", "train.batch=2"}), {"cpu", 1}},
          Ranks::alone(), [](const std::string&) {});
  run.start();
  run.train(silent);

  const Recipe child = resolved(origin(shortened, {}, parent));
  CHECK(!child.model.network.qk_norm);
  CHECK(child.train.batch == 32);
  CHECK(child.values().at("clock.prior_warmup") == "0");
  CHECK(resolved(origin(shortened, {"clock.prior_warmup=200"}, parent)).values().at("clock.prior_warmup") ==
        "200");
  CHECK_THROWS_WITH(resolved(origin(shortened, {"model.qk_norm=true"}, parent)),
                    Mentions("model.qk_norm has no effect, since it comes from"));
}

}  // namespace
}  // namespace dlm
