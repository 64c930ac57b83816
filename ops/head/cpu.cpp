#include "engine/cpu/thread_scratch.h"
#include "ops/head/cpu_draw.h"
#include "ops/matmul/cpu_tile.h"
#include "ops/matmul/matmul.h"

// Both passes work on a bounded chunk of the logits, and leave their large products to the matmul. The
// backward pass reads the kept products, or makes them by the same chain of sums, so each logit's bits agree.
namespace dlm::DLM_SIMD {
namespace {

// Each chunk of rows passes over the whole weight, so none is left short.
int64_t chunk_rows(int64_t rows) {
  constexpr int64_t kMost = 1344;
  rows = std::max<int64_t>(rows, 1);
  return round_up(ceil_div(rows, ceil_div(rows, kMost)), kPanel);
}

// ---- Forward: a token to a lane. The vocabulary falls into fixed parts, which any thread may summarise and
// which are merged in order, so even one row keeps every thread busy.

constexpr int64_t kPart = 384, kGroupRows = 32, kChunkLogits = 1 << 19;
static_assert(kPart % kPanel == 0 && kPart % BestToken::kBlock == 0);

// What one row needs from some of the vocabulary. Weights are exp(logit - largest).
struct Summary {
  float weighted_table[kLargestLatent] = {};
  float largest = -3e38f, mass = 0, target_logit = 0;
  BestToken best;

  void merge(const Summary& later, int64_t latent) {
    const float top = std::max(largest, later.largest);
    const Floats own = exp(splat(largest - top)), other = exp(splat(later.largest - top));
    for (int64_t d = 0; d < latent; d += kLanes)
      store(weighted_table + d, fma(own, load(weighted_table + d), other * load(later.weighted_table + d)));
    mass = own[0] * mass + other[0] * later.mass;
    largest = top;
    target_logit += later.target_logit;
    if (later.best.score > best.score) best = later.best;
  }

  // Turns the logits into weights.
  void weigh(float* logits, int64_t tokens) {
    Floats top = splat(largest), total{};
    for (int64_t c = 0; c < tokens; c += kLanes) top = max(load(logits + c), top);
    largest = std::max(largest, max(top));
    top = splat(largest);
    for (int64_t c = 0; c < tokens; c += kLanes) {
      const Floats weight = exp(load(logits + c) - top);
      store(logits + c, weight);
      total += weight;
    }
    mass = sum(total);
  }
};
constexpr int64_t kSummaryWords = sizeof(Summary) / sizeof(float);

// `h` holds hidden·weightᵀ + bias for the rows from `row` on and the part from `first` on, and is used up.
void summarise(const HeadForward& op, const View& h, int64_t row, int32_t first, Word* packed,
               Summary* summaries) {
  const Tiles fp32(DType::kF32);
  const In table = op.logits.table.row_range(first, h.cols);
  const float cap = op.logits.cap, inverse_cap = cap > 0 ? 1 / cap : 0;
  const int64_t padded = round_up(h.cols, kLanes);
  for (int64_t i = 0; i < h.rows; ++i) {
    float* logits = h.row<float>(i);
    std::fill(logits + h.cols, logits + padded, 0.f);
    for (int64_t c = 0; cap > 0 && c < padded; c += kLanes)
      store(logits + c, cap * tanh(load(logits + c) * inverse_cap));
  }
  if (table) {
    fp32.pack_transposed(table, packed);
    fp32.multiply(fp32.left(op.logits.query.row_range(row, h.rows), nullptr), packed, h.rows, h.cols,
                  table.cols, h.row<float>(0), h.stride, true);
  }
  for (int64_t i = 0; i < h.rows; ++i) {
    float* logits = h.row<float>(i);
    std::fill(logits + h.cols, logits + padded, -INFINITY);
    Summary& summary = summaries[i] = {};
    const int64_t target = op.targets ? op.targets.integer(row + i) - first : -1;
    if (target >= 0 && target < h.cols) summary.target_logit = logits[target];
    if (op.token) summary.best.consider(op.draw, row + i, logits, first, h.cols);
    summary.weigh(logits, h.cols);
  }
  if (!op.estimate) return;
  fp32.pack(table, packed);
  fp32.multiply(fp32.left(h, nullptr), packed, h.rows, table.cols, h.cols,
                reinterpret_cast<float*>(summaries), kSummaryWords, false);
}

void write_row(const HeadForward& op, int64_t n, const Summary& whole) {
  const float share = 1 / whole.mass;
  op.softmax.put(n, 0, share);
  op.softmax.put(n, 1, whole.largest);
  if (op.targets) op.cross_entropy.put(n, 0, whole.largest - whole.target_logit + std::log(whole.mass));
  if (op.token) op.token.integer(n) = whole.best.token;
  for (int64_t d = 0; d < op.estimate.cols; ++d) op.estimate.put(n, d, share * whole.weighted_table[d]);
}

void forward(Cpu& cpu, const HeadForward& op) {
  const In &hidden = op.logits.hidden, &weight = op.logits.weight;
  if (hidden.rows == 0) return;
  const int64_t most_rows = std::min(chunk_rows(hidden.rows), hidden.rows),
                most_parts = std::min(kChunkLogits / most_rows / kPart, ceil_div(weight.rows, kPart));
  const Tensor chunk(cpu, most_rows, most_parts * kPart + 16);  // an odd number of cache lines to a row
  // Row 0 holds what has been merged so far, and each further row one part of the chunk.
  const Tensor table_of_summaries(cpu, 1 + most_parts, most_rows * kSummaryWords);
  const auto summaries = [&](int64_t r) {
    return reinterpret_cast<Summary*>(table_of_summaries.view().row<float>(r));
  };
  const ThreadScratch scratch(
      cpu, [](Carver& carver) { return carver.take<Word>(kPart * round_up(kLargestLatent, kPanel)); });

  for (int64_t row = 0; row < hidden.rows; row += most_rows) {
    const int64_t rows = std::min(most_rows, hidden.rows - row);
    for (int64_t first = 0; first < weight.rows; first += most_parts * kPart) {
      const int64_t tokens = std::min(most_parts * kPart, weight.rows - first),
                    parts = ceil_div(tokens, kPart);
      const View h = chunk.view().block(0, rows, 0, tokens);
      dispatch(cpu, Matmul{hidden.row_range(row, rows),
                           false,
                           weight.row_range(first, tokens),
                           true,
                           h,
                           op.logits.bias.col_range(first, tokens),
                           {},
                           Activation::kNone,
                           op.products.block(row, rows, first, tokens)});
      cpu.parallel_for(ceil_div(rows, kGroupRows) * parts, [&](int64_t task) {
        const int64_t r = task / parts * kGroupRows, part = task % parts, c = part * kPart;
        summarise(op, h.block(r, std::min(kGroupRows, rows - r), c, std::min(kPart, tokens - c)), row + r,
                  static_cast<int32_t>(first + c), scratch.mine(), summaries(1 + part) + r);
      });
      cpu.for_rows(rows, parts * kSummaryWords, [&](int64_t r) {
        Summary& whole = summaries(0)[r];
        if (first == 0) whole = {};
        for (int64_t part = 0; part < parts; ++part) whole.merge(summaries(1 + part)[r], op.estimate.cols);
        if (first + tokens == weight.rows) write_row(op, row + r, whole);
      });
    }
  }
}

// ---- Backward: a row to a lane. A task takes kPanel rows and runs tiles of the vocabulary past them, so the
// weight and the table are multiplied where they lie. It writes dhᵀ for the matmul.

constexpr int64_t kVocabularyTile = 64, kTileSize = kVocabularyTile * kPanel;
constexpr int64_t kChunkVocabulary = 512;

// The logits of up to kPanel rows.
class LogitPanel {
 public:
  LogitPanel(const LogitTerms<In>& terms, const In& products, Carver& carver)
      : terms_(terms),
        products_(products),
        hidden_(carver.take<Word>(terms.hidden.cols * kPanel)),
        spare_(carver.take<Word>(terms.hidden.cols * kVocabularyTile)),
        query_(carver.take<Word>(terms.query.cols * kPanel)) {}

  void start(int64_t first_row, int64_t end_row) {
    row = first_row;
    count = std::min<int64_t>(kPanel, end_row - first_row);
    vectors = static_cast<int>(ceil_div(count, kLanes));
    if (!products_) Tiles(terms_.hidden.dtype).pack_transposed(terms_.hidden.row_range(row, count), hidden_);
    if (terms_.query) Tiles(DType::kF32).pack_transposed(terms_.query.row_range(row, count), query_);
  }

  // Fills a tile for `tokens` tokens from `first` on, and another with the cap's slopes.
  void compute(int64_t first, int64_t tokens, float* logits, float* slopes) const {
    const Tiles tiles(products_ ? products_.dtype : terms_.hidden.dtype);
    if (products_) {
      tiles.pack_transposed(products_.block(row, count, first, tokens), reinterpret_cast<Word*>(logits));
      const int64_t next = first + tokens;
      Prefetch(products_.block(row, count, next, std::min(tokens, products_.cols - next)), 1).step();
    } else {
      tiles.multiply(tiles.left(terms_.weight.row_range(first, tokens), spare_), hidden_, tokens, count,
                     terms_.hidden.cols, logits, kPanel, false);
    }
    const float cap = terms_.cap, inverse_cap = cap > 0 ? 1 / cap : 0;
    for (int64_t j = 0; j < tokens; ++j) {
      const float bias = terms_.bias ? terms_.bias.row<float>(0)[first + j] : 0;
      for (int64_t place = j * kPanel; place < j * kPanel + count; place += kLanes) {
        const Floats h = load(logits + place) + bias, t = cap > 0 ? tanh(h * inverse_cap) : Floats{};
        store(logits + place, cap > 0 ? cap * t : h);
        store(slopes + place, 1 - t * t);
      }
    }
    if (terms_.query) table_times(first, tokens, query_, logits, true);
  }

  // tile [tokens, lanes] = table·panel
  void table_times(int64_t first, int64_t tokens, const Word* panel, float* tile, bool add) const {
    const Left table{terms_.table.row<Word>(first), terms_.table.stride, 1};
    Tiles(DType::kF32).multiply(table, panel, tokens, count, terms_.table.cols, tile, kPanel, add);
  }

  // sums [D, lanes] += tableᵀ·tile
  void add_weighted_table(int64_t first, int64_t tokens, const float* tile, float* sums) const {
    const Left table{terms_.table.row<Word>(first), 1, terms_.table.stride};
    Tiles(DType::kF32)
        .multiply(table, reinterpret_cast<const Word*>(tile), terms_.table.cols, count, tokens, sums, kPanel,
                  true);
  }

  // One column of a view, a row to a lane, and zero where there is none.
  template <class Vector>
  Vector lanes(const View& view, int vector, int64_t column = 0) const {
    Vector values{};
    for (int lane = 0; view && lane < kLanes && vector * kLanes + lane < count; ++lane) {
      values[lane] = view.row<std::decay_t<decltype(values[0])>>(row + vector * kLanes + lane)[column];
    }
    return values;
  }

  int64_t row = 0, count = 0;
  int vectors = 0;

 private:
  const LogitTerms<In>& terms_;
  In products_;
  Word *hidden_, *spare_, *query_;
};

Accum continued(Accum gradient, bool started) {
  gradient.add = gradient.add || started;
  return gradient;
}

// For the tokens from `start` on: this panel's columns of dhᵀ, its rows of dquery, and its part of dtable.
void backward_panel(const HeadBackward& op, const LogitPanel& panel, int64_t start, const Out& dh,
                    const View& dtable) {
  constexpr int64_t kLatentPanels = round_up(kLargestLatent, kPanel) * kPanel;
  const Tiles fp32(DType::kF32);
  const int64_t latent = op.estimate.cols;
  alignas(64) float x[kTileSize], dlogits[kTileSize], slopes[kTileSize], dquery[kLargestLatent * kPanel] = {};
  alignas(64) Word destimate_transposed[kLatentPanels], destimate[kLatentPanels], query[kLatentPanels];
  if (latent > 0) {
    fp32.pack_transposed(op.destimate.row_range(panel.row, panel.count), destimate_transposed);
    fp32.pack(op.destimate.row_range(panel.row, panel.count), destimate);
    fp32.pack(op.logits.query.row_range(panel.row, panel.count), query);
  }
  struct Lanes {
    Floats share, largest, dce, centre;  // centre = estimate·destimate
    Ints target;
  } rows[kTileVectors];
  for (int v = 0; v < panel.vectors; ++v) {
    rows[v] = {panel.lanes<Floats>(op.softmax, v, 0), panel.lanes<Floats>(op.softmax, v, 1),
               panel.lanes<Floats>(op.dcross_entropy, v), Floats{}, panel.lanes<Ints>(op.targets, v)};
    for (int64_t d = 0; d < latent; ++d) {
      const auto pull = load_lanes<Floats>(destimate_transposed + d * kPanel + v * kLanes, kLanes);
      rows[v].centre = fma(panel.lanes<Floats>(op.estimate, v, d), pull, rows[v].centre);
    }
  }

  for (int64_t done = 0; done < dh.rows; done += kVocabularyTile) {
    const int64_t first = start + done, tokens = std::min(kVocabularyTile, dh.rows - done);
    panel.compute(first, tokens, x, slopes);
    if (latent > 0) panel.table_times(first, tokens, destimate_transposed, dlogits, false);
    for (int v = 0; v < panel.vectors; ++v) {
      const Lanes row = rows[v];
      const Out columns = dh.block(done, tokens, v * kLanes, kLanes);
      for (int32_t j = 0; j < tokens; ++j) {
        const int64_t place = j * kPanel + v * kLanes;
        const Floats probability = exp(load(x + place) - row.largest) * row.share;
        const Floats pull = latent > 0 ? load(dlogits + place) - row.centre + row.dce : row.dce;
        const Floats dlogit =
            fma(probability, pull, row.target == static_cast<int32_t>(first + j) ? -row.dce : Floats{});
        store(x + place, probability);
        store(dlogits + place, dlogit);
        Row(columns, j).store(0, kLanes, dlogit * load(slopes + place));
      }
    }
    if (latent == 0) continue;
    panel.add_weighted_table(first, tokens, dlogits, dquery);
    fp32.multiply(fp32.left(tile_view(dlogits, tokens), nullptr), query, tokens, latent, panel.count,
                  dtable.row<float>(done), dtable.stride, false);
    fp32.multiply(fp32.left(tile_view(x, tokens), nullptr), destimate, tokens, latent, panel.count,
                  dtable.row<float>(done), dtable.stride, true);
  }
  const Accum target = continued(op.dquery, start > 0);
  for (int64_t i = 0; i < panel.count; ++i) {
    for (int64_t d = 0; d < latent; ++d) target.put(panel.row + i, d, dquery[d * kPanel + i]);
  }
}

// One chunk's part of the gradients that are sums over rows. `partial` holds each panel's part of dtable.
void sum_over_rows(Cpu& cpu, const In& dh, const In& partial, const Accum& dbias, const Accum& dtable) {
  if (!dbias && !dtable) return;
  cpu.for_rows(dh.rows, dh.cols, [&](int64_t j) {
    if (dbias) {
      Floats total{};
      for_lanes(dh.cols, [&, row = Row(dh, j)](int64_t c, int count) { total += row.load(c, count); });
      dbias.put(0, j, sum(total));
    }
    for_lanes(dtable.cols, [&](int64_t d, int count) {
      Floats total{};
      for (int64_t panel = 0; panel * kPanel < dh.cols; ++panel)
        total += load(partial.row<float>(panel * dh.rows + j) + d);
      Row(dtable, j).store(d, count, total);
    });
  });
}

void backward(Cpu& cpu, const HeadBackward& op) {
  const In &hidden = op.logits.hidden, &weight = op.logits.weight;
  const int64_t most_rows = chunk_rows(hidden.rows), most_tokens = std::min(kChunkVocabulary, weight.rows);
  // An odd number of cache lines to a row keeps a column from falling into one cache set.
  const Tensor dh_chunk(cpu, most_tokens, round_up(most_rows, 64) + 32, hidden.dtype),
      dhidden_sums(cpu, most_rows, hidden.cols);
  const Tensor partial(cpu, most_rows / kPanel * most_tokens, round_up(op.estimate.cols, kLanes));
  const ThreadScratch scratch(cpu,
                              [&](Carver& carver) { return LogitPanel(op.logits, op.products, carver); });

  for (int64_t row = 0; row == 0 || row < hidden.rows; row += most_rows) {
    const int64_t rows = std::min(most_rows, hidden.rows - row);
    const View sums = dhidden_sums.view().row_range(0, rows);
    for (int64_t first = 0; first < weight.rows; first += kChunkVocabulary) {
      const int64_t tokens = std::min(kChunkVocabulary, weight.rows - first);
      const View dh = dh_chunk.view().block(0, tokens, 0, rows);
      cpu.parallel_for(ceil_div(rows, kPanel), [&](int64_t task) {
        LogitPanel panel = scratch.mine();
        panel.start(row + task * kPanel, row + rows);
        backward_panel(op, panel, first, dh.col_range(task * kPanel, panel.count),
                       partial.view().row_range(task * tokens, tokens));
      });
      const bool last = first + tokens == weight.rows;
      dispatch(cpu, Matmul{dh,
                           true,
                           weight.row_range(first, tokens),
                           false,
                           last ? op.dhidden.row_range(row, rows) : sums,
                           {},
                           first > 0 ? sums : In{}});
      dispatch(cpu, Matmul{dh, false, hidden.row_range(row, rows), false,
                           continued(op.dweight.row_range(first, tokens), row > 0)});
      sum_over_rows(cpu, dh, partial, continued(op.dbias.col_range(first, tokens), row > 0),
                    continued(op.dtable.row_range(first, tokens), row > 0));
    }
  }
}

const bool registered = add_kernels<forward, backward>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
