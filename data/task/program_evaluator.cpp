// Runs the built-in task's subset of Python: the function simple_math_problem(), whose body is
// assignments and returns over integers, + - * / // % and parentheses, with comments and blank lines.
// Whatever it accepts, Python accepts with the same result.
#include <algorithm>
#include <cmath>
#include <map>

#include "data/readers/text_stream.h"
#include "data/task/word_problems.h"

namespace dlm {
namespace {

constexpr int kDeepestNesting = 50;
constexpr double kFirstInexact = 0x1p53;  // below it, doubles are as exact as Python's integers

constexpr std::string_view kKeywords[] = {
    "False", "None",     "True",  "and",    "as",   "assert", "async",  "await",    "break",
    "class", "continue", "def",   "del",    "elif", "else",   "except", "finally",  "for",
    "from",  "global",   "if",    "import", "in",   "is",     "lambda", "nonlocal", "not",
    "or",    "pass",     "raise", "return", "try",  "while",  "with",   "yield",    "__debug__"};

using Variables = std::map<std::string_view, double>;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_word_character(char c) {
  return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}
bool is_name(std::string_view word) {
  return !word.empty() && !is_digit(word[0]) &&
         std::count(std::begin(kKeywords), std::end(kKeywords), word) == 0;
}

// An error at run time is NaN, which every operator passes on.
double exact_or_error(double value) { return std::abs(value) < kFirstInexact ? value : NAN; }

// Python's remainder has the divisor's sign, and its quotient is rounded down to match.
double modulo(double x, double y) {
  const double rest = std::fmod(x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

double floor_divide(double x, double y) {
  const double rest = std::fmod(x, y);
  const double quotient = (x - rest) / y - (rest != 0 && (rest < 0) != (y < 0) ? 1 : 0);
  const double whole = std::floor(quotient);
  return quotient - whole > 0.5 ? whole + 1 : whole;
}

// Parses and evaluates one line, by recursive descent.
class Line {
 public:
  Line(std::string_view text, const Variables& variables) : rest_(text), variables_(variables) {}

  bool take(std::string_view symbol) {
    skip_spaces();
    if (!rest_.starts_with(symbol)) return false;
    rest_.remove_prefix(symbol.size());
    return true;
  }

  std::string_view word() {
    skip_spaces();
    const std::string_view found =
        rest_.substr(0, std::find_if_not(rest_.begin(), rest_.end(), is_word_character) - rest_.begin());
    rest_.remove_prefix(found.size());
    return found;
  }

  double sum(int depth = 0) {
    double value = product(depth);
    while (true) {
      if (take("+")) {
        value = exact_or_error(value + product(depth));
      } else if (take("-")) {
        value = exact_or_error(value - product(depth));
      } else {
        return value;
      }
    }
  }

  // Whether the whole line has been read, with no syntax error.
  bool finished() {
    skip_spaces();
    return well_formed_ && (rest_.empty() || rest_[0] == '#');
  }

 private:
  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size())); }

  double product(int depth) {
    double value = factor(depth);
    while (true) {
      if (take("*")) {
        value *= factor(depth);
      } else if (take("//")) {
        value = floor_divide(value, factor(depth));
      } else if (take("/")) {
        value /= factor(depth);
      } else if (take("%")) {
        value = modulo(value, factor(depth));
      } else {
        return value;
      }
      value = exact_or_error(value);
    }
  }

  double factor(int depth) {
    if (depth > kDeepestNesting) return syntax_error();
    if (take("-")) return -factor(depth + 1);
    if (take("+")) return factor(depth + 1);
    if (take("(")) {
      const double value = sum(depth + 1);
      return take(")") ? value : syntax_error();
    }
    const std::string_view text = word();
    if (!is_name(text)) return integer(text);
    const auto variable = variables_.find(text);
    return variable == variables_.end() ? NAN : variable->second;
  }

  double integer(std::string_view digits) {
    if (digits.empty() || !std::all_of(digits.begin(), digits.end(), is_digit)) return syntax_error();
    double value = 0;
    for (const char digit : digits) value = value * 10 + (digit - '0');
    if (value >= kFirstInexact || (digits[0] == '0' && value != 0))
      return syntax_error();  // as is 07 in Python
    return value;
  }

  double syntax_error() {
    well_formed_ = false;
    rest_ = {};
    return NAN;
  }

  std::string_view rest_;
  const Variables& variables_;
  bool well_formed_ = true;
};

}  // namespace

std::optional<double> evaluate_program(std::string_view program) {
  const auto is_plain = [](char c) { return c == '\n' || (c >= ' ' && c <= '~'); };
  if (!std::all_of(program.begin(), program.end(), is_plain)) return std::nullopt;

  Variables variables;
  std::optional<double> result;
  bool seen_header = false;
  size_t body_indent = 0;
  while (!program.empty()) {
    const std::string_view text = take_line(program);
    Line line(text, variables);
    if (line.finished()) continue;
    const size_t indent = text.find_first_not_of(' ');
    const std::string_view first = line.word();

    if (!seen_header) {
      seen_header = indent == 0 && first == "def" && line.word() == "simple_math_problem" && line.take("(") &&
                    line.take(")") && line.take(":") && line.finished();
      if (!seen_header) return std::nullopt;
      continue;
    }
    if (body_indent == 0) body_indent = indent;
    if (indent == 0 || indent != body_indent) return std::nullopt;
    if (first != "return" && !(is_name(first) && line.take("="))) return std::nullopt;
    const double value = line.sum();
    if (!line.finished()) return std::nullopt;
    if (result) continue;  // lines after a return are parsed and never run
    if (std::isnan(value)) return std::nullopt;
    if (first == "return") {
      result = value;
    } else {
      variables[first] = value;
    }
  }
  return result;
}

}  // namespace dlm
