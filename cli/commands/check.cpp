#include "ops/check/check.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "cli/flags.h"
#include "cli/terminal.h"
#include "data/io/json_line.h"
#include "engine/reference.h"
#include "engine/tools/companion.h"
#include "engine/tools/tuning.h"
#include "ops/check/roofline.h"

namespace dlm {
namespace {

class CheckCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("op", op_, "one op, or its folder in ops/ (default: all)");
    device_flags_.declare(flags);
    flags.add_count("--variant", variant_, 0, 99, "take this variant of every kernel that has it");
    flags.add("--large", large_, "use the full-size shapes instead of the small and odd ones");
    flags.add("--time", time_, "time the full-size shapes instead of checking anything");
    flags.add("--json", json_, "print one JSON object a line");
  }

  int run() override {
    const std::vector<OpCases> ops = chosen_ops();
    const std::unique_ptr<Device> device = device_flags_.choice().open("fp32");
    if (variant_) device->tuning = Tuning::everywhere(static_cast<int>(*variant_));
    print_notice(device->description());
    std::string verdicts;
    for (const OpCases& op : ops) verdicts += fmt::format("\n{:14} {}", op.op, run_op(op, *device));
    if (!time_ && !json_) {
      print_result(
          fmt::format("{}\n\n{} passed, {} failed{}", verdicts, passed_, failed_ + incomplete_,
                      incomplete_ > 0 ? concat(", ", incomplete_, " of them for a missing kernel") : ""));
    }
    return failed_ + incomplete_ > 0 ? 1 : 0;
  }

 private:
  std::vector<OpCases> chosen_ops() const {
    if (op_.empty()) return all_cases();
    const OpCases* named = find_cases(op_);
    if (named == nullptr) throw InputError(concat("no op is called ", op_, "; there are ", op_names()));
    if (named->op == op_) return {*named};
    std::vector<OpCases> ops = all_cases();
    std::erase_if(ops, [this](const OpCases& op) { return op.folder != op_; });
    return ops;
  }

  static std::string listed(const std::set<std::string>& kernels) {
    return fmt::format("{}", fmt::join(kernels, ", "));
  }

  // Returns the verdict on the op as a whole.
  std::string run_op(const OpCases& op, Device& device) {
    const int failed_before = failed_, passed_before = passed_;
    missing_in_op_.clear();
    for (const Case& test : op.list()) {
      if (test.large == (large_ || time_)) run_case(op, test, device);
    }
    if (failed_ > failed_before) return "FAILING";
    if (!missing_in_op_.empty()) return "missing " + listed(missing_in_op_);
    return passed_ > passed_before ? "passing" : "nothing to check";
  }

  void run_case(const OpCases& op, const Case& test, Device& device) {
    // The reference is what the others are compared with, so its own judge is calculus.
    if (!time_ && std::string_view(device.kernels()) == Reference::kKernels) {
      const Worst worst = compare_with_differences(test);
      if (!worst.tensor.empty()) report(op, test, "fp64", worst);
      return;
    }
    for (const auto& [compute, precision] : {std::pair{DType::kF32, "fp32"}, {DType::kBf16, "bf16"}}) {
      if (compute == DType::kBf16 && !op.has_bf16) continue;
      try {
        if (time_) {
          report(op, test, precision, time_case(test, device, compute, {kLeastRepeats, kKernelSeconds}));
        } else {
          report(op, test, precision, compare_with_reference(test, device, compute));
        }
      } catch (const MissingKernel&) {
        run_incomplete_case(op, test, device, compute, precision);
      }
    }
  }

  // The CPU stands in for the missing kernels, which names them all and checks those that exist.
  void run_incomplete_case(const OpCases& op, const Case& test, Device& device, DType compute,
                           const char* precision) {
    std::set<std::string> missing;
    const CpuCompanion companion({[&missing](const Device&, const char* kernel) { missing.insert(kernel); }});
    try {
      if (time_) {
        time_case(test, device, compute, {});
      } else if (const Worst worst = compare_with_reference(test, device, compute); !worst.passes()) {
        return report(op, test, precision, worst);
      }
    } catch (const MissingKernel&) {
      if (missing.empty()) throw;
    }
    ++incomplete_;
    missing_in_op_.insert(missing.begin(), missing.end());
    print_result(
        json_ ? describe(op, test, precision).text("status", "missing").text("missing", listed(missing)).str()
              : fmt::format("{} MISSING: {}", label(op, test, precision), listed(missing)));
  }

  static std::string label(const OpCases& op, const Case& test, const char* precision) {
    return fmt::format("{:14} {} {:38}", op.op, precision, test.shape);
  }

  static JsonLine describe(const OpCases& op, const Case& test, const char* precision) {
    return JsonLine().text("op", op.op).text("case", test.shape).text("precision", precision);
  }

  void report(const OpCases& op, const Case& test, const char* precision, const Worst& worst) {
    ++(worst.passes() ? passed_ : failed_);
    const std::string element = fmt::format("{}[{},{}]", worst.tensor, worst.row, worst.col);
    print_result(json_ ? describe(op, test, precision)
                             .text("status", worst.passes() ? "pass" : "fail")
                             .text("worst", element)
                             .number("got", worst.got)
                             .number("expected", worst.expected)
                             .number("error", worst.error)
                             .number("allowed", worst.allowed)
                             .str()
                       : fmt::format("{} {}  {} is {:.7g}, expected {:.7g} (error {:.0e}, allowed {:.0e})",
                                     label(op, test, precision), worst.passes() ? "pass" : "FAIL", element,
                                     worst.got, worst.expected, worst.error, worst.allowed));
  }

  void report(const OpCases& op, const Case& test, const char* precision, const Profiler& times) const {
    double seconds = 0, flops = 0;
    std::string kernels;
    for (const OpRow& kernel : op_rows(times, {}, 1, false)) {
      seconds += kernel.seconds;
      flops += kernel.flops;
      kernels += fmt::format("  {} {:.3f}", kernel.op, kernel.seconds * 1e3);
    }
    const double gflops = flops / seconds / 1e9;
    JsonLine line = describe(op, test, precision).number("seconds", seconds);
    if (gflops > 0) line.number("gflops", gflops);
    print_result(json_ ? line.str()
                       : fmt::format("{} {:9.3f} ms {:>13} {}", label(op, test, precision), seconds * 1e3,
                                     gflops > 0 ? fmt::format("{:.0f} GFLOP/s", gflops) : "", kernels));
  }

  static constexpr double kKernelSeconds = 0.15;
  static constexpr int kLeastRepeats = 3;
  std::string op_;
  DeviceFlags device_flags_;
  std::optional<int64_t> variant_;
  bool large_ = false, time_ = false, json_ = false;
  int passed_ = 0, failed_ = 0, incomplete_ = 0;
  std::set<std::string> missing_in_op_;  // kernels
};

const bool registered =
    add_command<CheckCommand>({"check", "Compare a device's ops with the double reference, or time them",
                               "dlm check attention --device cpu:avx2"});

}  // namespace
}  // namespace dlm
