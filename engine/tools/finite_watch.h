#pragma once

#include <string>
#include <vector>

#include "engine/tensor.h"

namespace dlm {

// While one lives, each op's results are copied to the host and searched for infinities and NaNs, which is
// slow. An op's results are the tensors made and the gradients opened since the op before it.
class FiniteWatch {
 public:
  FiniteWatch();
  FiniteWatch(const FiniteWatch&) = delete;
  FiniteWatch& operator=(const FiniteWatch&) = delete;
  ~FiniteWatch();

  // The first op with such a result. Empty if there was none.
  const std::string& culprit() const { return culprit_; }

  // For the engine. `active` is null unless a watch is still searching.
  static FiniteWatch* active();
  void note_new(const Tensor& tensor);
  void note(const Tensor& tensor);
  void begin_op() { ++open_ops_; }
  void end_op(const char* name);

 private:
  std::vector<Tensor> results_;
  int open_ops_ = 0;  // what a kernel takes or runs counts as part of that kernel
  std::string culprit_;
};

// Waits for the device. True of integers.
bool is_finite(const Tensor& tensor);

}  // namespace dlm
