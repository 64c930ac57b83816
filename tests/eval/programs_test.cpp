#include "eval/programs/programs.h"

#include <algorithm>
#include <random>

#include "data/task/word_problems.h"
#include "tests/catch.h"

namespace dlm {
namespace {

std::string random_expression(std::mt19937& random, int depth) {
  constexpr const char* kOperators[] = {" + ", " - ", " * ", " / ", " // ", " % ", " * -"};
  if (depth == 0) return std::to_string(random() % 30);
  std::string text = random_expression(random, depth - 1);
  text += kOperators[random() % std::size(kOperators)];
  text += random_expression(random, random() % depth);
  return random() % 2 == 0 ? text : "(" + text + ")";
}

TEST_CASE("expected answers are read as people write them") {
  CHECK(expected_number("18") == 18);
  CHECK(expected_number(" -$2,125.5\n") == -2125.5);
  CHECK(expected_number("She has 3 + 4 = 7.\n#### 2,125") == 2125);
  for (const char* answer : {"", "####", "seven", "3 apples", "nan", "def simple_math_problem(): return 1"}) {
    CHECK(!expected_number(answer));
  }
}

TEST_CASE("the built-in evaluator agrees with Python") {
  std::mt19937 random(1);
  std::vector<std::string> programs;
  constexpr size_t kWellFormed = 200;
  while (programs.size() < kWellFormed) {
    programs.push_back(word_problem(ProblemSet::kTest, programs.size()).program);
    programs.push_back("def simple_math_problem():\n    return " + random_expression(random, 4));
  }
  for (size_t i = 0; i < 300; ++i) {  // slips such as a model makes
    constexpr std::string_view kSlips = "  \n0123+-*/%()=a#";
    std::string program = programs[i % kWellFormed];
    const size_t at = program.size() - 1 - random() % std::min<size_t>(program.size(), 45);
    program[at] = kSlips[random() % kSlips.size()];
    programs.push_back(program);
  }

  const std::vector<ProgramResult> python =
      run_programs(programs, {.seconds = 0.2, .allow_unconfined = true});
  size_t accepted = 0;
  for (size_t i = 0; i < programs.size(); ++i) {
    INFO(programs[i] << '\n' << python[i].failure);
    const std::optional<double> ours = evaluate_program(programs[i]);
    accepted += ours.has_value();
    if (ours || i < kWellFormed) CHECK(ours == python[i].value);  // a slip may leave the subset, as ** does
  }
  CHECK(accepted > kWellFormed);
}

}  // namespace
}  // namespace dlm
