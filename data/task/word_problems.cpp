#include "data/task/word_problems.h"

#include <array>
#include <span>

#include "data/io/stable_hash.h"

namespace dlm {
namespace {

using Words = std::span<const std::string_view>;

constexpr std::string_view kNames[] = {"Tom", "Mia",  "Ben",  "Ana",  "Sam",  "Lily", "Omar", "Zoe",
                                       "Raj", "Emma", "Leo",  "Sara", "Ken",  "Nina", "Jack", "Ivy",
                                       "Ali", "Rosa", "Hugo", "Mei",  "Noah", "Tara", "Ivan", "Kate"};
constexpr std::string_view kItems[] = {"apples",   "pencils", "books",   "cookies", "stickers",
                                       "marbles",  "cards",   "shells",  "stamps",  "oranges",
                                       "balloons", "candles", "eggs",    "toys",    "buttons",
                                       "flowers",  "muffins", "crayons", "beads",   "plums"};
constexpr std::string_view kPlaces[] = {"market", "school", "park", "fair", "shop",
                                        "farm",   "beach",  "club", "camp", "museum"};
constexpr std::string_view kContainers[] = {"boxes", "bags", "baskets", "crates", "packs", "trays"};
// Sentences whose number #e plays no part in the answer.
constexpr std::string_view kAsides[] = {"#N is #e years old. ", "#N lives at number #e. ",
                                        "It is #e degrees outside. "};

// One kind of problem. In its texts #a to #d are the numbers, #N and #M two people, #I an item,
// #P a place and #C a container.
struct Structure {
  std::array<std::string_view, 3> phrasings;
  std::string_view body;
  std::array<int, 4> largest;                 // each number is from 2 to this
  int (*answer)(int a, int b, int c, int d);  // not positive where the numbers make no sense
};

constexpr int exact_quotient(int dividend, int divisor) {
  return dividend % divisor == 0 ? dividend / divisor : 0;
}

constexpr Structure kStructures[] = {
    {{"#N has #a #I and finds #b more at the #P. How many #I does #N have now?",
      "#N had #a #I. Then #M gave #N #b more. How many #I does #N have now?",
      "#N gets #b new #I at the #P, and already had #a. How many does #N have now?"},
     "start = #a\ngained = #b\nreturn start + gained",
     {99, 50},
     [](int a, int b, int, int) { return a + b; }},
    {{"#N has #a #I and gives #b of them to #M. How many #I are left?",
      "#N took #a #I to the #P and lost #b of them. How many #I are left?",
      "#N gives away #b of the #a #I from the #P. How many #I remain?"},
     "start = #a\ngone = #b\nreturn start - gone",
     {99, 50},
     [](int a, int b, int, int) { return a - b; }},
    {{"#N has #a #C with #b #I in each. How many #I are there in all?",
      "At the #P, #N fills #a #C with #b #I each. How many #I is that?",
      "#N packs #b #I into each of #a #C. How many #I does #N pack?"},
     "groups = #a\neach = #b\nreturn groups * each",
     {12, 30},
     [](int a, int b, int, int) { return a * b; }},
    {{"#N shares #a #I equally among #b friends. How many #I does each friend get?",
      "#N splits #a #I evenly between #b children at the #P. How many does each get?",
      "#N has #b friends who share #a #I equally. How many #I does each one get?"},
     "total = #a\npeople = #b\nreturn total // people",
     {99, 9},
     [](int a, int b, int, int) { return exact_quotient(a, b); }},
    {{"#N has #a #I and #M has #b. How many more #I does #N have than #M?",
      "#N sold #a #I at the #P and #M sold #b. How many fewer did #M sell?",
      "#M counts #b #I, but #N counts #a. How many more does #N count?"},
     "larger = #a\nsmaller = #b\nreturn larger - smaller",
     {99, 60},
     [](int a, int b, int, int) { return a - b; }},
    {{"#N has #a #I, buys #b more and gives #c to #M. How many #I are left?",
      "#N had #a #I, won #b at the #P and then lost #c. How many #I are left?",
      "#N starts with #a #I, gets #b from #M and sells #c. How many remain?"},
     "start = #a\ngained = #b\ngone = #c\nreturn start + gained - gone",
     {60, 20, 20},
     [](int a, int b, int c, int) { return a + b - c; }},
    {{"#N collects #a #I on Monday, #b on Tuesday and #c on Friday. How many is that in all?",
      "#N has #a red, #b green and #c blue #I. How many #I does #N have in all?",
      "#N brings #a #I to the #P, #M brings #b and a teacher brings #c. How many are there?"},
     "first = #a\nsecond = #b\nthird = #c\nreturn first + second + third",
     {30, 20, 20},
     [](int a, int b, int c, int) { return a + b + c; }},
    {{"#N has #a #C of #b #I and #c loose #I. How many #I does #N have?",
      "#N buys #a #C with #b #I each, and #M adds #c more. How many #I are there?",
      "#N has #c spare #I and gets #a #C of #b. How many #I is that altogether?"},
     "packed = #a * #b\nloose = #c\nreturn packed + loose",
     {9, 20, 20},
     [](int a, int b, int c, int) { return a * b + c; }},
    {{"#N has #a dollars and buys #b #I for #c dollars each. How much money is left?",
      "#N takes #a dollars to the #P and buys #b #I at #c dollars each. How much is left?",
      "#N buys #b #I for #c dollars each and pays with #a dollars. What is the change?"},
     "money = #a\ncost = #b * #c\nreturn money - cost",
     {99, 9, 9},
     [](int a, int b, int c, int) { return a - b * c; }},
    {{"#N has #a #I. #M has #b times as many. How many #I do they have together?",
      "#N sells #a #I at the #P and #M sells #b times as many. How many do both sell?",
      "#M has #b times as many #I as #N, who has #a. How many do they have together?"},
     "first = #a\nsecond = first * #b\nreturn first + second",
     {40, 9},
     [](int a, int b, int, int) { return a * (b + 1); }},
    {{"#N has #a #I. #M has #b fewer than #N. How many #I do they have together?",
      "#N finds #a #I at the #P and #M finds #b fewer. How many do both find?",
      "#M has #b fewer #I than #N, who has #a. How many do they have together?"},
     "first = #a\nsecond = first - #b\nreturn first + second",
     {70, 20},
     [](int a, int b, int, int) { return a > b ? 2 * a - b : 0; }},
    {{"#N has #a #I, keeps #b and shares the rest among #c friends. How many does each get?",
      "Of #a #I, #N sets #b aside and puts the rest evenly in #c #C. How many go in each?",
      "#N gives #b of #a #I to #M and splits the rest into #c equal piles. How big is a pile?"},
     "rest = #a - #b\nparts = #c\nreturn rest // parts",
     {80, 15, 9},
     [](int a, int b, int c, int) { return exact_quotient(a - b, c); }},
    {{"#N has #a #I and #M has #b. They pack them in #C of #c. How many #C do they fill?",
      "#N makes #a #I today and #b tomorrow, and puts them in #C of #c. How many #C is that?",
      "The #P sells #I in #C of #c. #N needs #a and #M needs #b. How many #C do they buy?"},
     "total = #a + #b\nsize = #c\nreturn total // size",
     {50, 30, 9},
     [](int a, int b, int c, int) { return exact_quotient(a + b, c); }},
    {{"#N earns #a dollars an hour and works #b hours a day for #c days. How much does #N earn?",
      "The #P pays #N #a dollars an hour, #b hours a day, for #c days. What is the total pay?",
      "For #c days, #N works #b hours a day at #a dollars an hour. How much does #N earn?"},
     "daily = #a * #b\ndays = #c\nreturn daily * days",
     {30, 9, 14},
     [](int a, int b, int c, int) { return a * b * c; }},
    {{"#N buys #a #I at #b dollars each and #c tickets at #d dollars each. What is the total cost?",
      "At the #P, #N sells #a #I for #b dollars each and #c hats for #d each. How much is that?",
      "#N orders #a small #I at #b dollars and #c large ones at #d dollars. What is the bill?"},
     "first = #a * #b\nsecond = #c * #d\nreturn first + second",
     {12, 9, 9, 15},
     [](int a, int b, int c, int d) { return a * b + c * d; }},
    {{"#N has #a #C of #b #I, gives #c to #M and loses #d. How many #I are left?",
      "#N brings #a #C of #b #I to the #P, sells #c and gives away #d. How many remain?",
      "#N opens #a #C with #b #I each. #M takes #c and a friend takes #d. How many are left?"},
     "total = #a * #b\ngone = #c + #d\nreturn total - gone",
     {9, 15, 12, 9},
     [](int a, int b, int c, int d) { return a * b - c - d; }},
};

// SplitMix64. Integer arithmetic alone, so every platform generates the same problems.
class Dice {
 public:
  explicit Dice(uint64_t seed) : state_(scramble(seed)) {}
  int below(size_t count) { return static_cast<int>(scramble(state_ += 0x9e3779b97f4a7c15) % count); }
  int between(int low, int high) { return low + below(high - low + 1); }
  std::string_view pick(Words words) { return words[below(words.size())]; }

 private:
  uint64_t state_;
};

// What the placeholders of one problem stand for.
struct Cast {
  std::array<int, 5> numbers{};
  std::string_view name, other_name, item, place, container;
};

Cast draw_cast(const Structure& structure, Dice& dice) {
  Cast cast;
  for (size_t i = 0; i < structure.largest.size() && structure.largest[i] > 0; ++i) {
    cast.numbers[i] = dice.between(2, structure.largest[i]);
  }
  cast.numbers.back() = dice.between(7, 35);
  cast.name = dice.pick(kNames);
  do {
    cast.other_name = dice.pick(kNames);
  } while (cast.other_name == cast.name);
  cast.item = dice.pick(kItems);
  cast.place = dice.pick(kPlaces);
  cast.container = dice.pick(kContainers);
  return cast;
}

std::string placeholder_text(char letter, const Cast& cast) {
  if (letter == 'N') return std::string(cast.name);
  if (letter == 'M') return std::string(cast.other_name);
  if (letter == 'I') return std::string(cast.item);
  if (letter == 'P') return std::string(cast.place);
  if (letter == 'C') return std::string(cast.container);
  return std::to_string(cast.numbers.at(letter - 'a'));
}

// Fills in the placeholders, and indents each new line as a function's body.
std::string expand(std::string_view pattern, const Cast& cast) {
  std::string text;
  for (size_t i = 0; i < pattern.size(); ++i) {
    if (pattern[i] == '#') {
      text += placeholder_text(pattern[++i], cast);
    } else {
      text += pattern[i];
      if (pattern[i] == '\n') text += "    ";
    }
  }
  return text;
}

// The text alone decides, so the sets are disjoint however a question came about.
ProblemSet set_of(std::string_view question) {
  const uint64_t tenth = stable_hash(question) % 10;
  return tenth == 0 ? ProblemSet::kTest : tenth == 1 ? ProblemSet::kValid : ProblemSet::kTrain;
}

}  // namespace

WordProblem word_problem(ProblemSet set, int64_t index) {
  Dice dice(static_cast<uint64_t>(index) * 3 + static_cast<uint64_t>(set));
  // Chosen before any retry, so that structures whose numbers are often unfit are no rarer than others.
  const Structure& structure = kStructures[dice.below(std::size(kStructures))];
  const std::string_view phrasing = dice.pick(structure.phrasings);
  const std::string_view aside = dice.below(8) == 0 ? dice.pick(kAsides) : "";
  while (true) {
    const Cast cast = draw_cast(structure, dice);
    const int answer = structure.answer(cast.numbers[0], cast.numbers[1], cast.numbers[2], cast.numbers[3]);
    if (answer <= 0) continue;
    std::string question = expand(aside, cast) + expand(phrasing, cast);
    if (set_of(question) != set) continue;
    return {std::move(question), "def simple_math_problem():\n    " + expand(structure.body, cast), answer};
  }
}

}  // namespace dlm
