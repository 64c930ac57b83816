#include <array>
#include <numeric>

#include "engine/cpu/simd_math.h"
#include "engine/cpu/thread_scratch.h"
#include "ops/attention/attention.h"
#include "ops/matmul/cpu_tile.h"

// Scores are kept transposed, a key to a row and a query to a lane. The softmax then needs no sum across
// lanes, k and v are multiplied where they lie, and a window of queries costs about as much as one. Key tiles
// start at fixed multiples, so a query's bits do not depend on which other queries are present.
namespace dlm::DLM_SIMD {
namespace {

constexpr int32_t kKeyTile = 64;
constexpr float kNoScoreYet = -1e30f;

// `Visible::has` in lanes: a hidden key's score is -infinity.
template <class Keys, class Bounds>
DLM_INLINE Floats where_seen(Floats scores, Keys key, Bounds prefix, Bounds begin, Bounds end) {
  const Floats hidden = splat(-INFINITY);
  return key < prefix ? scores : key < begin ? hidden : key < end ? scores : hidden;
}

// Up to kPanel queries of one sequence, and the keys they see.
class QueryTile {
 public:
  QueryTile(const MaskRule& rule, const Sequence& sequence, int32_t first)
      : row(sequence.first_query + first),
        count(std::min(kPanel, sequence.queries - first)),
        vectors(ceil_div(count, kLanes)) {
    for (int32_t i = 0; i < count; ++i) {
      const Visible visible = visible_keys(rule, sequence, first + i);
      prefix_[i] = visible.prefix;
      begin_[i] = visible.begin;
      end_[i] = visible.end;
      all_see_ = std::min(all_see_, visible.prefix);
      any_.prefix = std::max(any_.prefix, visible.prefix);
      any_.end = std::max(any_.end, visible.end);
      if (visible.end > visible.begin) any_.begin = std::min(any_.begin, visible.begin);
    }
  }

  // Calls visit(first key, count) for the part of each key tile that some query sees. An even first key
  // keeps bf16 pairs the same.
  template <class Visit>
  void for_live_keys(const Visit& visit) const {
    for (int32_t tile = 0; tile < std::max(any_.prefix, any_.end); tile += kKeyTile) {
      const int32_t tile_end = tile + kKeyTile;
      const bool has_prefix = tile < any_.prefix, has_group = any_.begin < tile_end && tile < any_.end;
      if (!has_prefix && !has_group) continue;
      const int32_t first = has_prefix ? tile : std::max(tile, any_.begin & ~1);
      visit(first, std::min(tile_end, has_group ? any_.end : any_.prefix) - first);
    }
  }

  // The scores of vector v's queries for one key.
  DLM_INLINE Floats masked(Floats scores, int v, int32_t key) const {
    if (key < all_see_) return scores;
    const auto lanes = [v](const int32_t* bounds) { return load_lanes<Ints>(bounds + v * kLanes, kLanes); };
    return where_seen(scores, key, lanes(prefix_), lanes(begin_), lanes(end_));
  }

  // Those of one query for a vector of keys.
  DLM_INLINE Floats masked_keys(Floats scores, int32_t query, Ints keys) const {
    return where_seen(scores, keys, prefix_[query], begin_[query], end_[query]);
  }

  const int32_t row, count, vectors;

 private:
  int32_t prefix_[kPanel] = {}, begin_[kPanel] = {}, end_[kPanel] = {};
  int32_t all_see_ = INT32_MAX;
  Visible any_{0, INT32_MAX, 0};
};

// Writes `rows` rows of fp32 sums, each multiplied by scale(row), into a block of a tensor.
template <class Scale>
void store_sums(const View& target, const float* sums, int64_t stride, const Scale& scale) {
  for (int64_t r = 0; r < target.rows; ++r) {
    const Row row(target, r);
    const float factor = scale(r);
    for_lanes(target.cols,
              [&](int64_t c, int count) { row.store(c, count, factor * load(sums + r * stride + c)); });
  }
}

struct ForwardBuffers {
  Word *queries, *spare, *values;
  float *scores, *sums, *gathered;
};

// Each query's running softmax. Both ways to weigh a tile's keys give the same bits; they return the weights
// [queries, keys], and leave in `shrink` the factor for what was summed before.
struct Softmax {
  float largest[kPanel], total[kPanel] = {}, shrink[kPanel];

  Softmax() { std::fill_n(largest, kPanel, kNoScoreYet); }

  Left weigh(const Tiles& tiles, const ForwardBuffers& buffers, const QueryTile& tile, const View& k,
             int32_t first, float scale, std::span<Prefetch> ahead) {
    tiles.multiply(tiles.left(k, buffers.spare), buffers.queries, k.rows, tile.count, k.cols, buffers.scores,
                   kPanel, false, ahead);
    const auto keys = static_cast<int32_t>(k.rows);
    for (int v = 0; v < tile.vectors; ++v) {
      float* scores = buffers.scores + v * kLanes;
      const Floats before = load(largest + v * kLanes);
      Floats top = before;
      for (int32_t j = 0; j < keys; ++j) {
        const Floats score = tile.masked(scale * load(scores + j * kPanel), v, first + j);
        store(scores + j * kPanel, score);
        top = max(top, score);
      }
      const Floats rescale = exp(before - top);
      Floats mass = rescale * load(total + v * kLanes);
      for (int32_t j = 0; j < keys; ++j) {
        const Floats weight = exp(load(scores + j * kPanel) - top);
        store(scores + j * kPanel, weight);
        mass += weight;
      }
      store(largest + v * kLanes, top);
      store(total + v * kLanes, mass);
      store(shrink + v * kLanes, rescale);
    }
    return transposed(tiles.panel(buffers.scores, keys, buffers.spare));
  }

  // A few queries would leave most lanes idle, so here a key takes a lane. q has `heads` rows for each.
  Left weigh_few(const Tiles& tiles, const ForwardBuffers& buffers, const QueryTile& tile, Left q,
                 int64_t heads, const View& k, int32_t first, float scale, std::span<Prefetch> ahead) {
    const View weights{buffers.scores, tile.count * heads, k.rows, kKeyTile};
    for (int64_t j = 0; j < k.rows; j += kLanes) {
      for (Prefetch& block : ahead) block.step();
      tiles.pack_transposed(k.row_range(j, std::min<int64_t>(kLanes, k.rows - j)),
                            buffers.spare + tiles.packed_words(k.cols, j / kPanel * kPanel) + j % kPanel);
    }
    tiles.multiply(q, buffers.spare, weights.rows, k.rows, k.cols, buffers.scores, kKeyTile, false, ahead);
    for (int64_t i = 0; i < weights.rows; ++i) {
      const auto query = static_cast<int32_t>(i / heads);
      float* scores = weights.row<float>(i);
      for (Prefetch& block : ahead) block.step();
      Floats tops = splat(largest[i]);
      for_lanes(k.rows, [&](int64_t j, int count) {
        const Ints keys =
            lane_numbers() < count ? lane_numbers() + first + static_cast<int32_t>(j) : INT32_MAX;
        const Floats score = tile.masked_keys(scale * load(scores + j), query, keys);
        store(scores + j, score);
        tops = max(tops, score);
      });
      const float top = max(tops);
      for (int64_t j = 0; j < k.rows; j += kLanes) store(scores + j, exp(load(scores + j) - top));
      shrink[i] = exp(splat(largest[i] - top))[0];
      total[i] = std::accumulate(scores, scores + k.rows, shrink[i] * total[i]);
      largest[i] = top;
    }
    return tiles.left(weights, buffers.spare);
  }
};

// How often a few queries' way through so many keys takes a step of its prefetching.
int64_t steps_for_few(int64_t keys, int64_t rows, int64_t width) {
  return ceil_div(keys, kLanes) + ceil_div(keys, kPanel) + ceil_div(keys, kKeyTile) * (rows + width / kPanel);
}

// A few queries may bring several `heads`, from `head` on, that share their keys.
void forward_tile(const AttentionForward& op, const ForwardBuffers& buffers, const Sequence& sequence,
                  const QueryTile& tile, int64_t head, int64_t heads, bool are_few,
                  std::span<Prefetch> next_text) {
  const Tiles tiles(op.q.dtype);
  const int64_t d = op.head_size, width = round_up(d, kPanel),
                key_column = head / (op.q.cols / op.k.cols) * d;
  const float scale = 1 / std::sqrt(static_cast<float>(d));
  const int64_t rows = tile.count * heads;
  const auto heads_of = [&](const View& view, int64_t query) {
    return View{view.block(tile.row + query, 1, head * d, d).data, heads, d, d, view.dtype};
  };
  Left few{};
  if (are_few) {
    const View gathered{buffers.gathered, rows, d, d};
    for (int64_t i = 0; i < rows; ++i) {
      const Row q(heads_of(op.q, i / heads), i % heads);
      for_lanes(d, [&](int64_t c, int count) { store(gathered.row<float>(i) + c, q.load(c, count), count); });
    }
    few = tiles.left(gathered, buffers.queries);
  } else {
    tiles.pack_transposed(op.q.block(tile.row, tile.count, head * d, d), buffers.queries);
  }
  // A sequence's only tile is the first to read its keys, so it fetches the next ones meanwhile, or if there
  // are few the next head's.
  const bool is_long = sequence.keys > 4 * kKeyTile, fetches = next_text.empty() &&
                                                               sequence.queries == tile.count &&
                                                               (is_long || key_column + d < op.k.cols);
  Softmax softmax;
  bool started = false;

  tile.for_live_keys([&](int32_t first, int32_t keys) {
    const auto part = [&](const View& view, int64_t column) {
      return view.block(sequence.first_key + first, keys, column, d);
    };
    Prefetch next[2];
    if (fetches) {
      const int64_t steps = are_few ? steps_for_few(keys, rows, width) : ceil_div(keys, kTileRows);
      const auto later = [&](const View& view) {
        if (!is_long) return part(view, key_column + d);
        return view.block(sequence.first_key + first + keys, std::min(kKeyTile, sequence.keys - first - keys),
                          key_column, d);
      };
      next[0] = Prefetch(later(op.k), steps);
      next[1] = Prefetch(later(op.v), steps);
    }
    const std::span<Prefetch> ahead = fetches ? next : next_text;
    const View k = part(op.k, key_column);
    const Left weights = are_few ? softmax.weigh_few(tiles, buffers, tile, few, heads, k, first, scale, ahead)
                                 : softmax.weigh(tiles, buffers, tile, k, first, scale, ahead);
    for (int32_t i = 0; started && i < rows; ++i) {
      for (float* sums = buffers.sums + i * width; sums < buffers.sums + i * width + d; sums += kLanes)
        store(sums, softmax.shrink[i] * load(sums));
    }
    tiles.pack(part(op.v, key_column), buffers.values);
    tiles.multiply(weights, buffers.values, rows, d, keys, buffers.sums, width, started, ahead);
    started = true;
  });

  for (int64_t i = 0; i < rows; i += kLanes) add_lanes(softmax.largest + i, log(load(softmax.total + i)));
  for (int64_t query = 0, i = 0; query < tile.count; ++query, i += heads) {
    store_sums(heads_of(op.y, query), buffers.sums + i * width, width,
               [&](int64_t h) { return 1 / softmax.total[i + h]; });
    std::copy_n(softmax.largest + i, heads, op.log_sum.row<float>(tile.row + query) + head);
  }
}

// A task is one query tile, for a few heads: its mask is worked out once for all of them.
void forward(Cpu& cpu, const AttentionForward& op) {
  const int64_t d = op.head_size, width = round_up(d, kPanel), heads = op.q.cols / d;
  const ThreadScratch scratch(cpu, [&](Carver& carver) {
    return ForwardBuffers{
        carver.take<Word>(d * kPanel),       carver.take<Word>(round_up(kKeyTile, kPanel) * width),
        carver.take<Word>(kKeyTile * width), carver.take<float>(kKeyTile * kPanel),
        carver.take<float>(kPanel * width),  carver.take<float>(kPanel * d)};
  });
  const int64_t query_tiles = ceil_div(op.mask.most_queries, kPanel), sequences = op.mask.sequences.rows;
  // Heads that share their keys go together, if that leaves work for every thread.
  const int64_t sharing = op.q.cols / op.k.cols,
                group = sharing <= kPanel && sequences * heads / sharing >= cpu.threads() ? sharing : 1;
  const bool are_many = sequences >= 4 * cpu.threads(),
             decodes = are_many && query_tiles == 1 &&
                       4 * op.mask.most_keys * op.k.cols * size_of(op.k.dtype) <= Cpu::caches().l2;
  const int64_t splits = decodes || (are_many && op.mask.most_keys <= 4 * kKeyTile) ? 1 : heads / group;
  cpu.parallel_for(sequences * splits * query_tiles, [&](int64_t task) {
    const Sequence& sequence = op.mask.sequence(task / query_tiles / splits);
    const auto first = static_cast<int32_t>(task % query_tiles * kPanel);
    if (first >= sequence.queries) return;
    const QueryTile tile(op.mask.rule, sequence, first);
    const bool are_few = tile.count <= kLanes / 2 && tile.count * group <= kPanel;
    const int64_t split = task / query_tiles % splits, together = are_few ? group : 1;
    // A batch's caches come from memory, and fastest as whole rows, so a text fetches the next one's,
    // if both fit the L2 cache.
    Prefetch next[2];
    const bool fetches = decodes && are_few && task + 1 < sequences;
    if (fetches) {
      const Sequence& later = op.mask.sequence(task + 1);
      const int64_t steps = heads / group * steps_for_few(sequence.keys, tile.count * group, width);
      next[0] = Prefetch(op.k.row_range(later.first_key, later.keys), steps);
      next[1] = Prefetch(op.v.row_range(later.first_key, later.keys), steps);
    }
    for (int64_t head = heads * split / splits; head < heads * (split + 1) / splits; head += together)
      forward_tile(op, scratch.mine(), sequence, tile, head, together, are_few, {next, fetches ? 2U : 0U});
  });
}

struct BackwardBuffers {
  Word *q_transposed, *dy_transposed, *q, *dy, *keys, *spare;
  float *p, *ds, *dq, *dk, *dv;
};

// dk and dv are the sequence's running sums for this key head. The factor 1 / sqrt(d) is applied last.
void backward_tile(const AttentionBackward& op, const BackwardBuffers& buffers, const Sequence& sequence,
                   const QueryTile& tile, int64_t head, std::span<Prefetch> ahead) {
  const Tiles tiles(op.q.dtype);
  const int64_t d = op.head_size, width = round_up(d, kPanel),
                key_column = head / (op.q.cols / op.k.cols) * d;
  const float scale = 1 / std::sqrt(static_cast<float>(d));
  const auto mine = [&](const View& view) { return view.block(tile.row, tile.count, head * d, d); };
  tiles.pack_transposed(mine(op.q), buffers.q_transposed);
  tiles.pack_transposed(mine(op.dy), buffers.dy_transposed);
  tiles.pack(mine(op.q), buffers.q);
  tiles.pack(mine(op.dy), buffers.dy);
  float log_sum[kPanel] = {}, mean[kPanel] = {};
  for (int32_t i = 0; i < tile.count; ++i) {
    const Row dy(op.dy, tile.row + i, head * d), y(op.y, tile.row + i, head * d);
    Floats products{};
    for_lanes(d,
              [&](int64_t c, int count) { products = fma(dy.load(c, count), y.load(c, count), products); });
    mean[i] = sum(products);
    log_sum[i] = op.log_sum.row<float>(tile.row + i)[head];
  }
  bool started = false;

  tile.for_live_keys([&](int32_t first, int32_t keys) {
    const View k = op.k.block(sequence.first_key + first, keys, key_column, d),
               v = op.v.block(sequence.first_key + first, keys, key_column, d);
    tiles.multiply(tiles.left(k, buffers.spare), buffers.q_transposed, keys, tile.count, d, buffers.p, kPanel,
                   false, ahead);
    tiles.multiply(tiles.left(v, buffers.spare), buffers.dy_transposed, keys, tile.count, d, buffers.ds,
                   kPanel, false, ahead);
    for (int vector = 0; vector < tile.vectors; ++vector) {
      const Floats offset = -load(log_sum + vector * kLanes), centre = load(mean + vector * kLanes);
      for (int32_t j = 0; j < keys; ++j) {
        const int64_t place = j * kPanel + vector * kLanes;
        const Floats p =
            exp(tile.masked(fma(splat(scale), load(buffers.p + place), offset), vector, first + j));
        store(buffers.p + place, p);
        store(buffers.ds + place, p * (load(buffers.ds + place) - centre));
      }
    }
    tiles.multiply(tiles.left(tile_view(buffers.p, keys, tile.count), buffers.spare), buffers.dy, keys, d,
                   tile.count, buffers.dv + first * width, width, true);
    tiles.multiply(tiles.left(tile_view(buffers.ds, keys, tile.count), buffers.spare), buffers.q, keys, d,
                   tile.count, buffers.dk + first * width, width, true);
    tiles.pack(k, buffers.keys);
    tiles.multiply(transposed(tiles.panel(buffers.ds, keys, buffers.spare)), buffers.keys, tile.count, d,
                   keys, buffers.dq, width, started);
    started = true;
  });
  store_sums(mine(op.dq), buffers.dq, width, [scale](int64_t) { return scale; });
}

// What a task reads and writes. A short sequence has too little arithmetic to hide its own misses.
std::array<Prefetch, 8> operands_of(const AttentionBackward& op, const Sequence& sequence, int64_t key_head) {
  const int64_t d = op.head_size, shared = op.q.cols / op.k.cols * d,
                steps = 2 * ceil_div(sequence.keys, kTileRows);
  const auto queries = [&](const View& view) {
    return Prefetch(view.block(sequence.first_query, sequence.queries, key_head * shared, shared), steps);
  };
  const auto keys = [&](const View& view) {
    return Prefetch(view.block(sequence.first_key, sequence.keys, key_head * d, d), steps);
  };
  return {queries(op.q), queries(op.dy), queries(op.y), queries(op.dq),
          keys(op.k),    keys(op.v),     keys(op.dk),   keys(op.dv)};
}

// A task is one key head of one sequence, so it alone sums into those rows of dk and dv.
void backward(Cpu& cpu, const AttentionBackward& op) {
  const int64_t d = op.head_size, width = round_up(d, kPanel), key_heads = op.k.cols / d,
                sharing = op.q.cols / op.k.cols;
  const float scale = 1 / std::sqrt(static_cast<float>(d));
  const ThreadScratch scratch(cpu, [&](Carver& carver) {
    const auto words = [&](int64_t rows) { return carver.take<Word>(rows * width); };
    const auto floats = [&](int64_t count) { return carver.take<float>(count); };
    return BackwardBuffers{words(kPanel),
                           words(kPanel),
                           words(kPanel),
                           words(kPanel),
                           words(kKeyTile),
                           words(kKeyTile),
                           floats(kKeyTile * kPanel),
                           floats(kKeyTile * kPanel),
                           floats(kPanel * width),
                           floats(op.mask.most_keys * width),
                           floats(op.mask.most_keys * width)};
  });
  const int64_t tasks = op.mask.sequences.rows * key_heads;
  const bool are_short = std::max(op.mask.most_queries, op.mask.most_keys) <= 2 * kKeyTile;
  cpu.parallel_for(tasks, [&](int64_t task) {
    std::array<Prefetch, 8> next;
    const bool fetches = are_short && task + 1 < tasks;
    if (fetches) next = operands_of(op, op.mask.sequence((task + 1) / key_heads), (task + 1) % key_heads);
    const Sequence& sequence = op.mask.sequence(task / key_heads);
    const int64_t key_head = task % key_heads;
    const BackwardBuffers buffers = scratch.mine();
    std::fill_n(buffers.dk, sequence.keys * width, 0.f);
    std::fill_n(buffers.dv, sequence.keys * width, 0.f);
    for (int32_t first = 0; first < sequence.queries; first += kPanel) {
      const QueryTile tile(op.mask.rule, sequence, first);
      for (int64_t i = 0; i < sharing; ++i)
        backward_tile(op, buffers, sequence, tile, key_head * sharing + i,
                      {next.data(), fetches ? next.size() : 0});
    }
    store_sums(op.dk.block(sequence.first_key, sequence.keys, key_head * d, d), buffers.dk, width,
               [scale](int64_t) { return scale; });
    store_sums(op.dv.block(sequence.first_key, sequence.keys, key_head * d, d), buffers.dv, width,
               [](int64_t) { return 1.f; });
  });
}

const bool registered = add_kernels<forward, backward>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
