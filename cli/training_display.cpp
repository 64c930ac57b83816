#include "cli/training_display.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <sstream>

#include "cli/profile_table.h"
#include "cli/terminal.h"
#include "engine/ranks/launcher_pause.h"

namespace dlm {
namespace {

volatile std::sig_atomic_t received = 0;

void note_signal(int number) {
  received = number;
  if (number == SIGTERM) pause_launcher();
  if (number != SIGHUP) std::signal(number, SIG_DFL);  // a closing terminal sends two
}

std::string duration(double seconds) {
  const auto whole = static_cast<int64_t>(seconds);
  return whole < 3600 ? fmt::format("{}m{:02}s", whole / 60, whole % 60)
                      : fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

}  // namespace

TrainingDisplay::TrainingDisplay(Measure measure, const Overlap& overlap) : measure_(measure) {
  const auto rows = std::ranges::count(overlap.rows, true),
             sources = std::ranges::count(overlap.sources, true);
  if (rows > 0) {
    caveat_ = fmt::format("; {} of its {} rows are in training", rows, overlap.rows.size());
  } else if (sources > 0) {
    caveat_ = fmt::format("; {} of its {} sources are in training", sources, overlap.sources.size());
  }
  if (!overlap.complete) caveat_ += "; an earlier run's data is gone, and may hold its rows";
  std::signal(SIGINT, note_signal);
  std::signal(SIGTERM, note_signal);
  std::signal(SIGUSR1, note_signal);  // the one that mpirun passes on and survives
  if (std::signal(SIGHUP, note_signal) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // under nohup
  // Ctrl-C also kills the tee that stderr may lead to, and the checkpoint must still be written.
  std::signal(SIGPIPE, SIG_IGN);
}

int TrainingDisplay::signal() { return received; }

void TrainingDisplay::on_status(const TrainingStatus& status) {
  constexpr double kSecondsBetweenLogLines = 10;
  const std::string line =
      fmt::format("step {}/{}  loss {:.3f}  {:.0f} tokens/s  {} left", status.step, status.last_step,
                  status.loss, status.tokens_per_second, duration(status.seconds_left));
  if (status_is_shown() && status.step < status.last_step) {
    print_status(line);
  } else if (now() - last_line_ >= kSecondsBetweenLogLines || status.step == status.last_step) {
    print_notice(line);
    last_line_ = now();
  }
}

void TrainingDisplay::on_validation(int64_t step, const Validation& validation, bool is_best) {
  if (validation.perplexity) {
    const Perplexity& result = *validation.perplexity;
    const bool is_loss = measure_ == Measure::kLoss;
    print_notice(fmt::format("step {}  validation {} {:.5g}{}{}", step,
                             is_loss                       ? "loss"
                             : measure_ == Measure::kBound ? "perplexity ≤"
                                                           : "perplexity =",
                             is_loss ? result.per_token.total() : result.value(),
                             is_best ? "  (best so far)" : "", caveat_));
  }
  for (const Record& sample : validation.samples) {
    print_notice(concat("  ", sample.source, sample.source.empty() ? "" : "  →  ", sample.targets.front()));
  }
}

void TrainingDisplay::on_replay(const NotFinite& failure, int64_t from) {
  print_notice(concat(failure.what(), "; going back to step ", from, " to find the op"));
}

void print_profile(const Profiler& profiler, double seconds) {
  const Peaks peaks = measure_peaks(*profiler.device);
  const std::vector<OpRow> rows = op_rows(profiler, peaks, 1, false);
  double outside = seconds - profiler.own_seconds;
  for (const OpRow& row : rows) outside -= row.seconds;
  std::istringstream table(peaks_text(peaks) + "\n" + op_table(rows, outside));
  for (std::string line; std::getline(table, line);) print_notice(line);
}

}  // namespace dlm
