#include "data/task/word_problems.h"

#include <algorithm>
#include <map>
#include <set>

#include "tests/catch.h"

namespace dlm {
namespace {

std::optional<double> evaluate_body(const std::string& body) {
  return evaluate_program("def simple_math_problem():\n    " + body);
}

TEST_CASE("every word problem's program returns its answer") {
  for (const ProblemSet set : {ProblemSet::kTrain, ProblemSet::kValid, ProblemSet::kTest}) {
    for (int64_t index = 0; index < 1000; ++index) {
      const WordProblem problem = word_problem(set, index);
      INFO(problem.question << '\n' << problem.program);
      REQUIRE(problem.answer > 0);
      REQUIRE(evaluate_program(problem.program) == static_cast<double>(problem.answer));
    }
  }
}

TEST_CASE("the sets of word problems share no question, and each is varied") {
  std::map<std::string, ProblemSet> owners;
  for (const ProblemSet set : {ProblemSet::kTrain, ProblemSet::kValid, ProblemSet::kTest}) {
    std::set<std::string> structures;
    for (int64_t index = 0; index < 3000; ++index) {
      WordProblem problem = word_problem(set, index);
      REQUIRE(owners.emplace(problem.question, set).first->second == set);
      std::erase_if(problem.program, [](char c) { return c >= '0' && c <= '9'; });
      structures.insert(problem.program);
    }
    CHECK(structures.size() == 16);
  }
  CHECK(owners.size() > 8900);
}

TEST_CASE("word problems are the same in every build") {
  CHECK(word_problem(ProblemSet::kTrain, 0).question ==
        "Ken has 9 boxes of 11 plums, gives 7 to Sam and loses 7. How many plums are left?");
  CHECK(word_problem(ProblemSet::kTest, 5).answer == 21);
}

TEST_CASE("the evaluator follows Python's arithmetic") {
  CHECK(evaluate_body("return 2 + 3 * 4 - (1 - 2)") == 15);
  CHECK(evaluate_body("return 7 / 2") == 3.5);
  CHECK(evaluate_body("return -7 // 2") == -4);
  CHECK(evaluate_body("return -7 % 3") == 2);
  CHECK(evaluate_body("return 1 // (1 / 10)") == 9);
  CHECK(evaluate_body("a = 1  # one\n\n    a = a + 1\n    return a\n    return missing\n") == 2);
}

TEST_CASE("the evaluator gives nothing for a broken program") {
  for (const char* body :
       {"", "a = 1", "return", "return missing", "return 1 // 0", "return 1 / 0", "return 07", "return 1 2",
        "return (1", "return 1\n    a = = 2", "a = 1\n     return a", "a = 1\nreturn a",
        "in = 1\n    return in", "return 99999999 * 99999999 * 99"}) {
    INFO(body);
    CHECK(!evaluate_body(body));
  }
  CHECK(!evaluate_program("def other():\n    return 1"));
  CHECK(!evaluate_body("return " + std::string(100000, '(')));
}

}  // namespace
}  // namespace dlm
