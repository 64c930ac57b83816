#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

// How a recipe's keys are declared, by the methods here and by train/ for the tables that they share.
namespace dlm {

// What a key is, beside its range.
enum KeyFact : unsigned {
  kOurs = 1 << 0,         // the papers have no such setting
  kSomeMethods = 1 << 1,  // a method reads it only if its record says so
  kMayChange = 1 << 2,    // a run may resume with another value

  // What --init does with it.
  kAsParent = 1 << 3,         // it is always the parent's
  kAsNextToken = 1 << 4,      // it is the parent's, if that is a next-token model or a pretrained one
  kMatchesParent = 1 << 5,    // otherwise it must be given as the parent's, although no tensor may show it
  kShapesTensors = 1 << 6,    // it may explain why a tensor does not fit
  kFirstWeights = 1 << 7,     // it only sets the first weights, so a user's value would be lost
  kWithTokenizer = 1 << 8,    // it made the parent's tokenizer or table
  kTunesPretrained = 1 << 9,  // a recipe's value is meant for random weights, and would wreck pretrained ones
  kFadesIn = 1 << 10,         // steps over which something fades in, which trained weights expect in full
  kFollowsPretrained =
      1 << 11,  // by default it is a pretrained parent's, unless that predicts the next token
};

// One key of a recipe, tied to its field.
struct RecipeKey {
  using Field = std::variant<bool*, int*, int64_t*, double*, std::string*, std::vector<std::string>*>;

  RecipeKey(std::string called, Field tied, const char* meaning, double from = 0, double to = 0,
            std::vector<std::string> allowed = {}, unsigned known = 0)
      : name(std::move(called)),
        field(tied),
        help(meaning),
        least(from),
        most(to),
        choices(std::move(allowed)),
        facts(known) {}
  RecipeKey(unsigned known, std::string called, Field tied, const char* meaning, double from = 0,
            double to = 0, std::vector<std::string> allowed = {})
      : RecipeKey(std::move(called), tied, meaning, from, to, std::move(allowed), known) {}

  bool is(unsigned fact) const { return (facts & fact) != 0; }

  std::string name;
  Field field;
  const char* help;
  double least, most;                // for a number
  std::vector<std::string> choices;  // for text; empty allows any
  unsigned facts;                    // of KeyFact
};
using RecipeKeys = std::vector<RecipeKey>;

constexpr double kWidest = 1 << 16, kLongest = 1 << 20, kMost = INT32_MAX, kBelowOne = 0.999999999;

inline RecipeKeys with_ours(RecipeKeys keys, const RecipeKeys& ours) {
  for (const RecipeKey& key : ours) keys.emplace_back(key).facts |= kOurs;
  return keys;
}

// A name that ends in a dot is a whole table.
using KeyNames = std::vector<std::string>;

inline bool is_listed(const KeyNames& list, const std::string& key) {
  return std::ranges::any_of(list, [&](const std::string& name) {
    return name.ends_with('.') ? key.starts_with(name) : key == name;
  });
}

// The keys have an effect only if the condition holds.
struct Scope {
  KeyNames keys;
  bool holds;
  std::string otherwise;
};
using Scopes = std::vector<Scope>;

}  // namespace dlm
