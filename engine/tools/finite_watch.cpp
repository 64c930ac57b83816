#include "engine/tools/finite_watch.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/memory/transfer.h"

namespace dlm {
namespace {

thread_local FiniteWatch* searching = nullptr;

}  // namespace

FiniteWatch::FiniteWatch() { searching = this; }

FiniteWatch::~FiniteWatch() { searching = nullptr; }

FiniteWatch* FiniteWatch::active() { return searching; }

// Whatever the block held before would be taken for a result.
void FiniteWatch::note_new(const Tensor& tensor) {
  if (open_ops_ == 0) fill_zero(tensor);
  note(tensor);
}

void FiniteWatch::note(const Tensor& tensor) {
  if (open_ops_ == 0) results_.push_back(tensor.detached());
}

void FiniteWatch::end_op(const char* name) {
  if (--open_ops_ > 0) return;
  const std::vector<Tensor> results = std::exchange(results_, {});
  if (std::all_of(results.begin(), results.end(), is_finite)) return;
  culprit_ = name;
  searching = nullptr;
}

bool is_finite(const Tensor& tensor) {
  View view = tensor;
  if (view.size() == 0 || (view.dtype != DType::kF32 && view.dtype != DType::kBf16)) return true;
  if (const int64_t half = view.cols / 2; view.cols > kPieceValues)
    return is_finite(tensor.col_range(0, half)) && is_finite(tensor.col_range(half, view.cols - half));
  std::vector<char> bytes(((view.rows - 1) * view.stride + view.cols) * size_of(view.dtype));
  tensor.device().download(bytes.data(), view.data, std::ssize(bytes));
  view.data = bytes.data();
  for (int64_t r = 0; r < view.rows; ++r) {
    for (int64_t c = 0; c < view.cols; ++c) {
      if (!std::isfinite(view.get(r, c))) return false;
    }
  }
  return true;
}

}  // namespace dlm
