#include <algorithm>
#include <new>

#include "engine/cuda/column_sum.h"
#include "engine/cuda/kernel.cuh"
#include "ops/schedule/curve.h"
#include "ops/schedule/schedule.h"

namespace dlm {
namespace {

// A thread takes a row, in double. The curve and a thread's sums are some 50 doubles each, too many for
// registers, so both live in shared memory.

constexpr int kForwardThreads = 256, kBackwardThreads = 64;
constexpr int kUnits = ScheduleCurve::kUnits, kGradientCount = ScheduleCurve::kGradientCount;
static_assert(kGradientCount <= kBackwardThreads, "each parameter's gradient is added up by one thread");

// Room in shared memory for an object that has a constructor.
template <class T>
struct Room {
  alignas(T) unsigned char bytes[sizeof(T)];
  __device__ T& object() { return *reinterpret_cast<T*>(bytes); }
};

// Every thread of the block calls it.
__device__ __forceinline__ const ScheduleCurve& shared_curve(const In& ends, const In& shape) {
  auto& curve = static_shared<Room<ScheduleCurve>>();
  if (threadIdx.x == 0) new (curve.bytes) ScheduleCurve(ends.row<float>(0), shape.row<float>(0));
  __syncthreads();
  return curve.object();
}

__global__ void schedule_forward(ScheduleForward op) {
  const ScheduleCurve& curve = shared_curve(op.ends, op.shape);
  const int64_t row = thread_in_grid();
  if (row >= op.u.rows) return;
  const ScheduleCurve::Point point = curve.at(op.u.get(row));
  op.gamma.put(row, 0, static_cast<float>(point.gamma));
  op.snr_slope.put(row, 0, static_cast<float>(point.snr_slope));
}

struct BlockSums {
  struct {
    Room<ScheduleCurve::Sums> sums;
    double padding;  // with an odd number of doubles each, neighbouring threads use different banks
  } of_thread[kBackwardThreads];
};

// A block leaves its rows' part of the gradient in its row of `parts`. The normalisation's share cancels much
// of each sum, so it goes in before the rounding to fp32.
__global__ void schedule_backward(ScheduleBackward op, Out parts) {
  const ScheduleCurve& curve = shared_curve(op.ends, op.shape);
  auto& block = static_shared<BlockSums>();
  ScheduleCurve::Sums& sums = *new (block.of_thread[threadIdx.x].sums.bytes) ScheduleCurve::Sums;
  for (int64_t row = thread_in_grid(); row < op.u.rows; row += threads_in_grid()) {
    const float* loss = op.losses ? op.losses.row<float>(row) : nullptr;
    curve.add_row(op.u.get(row), op.dgamma.get(row), op.dsnr_slope.get(row), loss, sums);
  }
  curve.finish(sums);
  __syncthreads();

  if (threadIdx.x >= kGradientCount) return;
  double part = 0;
  for (auto& thread : block.of_thread) part += thread.sums.object().gradient[threadIdx.x];
  parts.put(blockIdx.x, threadIdx.x, static_cast<float>(part));
}

void forward(Cuda& gpu, const ScheduleForward& op) {
  expect(op.shape.stride == kUnits, "schedule: the shape must be dense");
  gpu.launch(schedule_forward, Blocks{ceil_div(op.u.rows, kForwardThreads)}, Threads{kForwardThreads}, op);
}

void backward(Cuda& gpu, const ScheduleBackward& op) {
  const int64_t blocks = std::min<int64_t>(ceil_div(op.u.rows, kBackwardThreads), kColumnSumStrip);
  const Tensor parts(gpu, blocks, kGradientCount);
  gpu.launch(schedule_backward, Blocks{blocks}, Threads{kBackwardThreads}, op, parts.view());
  sum_columns(gpu, parts.col_range(0, 2), op.dends);
  for (int64_t row = 0; row < op.dshape.rows; ++row) {
    sum_columns(gpu, parts.col_range(2 + row * kUnits, kUnits), op.dshape.row_range(row, 1));
  }
}

const bool registered = add_kernels<forward, backward>("cuda");

}  // namespace
}  // namespace dlm
