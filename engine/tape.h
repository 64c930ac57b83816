#pragma once

#include <functional>
#include <vector>

#include "engine/tensor.h"

namespace dlm {

// While a tape lives, ops on tracked tensors record their backward steps on it. Tapes nest.
class Tape {
 public:
  enum Mode { kRecord, kPause, kBackward };

  explicit Tape(Mode mode = kRecord);
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  ~Tape();

  // Runs the steps in reverse. Each is dropped as soon as it has run, and with it the tensors it saved.
  void backward();

  // Whether an op on these inputs should record a step.
  template <class... Tensors>
  static bool wants(const Tensors&... inputs) {
    return recording() && (static_cast<bool>(inputs.gradient()) || ...);
  }
  static void record(std::function<void()> step);
  static bool is_paused();

 private:
  static bool recording();

  Mode mode_;
  Tape* outer_;
  std::vector<std::function<void()>> steps_;
};

}  // namespace dlm
