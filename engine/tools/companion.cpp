#include "engine/tools/companion.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "engine/op_description.h"

namespace dlm {
namespace {

CpuCompanion* current = nullptr;

// From a view's first byte to its last, with the gaps between its rows.
int64_t extent(const View& view) { return ((view.rows - 1) * view.stride + view.cols) * size_of(view.dtype); }

std::vector<Operand> joined(std::vector<Operand> first, const std::vector<Operand>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// A copy of an op's struct whose views point to copies of its operands on the CPU. Views that overlap on the
// device overlap here in the same way.
class HostCopy {
 public:
  HostCopy(Device& cpu, Device& device, const void* op, const OpDescription& description,
           std::vector<Operand> operands)
      : original_(static_cast<const char*>(op)), op_(original_, original_ + description.struct_size) {
    const auto first_of = [](const Operand& operand) { return static_cast<const char*>(operand.view->data); };
    std::sort(operands.begin(), operands.end(),
              [&](const Operand& a, const Operand& b) { return std::less()(first_of(a), first_of(b)); });
    for (auto next = operands.begin(); next != operands.end();) {
      const auto group = next;
      const char *first = first_of(*group), *end = first + 1;
      for (; next != operands.end() && std::less()(first_of(*next), end); ++next)
        end = std::max(end, first_of(*next) + extent(*next->view));
      const Tensor& block = blocks_.emplace_back(cpu, 1, ceil_div(end - first, 4));
      char* host = static_cast<char*>(block.view().data);
      device.download(host, first, end - first);
      for (auto operand = group; operand != next; ++operand) {
        View moved = *operand->view;
        moved.data = host + (first_of(*operand) - first);
        std::memcpy(&op_[offset(*operand)], &moved, sizeof moved);
      }
    }
  }

  void* op() { return op_.data(); }

  View view(const Operand& operand) const {
    View moved;
    std::memcpy(&moved, &op_[offset(operand)], sizeof moved);
    return moved;
  }

 private:
  size_t offset(const Operand& operand) const {
    const size_t bytes = reinterpret_cast<uintptr_t>(operand.view) - reinterpret_cast<uintptr_t>(original_);
    expect(bytes < op_.size(), "the operand ", operand.name, " is not a member of its op");
    return bytes;
  }

  const char* original_;
  std::vector<char> op_;
  std::vector<Tensor> blocks_;
};

bool is_real(const View& view) { return view.dtype == DType::kF32 || view.dtype == DType::kBf16; }

double element(const View& view, int64_t r, int64_t c) {
  if (is_real(view)) return view.get(r, c);
  return view.dtype == DType::kI32 ? view.integer(r, c) : static_cast<double>(view.row<int64_t>(r)[c]);
}

struct Difference {
  double error = 0, got = 0, expected = 0;
  int64_t row = 0, col = 0;
  double overall = 0;  // |got - expected| / |change|, as norms over the tensor
};

// An error is measured against what the op wrote, or added to `before` if that is given, so that a wrong
// update cannot hide in a large sum: |got - expected| / (|change| + the change's RMS). The RMS is the
// tensor's or the row's, whichever is larger, and the last bits of the stored value are forgiven.
Difference largest_difference(const View& got, const View& expected, const View& before) {
  const auto change = [&](int64_t r, int64_t c) {
    const double value = element(expected, r, c) - (before ? element(before, r, c) : 0);
    return std::isfinite(value) ? std::abs(value) : 0;
  };
  std::vector<double> row_squares(got.rows);
  double mean_squares = 0;
  for (int64_t r = 0; r < got.rows; ++r) {
    for (int64_t c = 0; c < got.cols; ++c) row_squares[r] += change(r, c) * change(r, c) / got.cols;
    mean_squares += row_squares[r] / got.rows;
  }
  const double last_bits = got.dtype == DType::kBf16 ? 0x1p-6 : 0x1p-21;
  constexpr double kUnderflow = 1e-30;  // a device may flush denormals, or not
  Difference largest;
  double squared_errors = 0;
  for (int64_t r = 0; r < got.rows; ++r) {
    const double scale = std::sqrt(std::max(mean_squares, row_squares[r])) + kUnderflow;
    for (int64_t c = 0; c < got.cols; ++c) {
      const double ours = element(got, r, c), theirs = element(expected, r, c);
      if (ours == theirs || (std::isnan(ours) && std::isnan(theirs))) continue;
      if (!is_real(got) || !std::isfinite(ours - theirs)) return {INFINITY, ours, theirs, r, c, INFINITY};
      const double gap = std::max(0.0, std::abs(ours - theirs) - last_bits * std::abs(theirs)),
                   error = gap / (change(r, c) + scale);
      squared_errors += gap * gap;
      if (error > largest.error) largest = {error, ours, theirs, r, c};
    }
  }
  largest.overall = std::sqrt(squared_errors / got.size()) / (std::sqrt(mean_squares) + kUnderflow);
  return largest;
}

double tolerance(bool rounds_operands, bool amplifies_rounding) {
  if (rounds_operands) return amplifies_rounding ? 0.2 : 0.1;
  return amplifies_rounding ? 1e-2 : 1e-3;
}

std::string spell(const Difference& difference, double allowed) {
  char text[160];
  std::snprintf(text, sizeof text, " is %.7g, and the CPU has %.7g (error %.1e, allowed %.0e)",
                difference.got, difference.expected, difference.error, allowed);
  return concat("[", difference.row, ",", difference.col, "]", text);
}

}  // namespace

CpuCompanion::CpuCompanion(Options options) : options_(std::move(options)) { current = this; }

CpuCompanion::~CpuCompanion() { current = nullptr; }

CpuCompanion* CpuCompanion::of(const Device& device) {
  const bool has_cpu_types = device.storage(DType::kF32) == DType::kF32;
  return current != nullptr && &device != current->cpu_.get() && has_cpu_types ? current : nullptr;
}

void CpuCompanion::poison(Device& device, void* block, int64_t bytes) {
  constexpr int64_t kPiece = 1 << 20;
  static const std::vector<uint16_t> nans(kPiece / 2, 0x7fc0);  // in bf16, and in pairs as fp32
  for (int64_t done = 0; done < bytes; done += kPiece)
    device.upload(static_cast<char*>(block) + done, nans.data(), std::min(kPiece, bytes - done));
}

void CpuCompanion::run(const KernelTable& table, KernelTable::Kernel kernel, Device& device, const char* name,
                       const void* op) {
  if (kernel != nullptr && (!options_.compare || device.shape_only())) return kernel(device, op);
  if (kernel == nullptr) {
    if (!options_.on_fallback) throw_missing_kernel(device, name);
    options_.on_fallback(device, name);
    if (device.shape_only()) return;
  }

  const OpDescription description = describe(device, name, op);
  if (description.struct_size == 0) {
    if (kernel != nullptr) return kernel(device, op);
    throw MissingKernel(concat(name, " has no kernel for ", device.kernels(),
                               ", and no description by which to run it on the CPU"));
  }
  if (description.makes_own_layout) return kernel != nullptr ? kernel(device, op) : void();
  if (!cpu_) cpu_ = open_device("cpu");
  const std::vector<Operand> results = joined(description.writes, description.updates),
                             operands = joined(description.reads, results);
  HostCopy expected(*cpu_, device, op, description, operands);
  const Tensor layout = description.lay_out_for ? description.lay_out_for(*cpu_, expected.op()) : Tensor();
  table.run(*cpu_, name, expected.op());
  if (kernel == nullptr) {
    for (const Operand& result : results)
      device.upload(result.view->data, expected.view(result).data, extent(*result.view));
    return;
  }

  const HostCopy before(*cpu_, device, op, description, results);
  kernel(device, op);
  const HostCopy got(*cpu_, device, op, description, results);
  const bool rounds =
      device.options().tf32 || std::any_of(operands.begin(), operands.end(),
                                           [](const Operand& x) { return x.view->dtype == DType::kBf16; });
  const double allowed =
      options_.tolerance > 0 ? options_.tolerance : tolerance(rounds, description.amplifies_rounding);
  for (size_t i = 0; i < results.size(); ++i) {
    const Operand& result = results[i];
    if (rounds && !is_real(*result.view)) continue;  // of two close tokens, either may rightly win
    const bool in_place = result.view->add || i >= description.writes.size();
    Difference difference =
        largest_difference(got.view(result), expected.view(result), in_place ? before.view(result) : View());
    if (description.amplifies_rounding) difference.error = difference.overall;
    if (difference.error > allowed) {
      throw Error(concat(name, " differs from the CPU at its call ", agreed_[name] + 1, " (",
                         description.shapes(), "): ", result.name, spell(difference, allowed)));
    }
    worst_error_ = std::max(worst_error_, difference.error);
  }
  ++agreed_[name];
}

void throw_missing_kernel(const Device& device, const char* op) {
  throw MissingKernel(
      concat(op, " has no kernel for ", device.kernels(), "; --cpu-fallback runs such ops on the CPU"));
}

}  // namespace dlm
