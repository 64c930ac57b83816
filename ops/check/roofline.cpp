#include "ops/check/roofline.h"

#include <algorithm>
#include <map>

#include "engine/kernel_table.h"
#include "ops/copy/copy.h"
#include "ops/matmul/matmul.h"

namespace dlm {
namespace {

constexpr int64_t kSmallestCopy = 256 << 10, kLargestCopy = 256 << 20, kLargestMatmul = 8192;
// Sizes stop growing at a round that takes this long, so that an emulator finishes too.
constexpr double kSlowRound = 0.1;

// Zeroed matrices outside the device's arena, whose peak belongs to what is being profiled.
class Matrices {
 public:
  Matrices(Device& device, int count, int64_t rows, int64_t cols, DType dtype)
      : device_(device), bytes_(count * rows * cols * size_of(dtype)), arena_(device), rows_(rows) {
    all_ = {arena_.take(bytes_), count * rows, cols, cols, dtype};
    device.zero(all_);
  }
  Matrices(const Matrices&) = delete;
  Matrices& operator=(const Matrices&) = delete;
  ~Matrices() { arena_.give_back(all_.data, bytes_); }

  View operator[](int index) const { return all_.row_range(index * rows_, rows_); }

  // Copies the first to the second, and returns the bytes moved.
  double copy(int64_t rounds) const {
    try {
      dispatch(device_, StreamCopy{(*this)[0], (*this)[1], rounds});
    } catch (const MissingKernel&) {
      for (int64_t i = 0; i < rounds; ++i) dispatch(device_, Copy{(*this)[0], 1, (*this)[1]});
    }
    device_.synchronize();
    return static_cast<double>(bytes_) * rounds;
  }

 private:
  Device& device_;
  int64_t bytes_;
  Arena arena_;
  int64_t rows_;
  View all_;
};

std::shared_ptr<Matrices> copy_buffers(Device& device, int64_t bytes) {
  constexpr int64_t kCols = 1024;
  return std::make_shared<Matrices>(device, 2, bytes / 2 / sizeof(float) / kCols, kCols, DType::kF32);
}

// `work(rounds)` returns how much it did, once it is done. The rounds double until they take `seconds`, and
// the best of a few such trials counts.
double best_rate(double seconds, const std::function<double(int64_t)>& work) {
  constexpr int kTrials = 6;
  double best = 0;
  for (int64_t rounds = 1, trials = 0; trials < kTrials;) {
    const double start = now(), amount = work(rounds), taken = now() - start;
    best = std::max(best, amount / taken);
    if (taken < seconds) {
      rounds *= 2;
    } else {
      trials += taken > kSlowRound ? kTrials / 2 : 1;
    }
  }
  return best;
}

double matmul_peak(Device& device, DType arithmetic) {
  double best = 0;
  for (int64_t n = 64; n <= kLargestMatmul; n *= 2) {
    const Matrices matrices(device, 3, n, n, arithmetic);
    const double flops = 2.0 * n * n * n;
    best = std::max(best, best_rate(0.005, [&](int64_t rounds) {
                      for (int64_t i = 0; i < rounds; ++i)
                        dispatch(device, Matmul{matrices[0], false, matrices[1], true, matrices[2]});
                      device.synchronize();
                      return flops * rounds;
                    }));
    if (8 * flops / best > kSlowRound) break;
  }
  return best;
}

double arithmetic_peak(Device& device, DType arithmetic) {
  try {
    return best_rate(0.02, [&](int64_t rounds) {
      double flops = 0;
      dispatch(device, MultiplyAdds{arithmetic, rounds, &flops});
      device.synchronize();
      return flops;
    });
  } catch (const MissingKernel&) {
    return matmul_peak(device, arithmetic);
  }
}

std::vector<Peaks::Bandwidth> bandwidths(Device& device) {
  std::vector<Peaks::Bandwidth> measured;
  for (int64_t bytes = kSmallestCopy; bytes <= kLargestCopy; bytes *= 4) {
    const std::shared_ptr<Matrices> buffers = copy_buffers(device, bytes);
    const double rate = best_rate(0.003, [&](int64_t rounds) { return buffers->copy(rounds); });
    measured.push_back({bytes, rate});
    if (static_cast<double>(bytes) / rate > kSlowRound) break;
  }
  return measured;
}

}  // namespace

// A small copy can be slower than a large one, by the cost of starting it, which is no limit of the memory.
double Peaks::bytes_per_second(double bytes) const {
  double best = 0;
  for (auto level = bandwidths.rbegin(); level != bandwidths.rend(); ++level) {
    best = std::max(best, level->bytes_per_second);
    if (static_cast<double>(level->bytes) <= bytes) break;
  }
  return best;
}

Peaks measure_peaks(Device& device, bool again) {
  static std::map<std::string, Peaks> measured;
  Peaks& peaks = measured[concat(device.description(), device.options().tf32)];
  if (peaks.known() && !again) return peaks;
  const ProfilerScope unobserved(device);
  try {
    peaks.bandwidths = bandwidths(device);
    peaks.fp32 = arithmetic_peak(device, DType::kF32);
    if (device.has_fast_bf16()) peaks.bf16 = arithmetic_peak(device, DType::kBf16);
  } catch (const MissingKernel&) {
    device.synchronize();
  }
  return peaks;
}

std::function<void()> cache_evictor(Device& device) {
  return [buffers = copy_buffers(device, bandwidths(device).back().bytes)] { buffers->copy(1); };
}

std::vector<OpRow> op_rows(const Profiler& profiler, const Peaks& peaks, int64_t steps, bool by_shape) {
  std::vector<OpRow> rows;
  for (const auto& [key, total] : profiler.totals()) {
    if (by_shape || rows.empty() || rows.back().op != key.first)
      rows.push_back({key.first, by_shape ? key.second : ""});
    OpRow& row = rows.back();
    row.calls += static_cast<double>(total.calls) / steps;
    row.seconds += total.seconds / steps;
    row.flops += total.flops / steps;
    row.bytes += total.bytes / steps;
    if (!peaks.known()) continue;
    const double computing = total.flops / peaks.flops_per_second(total.arithmetic) / steps,
                 moving = total.bytes / peaks.bytes_per_second(total.bytes / total.calls) / steps;
    row.roof_seconds += std::max(computing, moving);
    if (computing > moving) row.compute_seconds += computing;
  }
  std::stable_sort(rows.begin(), rows.end(),
                   [](const OpRow& a, const OpRow& b) { return a.seconds > b.seconds; });
  return rows;
}

}  // namespace dlm
