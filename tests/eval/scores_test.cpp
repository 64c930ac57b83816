#include <algorithm>
#include <cmath>

#include "engine/error.h"
#include "eval/grader.h"
#include "eval/saved.h"
#include "tests/catch.h"

namespace dlm {
namespace {

// The percentage of `count` examples that are right, which the first `right` are.
Score accuracy(int right, int count, const char* basis = "all") {
  Statistics statistics = Statistics::ratio(100);
  for (int i = 0; i < count; ++i) statistics.add({i < right ? 1.0 : 0.0, 1});
  return {"accuracy", statistics.of_all(), "", basis, statistics};
}

bool near(double value, double expected, double slack = 1e-9) { return std::abs(value - expected) <= slack; }

TEST_CASE("the bootstrap's error of a share is the binomial's") {
  CHECK(near(bootstrap_error(accuracy(120, 400).statistics), 100 * std::sqrt(0.3 * 0.7 / 400), 0.15));
  CHECK(bootstrap_error(accuracy(400, 400).statistics) == 0);
}

TEST_CASE("a paired bootstrap sees a small gain that the scores' own errors hide") {
  const Statistics ours = accuracy(212, 400).statistics, theirs = accuracy(200, 400).statistics;
  const Difference gain = paired_bootstrap(ours, theirs);
  const double reach = 1.96 * 100 * std::sqrt(0.03 * 0.97 / 400);
  CHECK(near(gain.value, 3));
  CHECK(near(gain.low, 3 - reach, 0.3));
  CHECK(near(gain.high, 3 + reach, 0.3));
  CHECK(gain.p_value < 0.01);
  CHECK(paired_bootstrap(ours, ours).p_value == 1);
}

TEST_CASE("a rival is shown only on the same basis, and tested only on enough examples") {
  ScoreSheet sheet;
  sheet.add({accuracy(8, 10)}, {accuracy(5, 10)}, {accuracy(5, 10, "others")});
  sheet.add({accuracy(8, 9)}, {accuracy(5, 9)});
  CHECK(near(sheet.entries[0].copied.value().gain.value().value, 30));
  CHECK(!sheet.entries[0].baseline);
  CHECK(!sheet.entries[1].copied.value().gain);
}

TEST_CASE("the unseen examples have a score of their own, which compares only with the same ones") {
  const std::vector<Score> scores{accuracy(3, 5), {"diversity", 50}};
  const std::vector<Score> all = with_unseen(scores, {true, true, false, false, false}, "sources");
  REQUIRE(all.size() == 3);
  CHECK(all[1].key == "unseen_accuracy");
  CHECK(near(all[1].value, 100.0 / 3));
  CHECK(all[1].basis != with_unseen(scores, {true, false, true, false, false}, "sources")[1].basis);
  for (const bool seen : {false, true})
    CHECK(with_unseen(scores, std::vector(5, seen), "sources").size() == 2);
}

TEST_CASE("BLEU and ROUGE of one sentence are those of their definitions") {
  const Record pairs[] = {{"source", {"the cat sat on the mat today"}}};
  const std::vector<Score> scores = Grader(Grader::kText, pairs, {}, {})({"the cat sat on a mat"});
  const auto value = [&](const char* key) { return std::ranges::find(scores, key, &Score::key)->value; };
  CHECK(near(value("bleu"), 100 * std::exp(1 - 7.0 / 6) * std::pow(5.0 / 6 * 3 / 5 * 2 / 4 * 1 / 3, 0.25)));
  CHECK(near(value("rouge1"), 100.0 * 2 * 5 / (6 + 7)));
  CHECK(near(value("rouge2"), 100.0 * 2 * 3 / (5 + 6)));
}

TEST_CASE("the built-in task is graded by its programs' results") {
  const std::string head = "def simple_math_problem():\n    return ";
  const Record pairs[] = {{"a", {head + "2 * 3"}}, {"b", {head + "7"}}, {"c", {"#### 1"}}};
  const Grader grader(Grader::kind_for({}, false), pairs, {}, {});
  CHECK(near(grader({head + "3 + 3", head + "8", "nonsense"}).at(0).value, 100.0 / 3));
  const Record wordy[] = {{"a", {"seven"}}};
  CHECK_THROWS_AS(Grader(Grader::kBuiltIn, wordy, {}, {}), InputError);
}

TEST_CASE("a program on one line keeps the escapes in its short strings") {
  CHECK(program_from_line(R"(a = "x\ny"  # it's\nb = 1)") == "a = \"x\\ny\"  # it's\nb = 1");
}

}  // namespace
}  // namespace dlm
