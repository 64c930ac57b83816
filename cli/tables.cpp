#include "cli/tables.h"

#include <fmt/format.h>

#include <cmath>
#include <utility>

#include "cli/terminal.h"
#include "data/io/json_line.h"
#include "engine/error.h"
#include "ops/check/estimate.h"

namespace dlm {
namespace {

std::string size_text(int64_t bytes) {
  return bytes < 1 << 20 ? concat(bytes >> 10, " KiB") : concat(bytes >> 20, " MiB");
}

// Blank for what was not counted.
std::string figure(double value, int decimals, const char* unit = "") {
  return value > 0 && std::isfinite(value) ? fmt::format("{:.{}f}{}", value, decimals, unit) : "";
}

const char* name_of(Work::Kind kind) {
  constexpr const char* kNames[] = {"rows", "cuBLAS", "attention", "head"};
  return kNames[kind];
}

std::string memory(int64_t bytes) {
  return bytes < 1 << 30 ? fmt::format("{:.1f} MiB", bytes / 0x1p20)
                         : fmt::format("{:.1f} GiB", bytes / 0x1p30);
}

// In the largest of the units, which come in falling order, that it has one of.
std::string in_units(double value, std::initializer_list<std::pair<double, const char*>> units) {
  for (const auto& [size, name] : units) {
    if (value >= size) return fmt::format("{:.1f} {}", value / size, name);
  }
  return fmt::format("{:.3g}", value);
}

std::string duration(double seconds) {
  return in_units(
      seconds,
      {{86400, "days"}, {3600, "hours"}, {60, "minutes"}, {1, "seconds"}, {1e-3, "ms"}, {1e-6, "µs"}});
}

std::string spelt(const Score& score, double value, bool with_sign = false) {
  const int decimals = score.key.ends_with("bits_per_byte") || score.key.ends_with("loss") ||
                               score.key == "first_token_seconds"
                           ? 4
                           : 2;
  return fmt::format("{}{:.{}f}", with_sign && value >= 0 ? "+" : "", value, decimals);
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

std::string forecast_text(const Forecast& forecast, const MemoryPlan& plan, const Workload& workload) {
  const TrainConfig& config = workload.recipe.train;
  std::string text = fmt::format("parameters   {}\n", plan.parameters);
  if (std::isfinite(forecast.steps)) {
    text += fmt::format("tokens       {}, in {} steps of {} rows of {}\nflops        {:.3g}\n",
                        in_units(forecast.tokens, {{1e9, "billion"}, {1e6, "million"}, {1e3, "thousand"}}),
                        static_cast<int64_t>(forecast.steps), config.batch,
                        workload.is_random ? "full length" : one_line(workload.summary), forecast.flops);
  }
  if (forecast.ranks > 1) {
    text += fmt::format("ranks        {} share a step's {} micro-batches{}\n", forecast.ranks,
                        config.micro_batches(),
                        config.micro_batches() % forecast.ranks == 0
                            ? " evenly"
                            : concat(" unevenly, so some wait while others take ", forecast.micro_batches));
  }
  text += fmt::format(
      "peak memory  {} of tensors{}: {} for weights, gradients and the optimiser, {} for activations\n",
      memory(plan.peak_bytes), forecast.ranks > 1 ? " on each device" : "", memory(plan.state_bytes),
      memory(plan.peak_bytes - plan.state_bytes));
  text += fmt::format("disk         {}, and {} more while a checkpoint is replaced",
                      memory(forecast.disk_bytes), memory(forecast.checkpoint_bytes));
  if (!std::isfinite(forecast.seconds())) return text;
  return text + fmt::format(
                    "\nestimate     {} on {} × {} ({:.1f} GPU-hours; {} a step{}), by the cost model and not "
                    "measured",
                    duration(forecast.seconds()), forecast.ranks, Rates().name,
                    forecast.ranks * forecast.seconds() / 3600, duration(forecast.step_seconds),
                    forecast.ranks > 1
                        ? concat(", of which the gradients' sum adds ", duration(forecast.sum_seconds))
                        : "");
}

std::string forecast_json(const Forecast& forecast, const MemoryPlan& plan) {
  JsonLine line = JsonLine().integer("parameters", plan.parameters).integer("ranks", forecast.ranks);
  for (const auto& [key, count] : {std::pair("steps", forecast.steps), {"tokens", forecast.tokens}})
    count < 0x1p63 ? line.integer(key, static_cast<int64_t>(count)) : line.number(key, count);
  line.number("flops", forecast.flops)
      .integer("state_bytes", plan.state_bytes)
      .integer("peak_bytes", plan.peak_bytes)
      .integer("disk_bytes", forecast.disk_bytes)
      .integer("checkpoint_bytes", forecast.checkpoint_bytes)
      .number("estimated_seconds", forecast.seconds());
  if (std::isfinite(forecast.seconds())) line.text("assumed_device", Rates().name);
  return line.str();
}

std::string score_lines(const ScoreSheet& sheet, int key_width) {
  for (const ScoreSheet::Entry& entry : sheet.entries)
    key_width = std::max<int>(key_width, entry.score.key.size());
  std::string text;
  for (const auto& [score, copied, baseline] : sheet.entries) {
    std::string error = score.error > 1e-9 ? "± " + spelt(score, *score.error) : "";
    if (!error.empty() && error.find_first_of("123456789") == std::string::npos)
      error = fmt::format("± {:.1g}", *score.error);
    text += fmt::format("{:{}} {:>8} {:8}  {}\n", score.key, key_width, spelt(score, score.value), error,
                        score.protocol);
    for (const auto& [name, rival] : {std::pair{"copying", copied}, {"baseline", baseline}}) {
      if (!rival) continue;
      text += fmt::format("{:{}} {:>8}", concat("  ", name), key_width,
                          (rival->is_bound ? "≤ " : "") + spelt(score, rival->value));
      if (const std::optional<Difference>& gain = rival->gain) {
        text += fmt::format("{:11}difference {}, 95% from {} to {}, p = {:.3f}", "",
                            spelt(score, gain->value, true), spelt(score, gain->low, true),
                            spelt(score, gain->high, true), gain->p_value);
      }
      text += '\n';
    }
  }
  return text;
}

std::vector<std::pair<std::string, std::string>> score_cells(const ScoreSheet& sheet) {
  std::vector<std::pair<std::string, std::string>> cells;
  for (const auto& [score, copied, baseline] : sheet.entries) {
    cells.emplace_back(score.key, spelt(score, score.value));
    if (baseline && baseline->gain) {
      cells.emplace_back(score.key + "_over_baseline", concat(spelt(score, baseline->gain->low, true), " to ",
                                                              spelt(score, baseline->gain->high, true)));
    }
  }
  return cells;
}

}  // namespace dlm
