#include "tests/emulator/statistics.h"

#include "tests/emulator/emulator.h"

namespace dlm::emulator {
namespace {

void print_statistics() {
  Statistics& counts = statistics();
  const std::map<Kind, const char*> names{{Kind::kKernel, "kernels"}, {Kind::kBlas, "cublas calls"},
                                          {Kind::kMemset, "memsets"}, {Kind::kUpload, "uploads"},
                                          {Kind::kRead, "reads"},     {Kind::kCopy, "copies"},
                                          {Kind::kSum, "sums"}};
  std::string line = concat(counts.queued[Kind::kKernel] + counts.queued[Kind::kBlas], " launches, ");
  for (const auto& [kind, name] : names) line += concat(counts.queued[kind], " ", name, ", ");
  line += concat(counts.captures, " captures, ", counts.graph_launches, " graph launches, ");
  for (const auto& [kind, name] : names) line += concat(counts.replayed[kind], " replayed ", name, ", ");
  report(concat(line, counts.blocking_reads, " blocking reads, ", counts.stalls, " stalls, ",
                counts.device_allocations, " allocations, ", counts.pinned_allocations,
                " pinned allocations, ", counts.bank_conflicts, " bank conflicts"));
}

}  // namespace

Statistics& statistics() {
  static auto& counts = *new Statistics;  // outlives the devices
  [[maybe_unused]] static const bool printed = settings().statistics && std::atexit(print_statistics) == 0;
  return counts;
}

}  // namespace dlm::emulator
