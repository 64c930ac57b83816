#include "engine/reference.h"

#include <algorithm>

#include "ops/attention/attention.h"
#include "ops/check/cases.h"
#include "ops/copy/copy.h"

namespace dlm {
namespace {

// One query of one head: its row and columns, and the rows of the keys that it sees.
struct Query {
  int64_t row, head, column, key_column;
  std::vector<int64_t> keys;
};

template <class Op, class Visit>
void for_each_query(const Op& op, const Visit& visit) {
  const int64_t heads = op.q.cols / op.head_size, sharing = op.q.cols / op.k.cols;
  for (int64_t s = 0; s < op.mask.sequences.rows; ++s) {
    const Sequence& sequence = op.mask.sequence(s);
    for (int32_t i = 0; i < sequence.queries; ++i) {
      Query query{.row = sequence.first_query + i};
      for (int32_t j = 0; j < sequence.keys; ++j) {
        if (visible_keys(op.mask.rule, sequence, i).has(j)) query.keys.push_back(sequence.first_key + j);
      }
      for (query.head = 0; query.head < heads; ++query.head) {
        query.column = query.head * op.head_size;
        query.key_column = query.head / sharing * op.head_size;
        visit(query);
      }
    }
  }
}

double dot(const View& a, int64_t a_row, int64_t a_col, const View& b, int64_t b_row, int64_t b_col,
           int64_t count) {
  double sum = 0;
  for (int64_t c = 0; c < count; ++c) sum += at(a, a_row, a_col + c) * at(b, b_row, b_col + c);
  return sum;
}

template <class Op>
double score(const Op& op, const Query& query, int64_t key) {
  return dot(op.q, query.row, query.column, op.k, key, query.key_column, op.head_size) /
         std::sqrt(op.head_size);
}

void forward(Reference&, const AttentionForward& op) {
  begin_sums({op.y});
  for_each_query(op, [&](const Query& query) {
    double sum = 0;
    for (const int64_t key : query.keys) sum += std::exp(score(op, query, key));
    at(op.log_sum, query.row, query.head) = std::log(sum);
    for (const int64_t key : query.keys) {
      const double p = std::exp(score(op, query, key)) / sum;
      for (int64_t c = 0; c < op.head_size; ++c)
        add_to(op.y, query.row, query.column + c, p * at(op.v, key, query.key_column + c));
    }
  });
}

void backward(Reference&, const AttentionBackward& op) {
  begin_sums({op.dq, op.dk, op.dv});
  for_each_query(op, [&](const Query& query) {
    const double mean = dot(op.dy, query.row, query.column, op.y, query.row, query.column, op.head_size);
    for (const int64_t key : query.keys) {
      const double p = std::exp(score(op, query, key) - at(op.log_sum, query.row, query.head));
      const double dp = dot(op.dy, query.row, query.column, op.v, key, query.key_column, op.head_size);
      const double ds = p * (dp - mean) / std::sqrt(op.head_size);
      for (int64_t c = 0; c < op.head_size; ++c) {
        add_to(op.dq, query.row, query.column + c, ds * at(op.k, key, query.key_column + c));
        add_to(op.dk, key, query.key_column + c, ds * at(op.q, query.row, query.column + c));
        add_to(op.dv, key, query.key_column + c, p * at(op.dy, query.row, query.column + c));
      }
    }
  });
}

struct Heads {
  int64_t query, key, size;
};
enum Kind { kTrained, kCached, kLarge };

// Lays the sequences out one after another. Cached ones get gaps between their keys, and no backward pass.
Case shaped(const char* what, Heads heads, MaskRule rule, std::vector<Sequence> list, Kind kind = kTrained) {
  int32_t queries = 0, keys = 0;
  for (Sequence& sequence : list) {
    sequence.first_query = queries;
    sequence.first_key = keys;
    queries += sequence.queries;
    keys += sequence.keys + (kind == kCached ? 5 : 0);
  }
  const auto run = [=](Trial& t) {
    const auto operand = [&](const char* name, int64_t rows, int64_t cols) {
      return kind == kCached ? t.constant(rows, cols, t.compute(), {-2, 2})
                             : t.input(name, rows, cols, t.compute(), {-2, 2});
    };
    const int64_t width = heads.key * heads.size;
    const Tensor q = operand("q", queries, heads.query * heads.size), kv = operand("kv", keys, 2 * width);
    t.output("y", attention(q, kv.col_range(0, width), kv.col_range(width, width),
                            Mask(t.device(), rule, list), heads.size));
  };
  return {concat(what, ", ", heads.query, "/", heads.key, " heads of ", heads.size), run, kind == kLarge};
}

// Sequences of `length` clean rows and as many noisy ones, of which the first `skipped` ask nothing.
Case rotary(Heads heads, int32_t length, int32_t skipped) {
  const auto run = [=](Trial& t) {
    const int32_t rows = 2 * length;
    const int64_t queries = heads.query * heads.size, keys = heads.key * heads.size;
    const Tensor qkv = cast(t.input("qkv", 2 * rows, queries + 2 * keys, t.compute()), t.compute());
    const Mask mask(t.device(), {1, 8},
                    {{skipped, rows - skipped, 0, rows, length, 0, 3},
                     {rows + skipped, rows - skipped, rows, rows, length}});
    t.output("y", attention(qkv.col_range(0, queries), qkv.col_range(queries, keys),
                            qkv.col_range(queries + keys, keys), mask, heads.size,
                            {upload(t.device(), Trial::integers(2 * rows, 0, 99)),
                             rope_table(t.device(), 100, heads.size, 100)}));
  };
  return {concat("rotary, ", skipped, " skipped, ", heads.query, "/", heads.key, " heads of ", heads.size),
          run};
}

Sequence clean(int32_t queries, int32_t keys) { return {0, queries, 0, keys, keys}; }

Sequence with_noisy(int32_t prompt, int32_t target, int32_t noisy, int32_t shift) {
  const int32_t rows = prompt + target + noisy;
  return {0, rows, 0, rows, prompt + target, prompt, shift};
}

Sequence window(int32_t cached, int32_t committed, int32_t noisy) {
  return {0, committed + noisy, 0, cached + committed + noisy, cached + committed, cached + committed};
}

std::vector<Case> cases() {
  const MaskRule causal{}, full{MaskRule::kEverything};
  return {
      shaped("one token", {1, 1, 2}, causal, {clean(1, 1)}),
      shaped("causal", {2, 2, 7}, causal, {clean(5, 5), clean(37, 37)}),
      shaped("causal", {1, 1, 64}, causal, {clean(135, 135), clean(2, 2)}),
      shaped("blocks of 6", {4, 2, 16}, {6}, {clean(40, 40)}),
      shaped("cross", {2, 1, 32}, full, {clean(70, 9), clean(3, 66)}),
      shaped("sliding", {2, 2, 32}, {1, 8},
             {with_noisy(15, 11, 13, 3), with_noisy(1, 0, 1, 7), with_noisy(1, 79, 80, 0)}),
      shaped("block clock", {1, 1, 128}, {4, 4}, {with_noisy(0, 36, 36, 0), with_noisy(7, 8, 12, 0)}),
      shaped("no clean keys", {1, 1, 24}, {1, 50}, {with_noisy(0, 0, 50, 0)}),
      shaped("sliding, many tiles", {2, 1, 64}, {1, 16}, {with_noisy(3, 150, 151, 5)}),
      shaped("groups wider than a tile", {1, 1, 128}, {70, 70}, {with_noisy(0, 140, 140, 9)}),
      shaped("window", {3, 1, 100}, {5, 4}, {window(70, 2, 9), window(0, 0, 3)}),
      rotary({2, 1, 32}, 9, 0),
      rotary({1, 1, 64}, 35, 35),
      rotary({1, 1, 128}, 5, 2),
      rotary({2, 2, 10}, 6, 7),
      shaped("cached", {4, 2, 64}, {1, 16}, {window(600, 1, 16), window(0, 3, 1), window(70, 0, 5)}, kCached),
      shaped("cached, split", {2, 1, 128}, {1, 16}, {window(530, 2, 16), window(64, 1, 3)}, kCached),
      shaped("cached token", {2, 2, 32}, causal, {clean(1, 300), clean(1, 1)}, kCached),
      shaped("sliding, 32 rows of 48", {4, 4, 32}, {1, 8}, std::vector(32, with_noisy(18, 13, 17, 3)),
             kLarge),
      shaped("sliding, 1024", {12, 12, 64}, {1, 16}, {with_noisy(1, 1023, 1024, 5)}, kLarge)};
}

// `length` tokens in each sequence. Under a clock they come twice, clean and noisy; with `cached` tokens
// before them they are one sampling call's, and under a clock all noisy.
Case sized(Sizes& sizes) {
  const std::string mask = sizes.word("mask", {"sliding", "block_clock", "causal", "blocks", "full"});
  const int32_t count = sizes.count("sequences", 1, 1, 4096),
                length = sizes.count("length", 1024, 1, 1 << 17),
                cached = sizes.count("cached", 0, 0, 1 << 17);
  const bool is_clock = mask == "sliding" || mask == "block_clock";
  const int32_t group = is_clock || mask == "blocks" ? sizes.count("window", 16) : 1;
  const int64_t heads = sizes.count("heads", 12, 1, 4096);
  const Heads layout{heads, sizes.count("kv_heads", heads, 1, heads),
                     sizes.count("head_size", 64, 1, kLargestHead)};
  const MaskRule rule{mask == "full" ? MaskRule::kEverything : mask == "sliding" ? 1 : group, group};
  const Sequence sequence = !is_clock    ? clean(length, cached + length)
                            : cached > 0 ? window(cached, 0, length)
                                         : with_noisy(0, length, length, 0);
  return shaped("", layout, rule, std::vector(count, sequence), cached > 0 ? kCached : kTrained);
}

const bool registered =
    add_kernels<forward, backward>(Reference::kKernels) && add_cases({"attention", cases, true, sized});

}  // namespace
}  // namespace dlm
