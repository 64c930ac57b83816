#include "cli/profile_table.h"

#include <fmt/format.h>

#include <cmath>
#include <utility>

namespace dlm {
namespace {

std::string size_text(int64_t bytes) {
  return bytes < 1 << 20 ? concat(bytes >> 10, " KiB") : concat(bytes >> 20, " MiB");
}

// Blank for what was not counted.
std::string figure(double value, int decimals, const char* unit = "") {
  return value > 0 && std::isfinite(value) ? fmt::format("{:.{}f}{}", value, decimals, unit) : "";
}

}  // namespace

std::string peaks_text(const Peaks& peaks) {
  if (!peaks.known()) return "peaks     not measured";
  std::string text = fmt::format("peaks     {:.1f} GFLOP/s in fp32", peaks.fp32 / 1e9);
  if (peaks.bf16 > 0) text += fmt::format(", {:.1f} in bf16", peaks.bf16 / 1e9);
  const char* before = "\ncopy      GB/s: ";
  for (const auto& [bytes, rate] : peaks.bandwidths)
    text += fmt::format("{}{:.1f} over {}", std::exchange(before, ", "), rate / 1e9, size_text(bytes));
  return text;
}

std::string op_table(const std::vector<OpRow>& rows, double outside_seconds, const Baseline& baseline) {
  OpRow total{.op = "total", .seconds = outside_seconds};
  for (const OpRow& row : rows) {
    total.calls += row.calls;
    total.seconds += row.seconds;
    total.flops += row.flops;
    total.bytes += row.bytes;
    total.roof_seconds += row.roof_seconds;
    total.compute_seconds += row.compute_seconds;
  }
  std::string table;
  const auto add_line = [&](const std::string& speedup, const std::string& shapes, const auto&... cells) {
    table += fmt::format("{:23} {:>8} {:>10} {:>6} {:>8} {:>7} {:>8} {:6}", cells...);
    table += fmt::format("{:>{}} {}", speedup, baseline.empty() ? 0 : 9, shapes);
    table.erase(table.find_last_not_of(' ') + 1);
    table += '\n';
  };
  const auto add_row = [&](const OpRow& row) {
    const auto before = baseline.find({row.op, row.shapes});
    add_line(before == baseline.end() ? "" : figure(before->second / row.seconds, 2, "×"), row.shapes, row.op,
             figure(row.calls, std::abs(row.calls - std::round(row.calls)) < 0.05 ? 0 : 1),
             figure(row.seconds * 1e3, 3), figure(100 * row.seconds / total.seconds, 1, "%"),
             figure(row.flops / row.seconds / 1e9, 1), figure(row.bytes / row.seconds / 1e9, 1),
             figure(100 * row.roof_seconds / row.seconds, 0, "%"), row.roof_seconds > 0 ? row.limit() : "");
  };
  add_line(baseline.empty() ? "" : "speed-up", "", "op", "calls", "ms", "share", "GFLOP/s", "GB/s",
           "roofline", "limit");
  for (const OpRow& row : rows) add_row(row);
  if (outside_seconds > 0) add_row({.op = "outside any op", .seconds = outside_seconds});
  add_row(total);
  table.pop_back();
  return table;
}

}  // namespace dlm
