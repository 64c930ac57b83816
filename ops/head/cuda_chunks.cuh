#pragma once

// cuBLAS makes hidden·weightᵀ one chunk at a time, in the operands' type unless a token is to be chosen. Both
// passes cut the same chunks, so a backward pass that makes them again gets the forward pass's bits.

#include <algorithm>
#include <vector>

#include "engine/cuda/cuda.h"
#include "ops/head/head.h"
#include "ops/matmul/matmul.h"

namespace dlm::head {

struct Chunk {
  int64_t first_row, first_token;
  InOut products;        // [rows, tokens] of hidden·weightᵀ. A row has room up to a multiple of 8
  LogitTerms<In> terms;  // cut to those rows and tokens
  bool is_last;          // of its rows

  View rows_of(const View& view) const { return view.row_range(first_row, products.rows); }
  View tokens_of(const View& view) const { return view.row_range(first_token, products.cols); }
};

class Chunks {
 public:
  // The products lie in `kept`, or else in scratch of that type.
  Chunks(const LogitTerms<In>& all, const InOut& kept, DType scratch)
      : all_(all), kept_(kept), scratch_(scratch) {
    // Wider chunks need fewer launches. They need no more scratch if they are kept, or have few rows.
    const int64_t widening = kept ? kWidest : kRows / std::max<int64_t>(all.hidden.rows, 1);
    const int64_t tokens = kTokens * std::clamp<int64_t>(widening, 1, kWidest);
    // cuBLAS is fastest on multiples of 8, so a large vocabulary's last few tokens go alone.
    const int64_t vocabulary = all.weight.rows, bulk = vocabulary > kTokens ? vocabulary / 8 * 8 : vocabulary;
    for (int64_t token = 0; token < bulk; token += tokens) borders_.push_back(token);
    borders_.push_back(bulk);
    if (bulk < vocabulary) borders_.push_back(vocabulary);
  }

  // No chunk has more. Kept products are not cut by rows: each cut would read and write all of dweight again,
  // and leave dhidden's product too few tiles to fill a GPU.
  int64_t rows() const { return kept_ ? all_.hidden.rows : std::min(all_.hidden.rows, kRows); }
  int64_t tokens() const { return borders_[1]; }
  bool divide_tokens() const { return borders_.size() > 2; }

  // Calls visit(chunk), for all the tokens of some rows before the next. Its products are made first if
  // `makes`.
  template <class Visit>
  void for_each(Cuda& gpu, bool makes, const Visit& visit) const {
    const Tensor scratch = kept_ ? Tensor() : Tensor(gpu, rows(), round_up(tokens(), 8), scratch_);
    for (int64_t row = 0; row < all_.hidden.rows; row += rows()) {
      for (size_t i = 1; i < borders_.size(); ++i) {
        const int64_t height = std::min(rows(), all_.hidden.rows - row), token = borders_[i - 1],
                      width = borders_[i] - token;
        const LogitTerms<In> terms{all_.hidden.row_range(row, height), all_.weight.row_range(token, width),
                                   all_.bias.col_range(token, width),  all_.cap,
                                   all_.query.row_range(row, height),  all_.table.row_range(token, width)};
        const View products =
            kept_ ? kept_.block(row, height, token, width) : scratch.view().block(0, height, 0, width);
        if (makes) dispatch(gpu, Matmul{terms.hidden, false, terms.weight, true, products});
        visit(Chunk{row, token, products, terms, i + 1 == borders_.size()});
      }
    }
  }

 private:
  // 64 MiB in bf16. The fp32 sums of dweight and dhidden are revisited once a chunk, which at this size and a
  // width of 768 costs about 2 bytes of traffic a logit: as much as writing the chunk once.
  static constexpr int64_t kRows = 4096, kTokens = 8192, kWidest = 8;

  LogitTerms<In> all_;
  InOut kept_;
  DType scratch_;
  std::vector<int64_t> borders_;
};

}  // namespace dlm::head
