#include "ops/check/estimate.h"

#include <algorithm>
#include <map>

namespace dlm {
namespace {

double peak_of(const Work& work, bool tf32, const Rates& rates) {
  if (work.kind != Work::kProducts && work.kind != Work::kAttention) return rates.fp32;
  if (work.arithmetic == DType::kBf16) return rates.bf16;
  return tf32 && work.kind == Work::kProducts ? rates.tf32 : rates.fp32;
}

double share_of_peak(const Work& work, const Rates& rates) {
  if (work.kind == Work::kProducts) return rates.products;
  return work.kind == Work::kAttention ? rates.attention : 1;
}

}  // namespace

Estimate estimate(const Tally::Counts& counts, bool tf32, const Rates& rates) {
  Estimate total{.uploads = counts.uploads,
                 .reads = counts.reads,
                 .replays = counts.replays,
                 .model_flops = counts.model_flops,
                 .peak = rates.fp32};
  total.host_seconds = counts.uploads * rates.host_upload + counts.reads * rates.host_read +
                       counts.replays * rates.host_replay;
  std::map<std::pair<std::string, Work::Kind>, Estimate::Row> rows;
  for (const auto& [op, work, launches, memsets, replayed] : counts.entries) {
    const double peak = peak_of(work, tf32, rates);
    const double seconds = std::max({work.flops / (peak * share_of_peak(work, rates)),
                                     work.bytes / rates.bytes, work.instructions / rates.instructions});
    Estimate::Row& row = rows[{op, work.kind}];
    row = {op,
           work.kind,
           row.launches + launches,
           row.memsets + memsets,
           row.flops + work.flops,
           row.bytes + work.bytes,
           row.seconds + seconds};

    const bool is_library = work.kind == Work::kProducts;
    (is_library ? total.library_calls : total.kernels) += launches;
    total.memsets += memsets;
    if (work.kind == Work::kRows) total.row_bytes += work.bytes;
    total.peak = std::max(total.peak, peak);
    total.gap_seconds += (launches + memsets) * rates.gap;
    total.device_seconds += seconds;
    if (!replayed)
      total.host_seconds += (launches + memsets) * (is_library ? rates.host_library_call : rates.host_launch);
  }
  total.device_seconds += total.gap_seconds;
  for (const auto& [key, row] : rows) total.rows.push_back(row);
  std::ranges::stable_sort(total.rows, std::greater(), &Estimate::Row::seconds);
  return total;
}

}  // namespace dlm
