#include "cli/dry_run_table.h"

#include <fmt/format.h>

#include "cli/terminal.h"
#include "data/json_line.h"

namespace dlm {
namespace {

const char* name_of(Work::Kind kind) {
  constexpr const char* kNames[] = {"rows", "cuBLAS", "attention", "head"};
  return kNames[kind];
}

}  // namespace

std::string dry_run_table(const DryRun& run) {
  const Estimate& total = run.estimate;
  std::string text = fmt::format("dry run   {}\ndevice    an {}, in {}; nothing was run or timed\n\n",
                                 one_line(run.workload), Rates().name, run.precision);
  text += fmt::format("{:28} {:9} {:>8} {:>12} {:>10} {:>13} {:>6}\n", "op", "kind", "launches", "GFLOP",
                      "GB", "estimated ms", "share");
  const auto time_of = [&total](double seconds) {
    return fmt::format("{:13.3f} {:5.1f}%\n", seconds * 1e3, 100 * seconds / total.device_seconds);
  };
  for (const Estimate::Row& row : total.rows) {
    text += fmt::format("{:28} {:9} {:8} {:12.3f} {:10.3f} {}", row.op, name_of(row.kind),
                        row.launches + row.memsets, row.flops / 1e9, row.bytes / 1e9, time_of(row.seconds));
  }
  text += fmt::format("{:71} {}\n", "gaps between launches", time_of(total.gap_seconds));
  text += fmt::format("counted   launches: {} ({} kernels and {} cuBLAS calls); memsets: {}\n",
                      total.kernels + total.library_calls, total.kernels, total.library_calls, total.memsets);
  text += fmt::format("          uploads: {}; blocking reads: {}; graph replays: {}\n", total.uploads,
                      total.reads, total.replays);
  text += fmt::format("          row kernels move {:.3g} GB for each sequence; tensors peak at {} MiB\n",
                      total.row_bytes / run.sequences / 1e9, run.peak_bytes >> 20);
  return text +
         fmt::format("estimate  {:.3f} ms (device {:.3f}, host {:.3f}), {:.1f}% MFU, from assumed rates",
                     total.seconds() * 1e3, total.device_seconds * 1e3, total.host_seconds * 1e3,
                     100 * total.utilisation());
}

std::string dry_run_json(const DryRun& run) {
  const Estimate& total = run.estimate;
  std::string lines;
  for (const Estimate::Row& row : total.rows) {
    JsonLine line = JsonLine().text("kind", "op").text("op", row.op).text("work", name_of(row.kind));
    line.integer("launches", row.launches).integer("memsets", row.memsets);
    line.number("flops", row.flops).number("bytes", row.bytes).number("estimated_seconds", row.seconds);
    lines += line.str() + "\n";
  }
  return lines + JsonLine()
                     .text("kind", "estimate")
                     .text("workload", run.workload)
                     .text("assumed_device", Rates().name)
                     .text("precision", run.precision)
                     .integer("launches", total.kernels + total.library_calls)
                     .integer("kernels", total.kernels)
                     .integer("cublas_calls", total.library_calls)
                     .integer("memsets", total.memsets)
                     .integer("uploads", total.uploads)
                     .integer("blocking_reads", total.reads)
                     .integer("graph_replays", total.replays)
                     .number("row_kernel_bytes_per_sequence", total.row_bytes / run.sequences)
                     .integer("peak_bytes", run.peak_bytes)
                     .number("model_flops", total.model_flops)
                     .number("estimated_device_seconds", total.device_seconds)
                     .number("estimated_host_seconds", total.host_seconds)
                     .number("estimated_seconds", total.seconds())
                     .number("estimated_mfu", total.utilisation())
                     .str();
}

}  // namespace dlm
