#include "cli/device_flags.h"

#include <fmt/format.h>

#include <set>

#include "cli/terminal.h"
#include "engine/tools/companion.h"

namespace dlm {

void PortingFlags::declare(Flags& flags) {
  flags.add("--cpu-fallback", fallback_, "Run the ops that the device lacks on the CPU, and list them");
  flags.add("--compare-cpu", compare_, "Run every op on the CPU too, and stop at the first that differs");
  flags.add("--compare-tolerance", tolerance_,
            "The error that it allows (default: by the op and its precision)");
}

int PortingFlags::run(const std::function<int()>& body) const {
  if (tolerance_ && !(compare_ && *tolerance_ > 0))
    throw InputError("--compare-tolerance takes a positive number, and goes with --compare-cpu");
  if (!fallback_ && !compare_) return body();
  std::set<std::string> listed;
  CpuCompanion::Options options{.compare = compare_, .tolerance = tolerance_.value_or(0)};
  if (fallback_) {
    options.on_fallback = [&listed](const Device& device, const char* op) {
      if (listed.insert(op).second)
        print_notice(concat("on the CPU, as ", device.kernels(), " lacks it: ", op));
    };
  }
  const CpuCompanion companion(options);
  const int status = body();
  if (!compare_) return status;
  int64_t calls = 0;
  std::string ops;
  for (const auto& [op, count] : companion.agreed()) {
    calls += count;
    ops += concat(ops.empty() ? ": " : ", ", op);
  }
  print_notice(fmt::format("{} calls agree with the CPU (largest error {:.0e}){}", calls,
                           companion.worst_error(), ops));
  return status;
}

}  // namespace dlm
