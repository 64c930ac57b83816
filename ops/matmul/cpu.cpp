#include <numeric>

#include "engine/cpu/simd_math.h"
#include "engine/cpu/thread_scratch.h"
#include "ops/matmul/cpu_packed.h"
#include "ops/matmul/cpu_tile.h"
#include "ops/matmul/matmul.h"

// Each task takes one rectangle of y and shares nothing. It packs a block of B that fits its L2 cache, runs
// strips of A past it, and finishes each strip's epilogue while the sums are still near. With few rows, as in
// sampling, the time goes to reading the weight, which then streams past them instead. The bits are the same.
namespace dlm::DLM_SIMD {
namespace {

// The largest block of B, in words.
constexpr int64_t kBlockDepth = kLanes == 16 ? 384 : 256, kBlockCols = kLanes == 16 ? 384 : 288;
constexpr int64_t kBlockRows = 768;              // rows whose partial sums wait for the next depth
constexpr int64_t kTransposedRows = 2 * kPanel;  // of a transposed A at a time: whole cache lines
constexpr int64_t kFewRows = 64;
constexpr int64_t kStreamDepth = 128;  // of one panel at a time, which stays in L1
constexpr int64_t kCachedElements = 1 << 21;
constexpr int64_t kProductsPerThread = 1 << 18, kProductsPerPart = 1 << 29;

// x·sigmoid(s(x)) and its slope, on up to kBlockCols values. The whole is a long chain of dependent
// operations; in three short loops, the processor overlaps the chains of several vectors.
class Activator {
 public:
  explicit Activator(Activation activation)
      : linear_(splat(activation == Activation::kGelu ? kGeluLinear : 1)),
        cubic_(splat(activation == Activation::kGelu ? kGeluCubic : 0)) {}

  // read(c, count) gives x, and use(c, count, x, gate) is then called for each vector.
  template <class Read, class Use>
  DLM_INLINE void run(int64_t cols, const Read& read, const Use& use) const {
    alignas(64) float values[kBlockCols], powers[kBlockCols];
    for_lanes(cols, [&](int64_t c, int count) {
      const Floats x = read(c, count);
      store(values + c, x);
      store(powers + c, min(splat(80), -(x * fma(x * x, cubic_, linear_))));
    });
    for (int64_t c = 0; c < cols; c += kLanes) store(powers + c, 1 + exp(load(powers + c)));
    for_lanes(cols, [&](int64_t c, int count) { use(c, count, load(values + c), 1 / load(powers + c)); });
  }

  DLM_INLINE Floats slope(Floats x, Floats gate) const {
    return fma(x * gate * (1 - gate), fma(x * x, 3 * cubic_, linear_), gate);
  }

 private:
  Floats linear_, cubic_;
};

struct Buffers {
  Word *b, *a;
  float* sums;
};

struct Span {
  int64_t first, count;
};

// Part `index` of `parts` nearly equal ones, with borders at multiples of `unit`.
Span share(int64_t total, int64_t unit, int64_t index, int64_t parts) {
  const int64_t units = ceil_div(total, unit), first = units * index / parts * unit;
  return {first, std::min(total, units * (index + 1) / parts * unit) - first};
}

// The epilogue of one block of sums.
void finish(const Matmul& op, const float* sums, int64_t stride, Span rows, Span cols) {
  const Activator activator(op.activation);
  const Row bias(op.bias, 0, cols.first);
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row, sums += stride) {
    const Row y(op.y, row, cols.first), addend(op.addend, row, cols.first),
        before(op.before_activation, row, cols.first);
    const auto biased = [&](int64_t c, int count) {
      before.store(c, count, load(sums + c));
      return bias ? load(sums + c) + bias.load(c, count) : load(sums + c);
    };
    const auto keep = [&](int64_t c, int count, Floats value) {
      y.store(c, count, addend ? value + addend.load(c, count) : value);
    };
    if (op.activation != Activation::kNone) {
      activator.run(cols.count, biased,
                    [&](int64_t c, int count, Floats x, Floats gate) { keep(c, count, x * gate); });
    } else if (bias || addend || before) {
      for_lanes(cols.count, [&](int64_t c, int count) { keep(c, count, biased(c, count)); });
    } else {
      for_lanes(cols.count, [&](int64_t c, int count) { y.store(c, count, load(sums + c)); });
    }
  }
}

// One block of B against some rows of A. A depth in several blocks keeps all those rows' sums in between.
void multiply_block(const Matmul& op, const Tiles& tiles, const Buffers& buffers, Span rows, Span cols,
                    Span depth) {
  if (op.b_transposed) {
    tiles.pack_transposed(op.b.block(cols.first, cols.count, depth.first, depth.count), buffers.b);
  } else {
    tiles.pack(op.b.block(depth.first, depth.count, cols.first, cols.count), buffers.b);
  }
  const int64_t panels = ceil_div(cols.count, kPanel), stride = panels * kPanel,
                taken = op.a_transposed ? kTransposedRows : kPanel, steps = kPanel / kTileRows * panels;
  const auto part_of_a = [&](int64_t r) {
    const int64_t count = std::min(taken, rows.count - r);
    if (count <= 0) return View{};
    return op.a_transposed ? op.a.block(depth.first, depth.count, rows.first + r, count)
                           : op.a.block(rows.first + r, count, depth.first, depth.count);
  };
  const bool finishes = depth.first + depth.count == op.depth();
  Prefetch ahead[4];
  for (int64_t r = 0; r < rows.count; r += kPanel) {
    const int64_t row = rows.first + r, height = std::min<int64_t>(kPanel, rows.count - r), place = r % taken;
    if (op.a_transposed && place == 0) tiles.pack(part_of_a(r), buffers.a);
    const Left a = op.a_transposed ? transposed(buffers.a + tiles.packed_words(depth.count, place))
                                   : tiles.left(part_of_a(r), buffers.a);
    if (place == 0) ahead[0] = Prefetch(part_of_a(r + taken), taken / kPanel * steps);
    size_t blocks = 1;
    for (const View* operand : {&op.y, &op.addend, &op.before_activation}) {
      if (finishes && *operand)
        ahead[blocks++] = Prefetch(operand->block(row, height, cols.first, cols.count), steps);
    }
    float* sums = buffers.sums + (depth.count == op.depth() ? 0 : r * stride);
    tiles.multiply(a, buffers.b, height, cols.count, depth.count, sums, stride, depth.first > 0,
                   {ahead, blocks});
    if (finishes) finish(op, sums, stride, {row, height}, cols);
  }
}

void multiply_rectangle(const Matmul& op, const Buffers& buffers, Span rows, Span cols) {
  const Tiles tiles(op.a.dtype);
  // A tile's rows of A take at most 3/8 of the L1 cache, and the block of B 3/5 of the L2.
  const auto [l1, l2] = Cpu::caches();
  const int64_t most_depth = std::clamp<int64_t>(l1 / 4 * 3 / 8 / kTileRows / 16 * 16, 64, kBlockDepth),
                most_cols =
                    std::clamp<int64_t>(l2 / 4 * 3 / 5 / most_depth / kPanel * kPanel, kPanel, kBlockCols);
  const int64_t depths = std::max<int64_t>(1, ceil_div(tiles.words(op.depth()), most_depth));
  const int64_t widths = ceil_div(cols.count, most_cols),
                heights = depths == 1 ? 1 : ceil_div(rows.count, kBlockRows);
  for (int64_t w = 0; w < widths; ++w) {
    const Span width = share(cols.count, kPanel, w, widths);
    for (int64_t h = 0; h < heights; ++h) {
      const Span height = share(rows.count, kTileRows, h, heights);
      for (int64_t d = 0; d < depths; ++d) {
        multiply_block(op, tiles, buffers, {rows.first + height.first, height.count},
                       {cols.first + width.first, width.count}, share(op.depth(), 2, d, depths));
      }
    }
  }
}

// All of A against one panel of a transposed B, while the next panel comes from memory.
void stream_panel(const Matmul& op, const Tiles& tiles, Left a, Span cols, Word* panel, float* sums) {
  const int64_t rows = op.y.rows, depth = op.depth(), next = cols.first + cols.count;
  Prefetch ahead(op.b.row_range(next, std::min<int64_t>(kPanel, op.b.rows - next)),
                 ceil_div(depth, kStreamDepth) * (kTileVectors + ceil_div(rows, kTileRows)));
  for (int64_t k = 0; k < depth; k += kStreamDepth) {
    const int64_t count = std::min(kStreamDepth, depth - k);
    for (int64_t c = 0; c < cols.count; c += kLanes) {
      ahead.step();
      tiles.pack_transposed(op.b.block(cols.first + c, std::min<int64_t>(kLanes, cols.count - c), k, count),
                            panel + c);
    }
    tiles.multiply({a.words + tiles.words(k), a.row_step, 1}, panel, rows, cols.count, count, sums,
                   kBlockCols, k > 0, {&ahead, 1});
  }
}

void stream_columns(const Matmul& op, const Buffers& buffers, Span cols) {
  const Tiles tiles(op.a.dtype);
  const Left a = tiles.left(op.a, buffers.a);
  for (int64_t first = cols.first, end = cols.first + cols.count; first < end; first += kBlockCols) {
    const int64_t count = std::min(kBlockCols, end - first);
    int64_t c = multiply_unpacked(a, op.y.rows, op.b.row_range(first, count), buffers.sums, kBlockCols);
    for (; c < count; c += kPanel)
      stream_panel(op, tiles, a, {first + c, std::min<int64_t>(kPanel, count - c)}, buffers.b,
                   buffers.sums + c);
    finish(op, buffers.sums, kBlockCols, {0, op.y.rows}, {first, count});
  }
}

// Of the grids with `parts` rectangles, the one whose rectangles are smallest, counting what they pack.
// The ops before and after give each thread a run of rows, so while those are still in its cache, a grid that
// cuts the columns also pays to move them between cores.
int64_t best_row_parts(const Matmul& op, int64_t parts) {
  const bool are_cached = !op.a_transposed && op.a.size() + op.y.size() <= kCachedElements;
  int64_t best = 1, least = INT64_MAX;
  for (int64_t down = parts; down >= 1; --down) {
    if (parts % down != 0) continue;
    const int64_t rows = round_up(ceil_div(op.y.rows, down), kTileRows),
                  cols = round_up(ceil_div(op.y.cols, parts / down), kPanel);
    const int64_t moved =
        are_cached && down < parts ? rows * (op.depth() + cols) / std::max<int64_t>(1, op.depth()) : 0;
    const int64_t cost = (rows + kPanel) * (cols + kPanel) + kPanel * moved;
    if (cost < least) {
      least = cost;
      best = down;
    }
  }
  return best;
}

// A task takes some panels of the weight, and as many rows as stay in the L2 cache beside one.
void multiply_packed(Cpu& cpu, const Matmul& op) {
  constexpr int64_t kRows = 48;
  const LeftWords a(cpu, op.a, op.b.dtype);
  const int64_t down = ceil_div(op.y.rows, kRows),
                across = round_up(ceil_div(op.y.cols, kBlockCols),
                                  op.b.size() > kProductsPerThread / 2 ? cpu.threads() : 1);
  const ThreadScratch last_panel(
      cpu, [&](Carver& carver) { return carver.take<char>(kPackedRows * op.b.cols * size_of(op.b.dtype)); });
  cpu.parallel_for(across * down, [&](int64_t task) {
    const Span rows = share(op.y.rows, 1, task % down, down),
               cols = share(op.y.cols, kPackedRows, task / down, across);
    alignas(64) float sums[kRows * kBlockCols];
    for (int64_t c = 0; c < cols.count; c += kPackedRows) {
      const View panel = op.b.row_range(cols.first + c, std::min(kPackedRows, cols.count - c));
      const bool is_whole = panel.rows == kPackedRows;
      if (!is_whole) pack_panel(panel, last_panel.mine());
      a.multiply(rows.first, rows.count, is_whole ? panel.data : last_panel.mine(), sums + c, kBlockCols);
    }
    if (cols.count > 0) finish(op, sums, kBlockCols, rows, cols);
  });
}

void stacked(Cpu& cpu, const StackedMatmul& stack) {
  const Matmul op = stack[0];
  if (op.y.size() == 0) return;
  const int64_t products = round_up(op.y.rows, kPanel) * op.y.cols * op.depth();
  const int64_t threads = std::clamp<int64_t>(stack.count * products / kProductsPerThread, 1, cpu.threads());
  // A large product is cut finer, so that a thread on a busy core does not hold up the others.
  const int64_t each = threads > 1 ? std::clamp<int64_t>(products / threads / kProductsPerPart, 1, 4) : 1;
  const int64_t parts = threads / std::gcd(threads, stack.count) * each;  // of one product
  const bool streams = op.b_transposed && op.y.rows <= kFewRows && op.depth() > 0;
  const int64_t down = streams ? 1 : best_row_parts(op, parts), across = parts / down;
  const ThreadScratch scratch(cpu, [&](Carver& carver) {
    if (streams) {
      return Buffers{carver.take<Word>(kStreamDepth * kPanel), carver.take<Word>(op.a.size()),
                     carver.take<float>(op.y.rows * kBlockCols)};
    }
    return Buffers{carver.take<Word>(kBlockDepth * kBlockCols),
                   carver.take<Word>(kBlockDepth * kTransposedRows),
                   carver.take<float>(kBlockRows * kBlockCols)};
  });
  cpu.parallel_for(
      stack.count * parts,
      [&](int64_t task) {
        const int64_t part = task % parts;
        const Span rows = share(op.y.rows, kTileRows, part / across, down),
                   cols = share(op.y.cols, kPanel, part % across, across);
        if (rows.count <= 0 || cols.count <= 0) return;
        if (streams) return stream_columns(stack[task / parts], scratch.mine(), cols);
        multiply_rectangle(stack[task / parts], scratch.mine(), rows, cols);
      },
      each > 1 ? Cpu::kOnDemand : Cpu::kEvenly);
}

void matmul(Cpu& cpu, const Matmul& op) {
  const bool is_packed = op.b.dtype == DType::kPackedBf16 || op.b.dtype == DType::kPackedI8;
  if (is_packed && op.y.size() > 0) return multiply_packed(cpu, op);
  stacked(cpu, {op});
}

void epilogue_backward(Cpu& cpu, const EpilogueBackward& op) {
  const ColumnSums dbias(cpu, op.dy.rows, op.dy.cols, [&](int64_t n, float* sums) {
    const Row dy(op.dy, n), p(op.p, n), dp(op.dp, n);
    const auto keep = [&](int64_t c, int count, Floats value) {
      dp.store(c, count, value);
      add_lanes(sums + c, value);
    };
    if (!p) return for_lanes(op.dy.cols, [&](int64_t c, int count) { keep(c, count, dy.load(c, count)); });
    const Row next_dy = row_after(op.dy, n), next_p = row_after(op.p, n), bias(op.bias, 0);
    const Activator activator(op.activation);
    for (int64_t first = 0; first < op.dy.cols; first += kBlockCols) {
      const auto read = [&](int64_t c, int count) {
        next_p.prefetch(first + c);
        return p.load(first + c, count) + bias.load_or(0, first + c, count);
      };
      activator.run(std::min(kBlockCols, op.dy.cols - first), read,
                    [&](int64_t c, int count, Floats x, Floats gate) {
                      next_dy.prefetch(first + c);
                      keep(first + c, count, dy.load(first + c, count) * activator.slope(x, gate));
                    });
    }
  });
  dbias.store_into(op.dbias);
}

const bool registered = add_kernels<matmul, stacked, epilogue_backward>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
