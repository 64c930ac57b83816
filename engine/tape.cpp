#include <algorithm>

#include "engine/tape.h"
#include "engine/tensor.h"
#include "engine/tools/finite_watch.h"
#include "engine/tools/op_watch.h"

namespace dlm {
namespace {

thread_local Tape* innermost = nullptr;

}  // namespace

Tape::Tape(Mode mode) : mode_(mode), outer_(innermost) { innermost = this; }

Tape::~Tape() { innermost = outer_; }

bool Tape::recording() { return innermost != nullptr && innermost->mode_ == kRecord; }

bool Tape::is_paused() { return innermost != nullptr && innermost->mode_ == kPause; }

void Tape::record(std::function<void()> step) {
  if (OpWatch::active != nullptr) step = OpWatch::active->on_record(std::move(step));
  innermost->steps_.push_back(std::move(step));
}

void Tape::backward() {
  const Tape unrecorded(kBackward);
  for (; !steps_.empty(); steps_.pop_back()) steps_.back()();
}

// Knowing which regions are still unwritten lets the first contribution overwrite, with no zeroing before it.
struct Gradient::Slot {
  Device* device;
  int64_t rows, cols;
  DType dtype;
  Tensor buffer;
  std::vector<Region> unwritten;

  Tensor part(const Region& region) {
    if (!buffer) {
      buffer = Tensor(*device, rows, cols, dtype);
      unwritten = {{0, rows, 0, cols}};
    }
    Tensor values = buffer.row_range(region.first_row, region.rows).col_range(region.first_col, region.cols);
    if (FiniteWatch* watch = FiniteWatch::active()) watch->note(values);
    return values;
  }

  // Marks `region` as written, and returns those pieces of it that were not.
  std::vector<Region> claim(const Region& region) {
    std::vector<Region> fresh, rest;
    for (const Region& old : unwritten) {
      const int64_t top = std::max(old.first_row, region.first_row);
      const int64_t bottom = std::min(old.first_row + old.rows, region.first_row + region.rows);
      const int64_t left = std::max(old.first_col, region.first_col);
      const int64_t right = std::min(old.first_col + old.cols, region.first_col + region.cols);
      if (top >= bottom || left >= right) {
        rest.push_back(old);
        continue;
      }
      fresh.push_back({top, bottom - top, left, right - left});
      for (const Region& around : {Region{old.first_row, top - old.first_row, old.first_col, old.cols},
                                   Region{bottom, old.first_row + old.rows - bottom, old.first_col, old.cols},
                                   Region{top, bottom - top, old.first_col, left - old.first_col},
                                   Region{top, bottom - top, right, old.first_col + old.cols - right}}) {
        if (around.rows > 0 && around.cols > 0) rest.push_back(around);
      }
    }
    unwritten = std::move(rest);
    return fresh;
  }
};

Accum Gradient::accumulate() const {
  if (!slot_) return {};
  Accum target = slot_->part(region_);
  const std::vector<Region> fresh = slot_->claim(region_);
  int64_t fresh_size = 0;
  for (const Region& piece : fresh) fresh_size += piece.rows * piece.cols;
  target.add = fresh_size < target.size();
  if (target.add) {
    for (const Region& piece : fresh) fill_zero(slot_->part(piece));
  }
  return target;
}

Tensor Gradient::peek() const {
  if (!slot_) return {};
  Tensor values = slot_->part(region_);
  for (const Region& piece : slot_->claim(region_)) fill_zero(slot_->part(piece));
  return values;
}

Tensor Gradient::take() const {
  Tensor values = peek();
  if (slot_) slot_->buffer = {};
  return values;
}

bool Gradient::adopt(const Tensor& values) const {
  if (slot_->buffer || values.rows() != slot_->rows || values.cols() != slot_->cols ||
      values.dtype() != slot_->dtype) {
    return false;
  }
  slot_->buffer = values;
  slot_->unwritten.clear();
  return true;
}

void Gradient::forget() const { slot_->unwritten = {{0, slot_->rows, 0, slot_->cols}}; }

Gradient Tensor::track() {
  if (!*this) return {};
  gradient_.slot_ =
      std::make_shared<Gradient::Slot>(Gradient::Slot{device_, rows(), cols(), dtype(), {}, {}});
  gradient_.region_ = {0, rows(), 0, cols()};
  return gradient_;
}

void Tensor::track_into(const Tensor& buffer) {
  expect_shape("track_into: the buffer", buffer, rows(), cols());
  track();
  gradient_.slot_->dtype = buffer.dtype();
  gradient_.slot_->buffer = buffer;
}

}  // namespace dlm
