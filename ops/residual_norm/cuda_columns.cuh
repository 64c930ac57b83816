#pragma once

// A thread's eight columns of the operands. Absent operands, and columns past the end, read as zeros. The
// kernels are written once over these two classes.

#include <algorithm>

#include "engine/cuda/kernel.cuh"

namespace dlm::residual {

// For whole, aligned vectors whose types are known, which is every full-size model's case. No load is used
// inside the branch that guards it, so all of a row's loads are in flight at once.
template <class Compute>
struct TypedColumns {
  static constexpr bool kSliced = false;
  int64_t col;

  __device__ __forceinline__ Float8 fp32(const View& view, int64_t row = 0) const {
    float4 low{}, high{};
    if (col < view.cols) {
      low = *reinterpret_cast<const float4*>(view.row<float>(row) + col);
      high = *reinterpret_cast<const float4*>(view.row<float>(row) + col + 4);
    }
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  __device__ __forceinline__ Float8 compute(const View& view, int64_t row) const {
    if constexpr (std::is_same_v<Compute, float>) return fp32(view, row);
    uint4 pairs{};
    if (col < view.cols) pairs = *reinterpret_cast<const uint4*>(view.row<uint16_t>(row) + col);
    return widen8(pairs);
  }

  __device__ __forceinline__ void fetch_early(const View& view, int64_t row) const {
    if (col < view.cols) prefetch(view.block(row, 1, col, 8).data);
  }

  // These overwrite.
  __device__ __forceinline__ void put_fp32(const View& view, int64_t row, const Float8& values) const {
    if (col < view.cols) store_vector(view.row<float>(row) + col, values);
  }
  __device__ __forceinline__ void put_compute(const View& view, int64_t row, const Float8& values) const {
    if (col < view.cols) store_vector(view.row<Compute>(row) + col, values);
  }
};

// For any width, type and alignment. `put_compute` adds where its view says so.
struct AnyColumns {
  static constexpr bool kSliced = true;
  int64_t col;

  __device__ __forceinline__ Float8 fp32(const View& view, int64_t row = 0) const {
    return view ? load8(view.row<float>(row) + col, view.cols - col, 0) : Float8{};
  }
  __device__ __forceinline__ Float8 compute(const View& view, int64_t row) const {
    return view ? load8(view, row, col) : Float8{};
  }
  __device__ __forceinline__ void put_fp32(const View& view, int64_t row, const Float8& values) const {
    if (view) store8(view.row<float>(row) + col, view.cols - col, values);
  }
  __device__ __forceinline__ void put_compute(const View& view, int64_t row, const Float8& values) const {
    if (view) store8(view, row, col, values);
  }
};

inline bool are_whole_vectors(std::initializer_list<View> views) {
  return std::ranges::all_of(views, [](const View& view) {
    return view.cols % 8 == 0 && view.stride % 8 == 0 && reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
  });
}

}  // namespace dlm::residual
