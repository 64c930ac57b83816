#pragma once

#include <functional>

#include "models/clocks.h"

namespace dlm {

// The pictures of a method that dlm report draws, for a short text.
struct Figures {
  std::string title;  // the method, with the settings that tell its variants apart

  // What each row of a training sequence attends to. The clean rows come first, and start with the prompt.
  struct Attention {
    int prompt = 0, clean = 0, noisy = 0;
    std::vector<Visible> visible;
    std::string remark;
  } mask;

  // Each position's noise time at each step of sampling.
  struct Ladder {
    std::vector<std::vector<double>> times;
    std::string remark;
  } ladder;

  struct Schedule {
    std::string title, x, y;
    std::function<double(double)> at;  // from 0 to 1; absent if there is no schedule
    bool is_learned = false;           // then `at` reads the model's present weights
  } schedule;
};

// Which rows a training sequence has.
enum class TrainingRows { kClean, kNoisy, kBoth, kBothAndNextToken };

// The mask and the ladder of a method whose positions follow this clock.
Figures figures_under(const Clock& clock, TrainingRows rows, const TextShape& text, std::string title);

}  // namespace dlm
