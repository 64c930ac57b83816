#include <bit>

#include "engine/cpu/thread_scratch.h"
#include "ops/smooth/cpu_scores.h"

// Attention with the table as keys and values. A task runs one segment of the vocabulary, tile by tile, past
// a group of rows that stays in its cache, and a second pass merges each row's segments in order. The
// segments depend on V alone, so one sample's rows keep several threads busy and have the bits they have in
// any batch.
namespace dlm::DLM_SIMD::smoothing {
namespace {

constexpr int64_t kGroupRows = 96, kGroupPanels = kGroupRows / kPanel, kMostSegments = 16;
constexpr int64_t kSummaryFloats = 1 << 22;  // that wait to be merged
constexpr int64_t kTileSize = kTileTokens * kPanel, kStripRows = 24;

void half_norms(Cpu& cpu, const HalfNorms& op) {
  cpu.for_rows(op.x.rows, op.x.cols, [&](int64_t n) {
    Floats squares{};
    for_lanes(op.x.cols, [&, row = Row(op.x, n)](int64_t c, int count) {
      const Floats x = row.load(c, count);
      squares = fma(x, x, squares);
    });
    op.y.put(n, 0, sum(squares) / 2);
  });
}

void transpose(const In& source, const Out& target) {
  for (int64_t r = 0; r < source.rows; r += kLanes) {
    const int rows = static_cast<int>(std::min<int64_t>(kLanes, source.rows - r));
    for_lanes(source.cols, [&](int64_t c, int count) {
      Floats square[kLanes] = {};
      for (int i = 0; i < rows; ++i) square[i] = Row(source, r + i).load(c, count);
      interleave(square);
      for (int i = 0; i < count; ++i) Row(target, c + i).store(r, rows, square[i]);
    });
  }
}

// Each tile transposed, one after another, so that the second product too reads the table front to back.
void pack_table(Cpu& cpu, const PackTable& op) {
  const int64_t tiles = ceil_div(op.values.rows, kTileTokens), width = op.values.cols;
  *op.packed = Tensor(cpu, tiles * width, kTileTokens, op.values.dtype);
  cpu.parallel_for(tiles, [&](int64_t tile) {
    const int64_t first = tile * kTileTokens;
    transpose(op.values.row_range(first, std::min(kTileTokens, op.values.rows - first)),
              op.packed->view().row_range(tile * width, width));
  });
}

// What one segment tells of a panel's rows. Σ weight·E follows it in memory, transposed: [d, kPanel].
struct alignas(64) Summary {
  Running running[kTileVectors];

  float* sums() { return reinterpret_cast<float*>(this + 1); }
};

struct Panel {
  int64_t first_row, rows;

  int vectors() const { return static_cast<int>(ceil_div(rows, kLanes)); }
  int rows_in(int vector) const {
    return static_cast<int>(std::min<int64_t>(kLanes, rows - vector * kLanes));
  }
};

struct Group {
  int64_t first_row, rows;
  View summaries;  // a row for each panel of each segment

  int64_t panels() const { return ceil_div(rows, kPanel); }
  Panel panel(int64_t p) const {
    return {first_row + p * kPanel, std::min<int64_t>(kPanel, rows - p * kPanel)};
  }
  Summary& summary(int64_t segment, int64_t p) const {
    return *reinterpret_cast<Summary*>(summaries.row<float>(segment * kGroupPanels + p));
  }
};

// A thread's buffers, and its way through a segment.
class Sweep {
 public:
  Sweep(const Smooth& op, Carver& carver)
      : op_(op),
        key_tiles_(op.keys().dtype),
        tiles_(op.table.values.dtype),
        queries_(carver.take<Word>(op.scores.query.cols * kGroupRows)),
        scores_(carver.take<float>(kTileSize * kGroupPanels)),
        spare_weights_(carver.take<Word>(kTileSize * kGroupPanels)),
        spare_strip_(carver.take<Word>(kStripRows * std::max(op.keys().cols, kTileTokens))) {}

  void run(const Group& group, int64_t segment, int64_t first_tile, int64_t end_tile) const {
    const In &table = op_.table.values, &query = op_.scores.query;
    LaneScores lanes[kGroupPanels][kTileVectors];
    Product dots[kGroupPanels], sums[kGroupPanels];
    for (int64_t p = 0; p < group.panels(); ++p) {
      const Panel panel = group.panel(p);
      Word* packed_query = queries_ + p * query.cols * kPanel;
      if (query) key_tiles_.pack_transposed(query.row_range(panel.first_row, panel.rows), packed_query);
      for (int v = 0; v < panel.vectors(); ++v)
        lanes[p][v] = LaneScores(op_, panel.first_row + v * kLanes, panel.rows_in(v));
      dots[p] = {packed_query, scores_ + p * kTileSize};
      sums[p].result = (group.summary(segment, p) = {}).sums();
    }

    for (int64_t tile = first_tile; tile < end_tile; ++tile) {
      const auto first = static_cast<int32_t>(tile * kTileTokens),
                 tokens = static_cast<int32_t>(std::min(kTileTokens, table.rows - first));
      const bool started = tile > first_tile;
      if (query) multiply(key_tiles_, op_.keys().row_range(first, tokens), group, dots, false);
      for (int64_t p = 0; p < group.panels(); ++p) {
        for (int v = 0; v < group.panel(p).vectors(); ++v) {
          const Column column{dots[p].result + v * kLanes, first, tokens};
          lanes[p][v].fill(op_, column);
          absorb(column, group.summary(segment, p).running[v],
                 started ? sums[p].result + v * kLanes : nullptr);
        }
        if (op_.mean) sums[p].panel = tiles_.panel(dots[p].result, tokens, spare_weights_ + p * kTileSize);
      }
      if (op_.mean)
        multiply(tiles_, op_.table.packed.block(tile * table.cols, table.cols, 0, tokens), group, sums,
                 started);
    }
  }

 private:
  struct Product {
    const Word* panel = nullptr;
    float* result = nullptr;  // [rows of the left operand, kPanel]
  };

  // The table comes from memory, so while a strip of it passes the panels, the next is fetched bit by bit.
  void multiply(const Tiles& tiles, const In& left, const Group& group, const Product* products,
                bool add) const {
    const auto rows_from = [&](int64_t r) {
      return r < left.rows ? left.row_range(r, std::min(kStripRows, left.rows - r)) : In{};
    };
    for (int64_t r = 0; r < left.rows; r += kStripRows) {
      const In rows = rows_from(r);
      const Left strip = tiles.left(rows, spare_strip_);
      Prefetch next(rows_from(r + kStripRows), kStripRows / kTileRows * group.panels());
      for (int64_t p = 0; p < group.panels(); ++p) {
        tiles.multiply(strip, products[p].panel, rows.rows, group.panel(p).rows, left.cols,
                       products[p].result + r * kPanel, kPanel, add, {&next, 1});
      }
    }
  }

  void absorb(Column column, Running& running, float* earlier_sums) const {
    const Floats shrink = running.raise(column);
    if (op_.mean || op_.confidence) running.weigh(column);
    for (int64_t c = 0; earlier_sums != nullptr && c < op_.mean.cols; ++c)
      store(earlier_sums + c * kPanel, shrink * load(earlier_sums + c * kPanel));
  }

  const Smooth& op_;
  Tiles key_tiles_, tiles_;
  Word* queries_;
  float* scores_;
  Word *spare_weights_, *spare_strip_;
};

void merge_segments(const Smooth& op, const Group& group, int64_t p, int64_t segments) {
  if (p >= group.panels()) return;
  const Panel panel = group.panel(p);
  float* mean = group.summary(0, p).sums();
  for (int v = 0; v < panel.vectors(); ++v) {
    const auto part = [&](int64_t s) -> const Running& { return group.summary(s, p).running[v]; };
    Running whole;
    for (int64_t s = 0; s < segments; ++s) whole.raise(part(s).largest, part(s).token);
    Floats factors[kMostSegments];
    for (int64_t s = 0; s < segments; ++s) {
      factors[s] = exp(part(s).largest - whole.largest);
      whole.mass = fma(factors[s], part(s).mass, whole.mass);
    }
    const Floats share = 1 / whole.mass;
    for (int64_t place = v * kLanes; place < op.mean.cols * kPanel; place += kPanel) {
      Floats total{};
      for (int64_t s = 0; s < segments; ++s)
        total = fma(factors[s], load(group.summary(s, p).sums() + place), total);
      store(mean + place, share * total);
    }
    for (int lane = 0; lane < panel.rows_in(v); ++lane) {
      const int64_t n = panel.first_row + v * kLanes + lane;
      if (op.token) op.token.integer(n) = whole.token[lane];
      if (op.confidence) op.confidence.put(n, 0, share[lane]);
    }
  }
  transpose(tile_view(mean, op.mean.cols, panel.rows), op.mean.row_range(panel.first_row, panel.rows));
}

void forward(Cpu& cpu, const Smooth& op) {
  const int64_t tiles = ceil_div(op.table.values.rows, kTileTokens);
  const auto segments =
      static_cast<int64_t>(std::bit_floor<uint64_t>(std::min(ceil_div(tiles, 2), kMostSegments)));
  const int64_t group_summaries = segments * kGroupPanels,
                summary_floats = round_up(sizeof(Summary) / sizeof(float) + op.mean.cols * kPanel, 16);
  const int64_t all_groups = ceil_div(op.rows(), kGroupRows),
                most_groups = std::max<int64_t>(1, kSummaryFloats / (group_summaries * summary_floats));
  const Tensor summaries(cpu, std::min(all_groups, most_groups) * group_summaries, summary_floats);
  const ThreadScratch scratch(cpu, [&](Carver& carver) { return Sweep(op, carver); });

  for (int64_t done = 0; done < all_groups; done += most_groups) {
    const int64_t groups = std::min(most_groups, all_groups - done);
    const auto group = [&](int64_t g) {
      const int64_t first = (done + g) * kGroupRows;
      return Group{first, std::min(kGroupRows, op.rows() - first),
                   summaries.view().row_range(g * group_summaries, group_summaries)};
    };
    cpu.parallel_for(
        segments * groups,
        [&](int64_t task) {
          const int64_t s = task / groups;
          scratch.mine().run(group(task % groups), s, tiles * s / segments, tiles * (s + 1) / segments);
        },
        Cpu::kOnDemand);
    cpu.parallel_for(groups * kGroupPanels, [&](int64_t task) {
      merge_segments(op, group(task / kGroupPanels), task % kGroupPanels, segments);
    });
  }
}

const bool registered = add_kernels<half_norms, pack_table, forward>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD::smoothing
