#include "data/corpus/rows.h"

#include <algorithm>

#include "engine/error.h"

namespace dlm {
namespace {

constexpr int kPairFrame = 3;  // begin, separator, end

int64_t capped(int64_t length, int64_t most) { return most > 0 ? std::min(length, most) : length; }

// The tokens that a long source must leave to its target. Without a target length that fits, that is
// 1 / `divisor` of the room, or what the longest source leaves if that is more.
int64_t target_reserve(const DataOptions& options, int divisor) {
  const int64_t room = options.context - kPairFrame;
  if (options.target_length > 0 && options.target_length + std::max(options.source_length, 1) <= room) {
    return options.target_length;
  }
  const int64_t left = options.source_length > 0 ? room - options.source_length : 0;
  return capped(std::max({left, room / divisor, int64_t{1}}), options.target_length);
}

// Rows that never cross from one pair or document, an item, to the next. An item gives any number of rows.
class ItemRows : public Rows {
 public:
  int64_t size() const override { return size_; }

  void visit(const Visit& take) const override {
    int64_t row = 0, item = 0;
    for (const Shard& shard : shards_) {
      for (int64_t text = 0; text < shard.texts(); text += texts_per_item_, ++item) {
        for (int64_t part = 0, rows = rows_in(shard, text); part < rows; ++part)
          take({row++, item, &shard, text, part * stride_});
      }
    }
  }

 protected:
  struct Place {
    const Shard* shard;
    int64_t text;  // the item's first
    int64_t row;   // in a bookmark, of the corpus; from `find`, within the item
  };

  ItemRows(std::vector<Shard> shards, SpecialTokens special, DataOptions options, int texts_per_item)
      : special_(special),
        options_(std::move(options)),
        shards_(std::move(shards)),
        texts_per_item_(texts_per_item) {}

  virtual int64_t rows_in(const Shard& shard, int64_t text) const = 0;

  // Bookmarks every 32nd item, which keeps the index of a billion documents in memory. `count` sees them all.
  template <class Count>
  void index(Count count) {
    for (const Shard& shard : shards_) {
      for (int64_t text = 0; text < shard.texts(); text += texts_per_item_) {
        if (text / texts_per_item_ % 32 == 0) bookmarks_.push_back({&shard, text, size_});
        const int64_t rows = rows_in(shard, text);
        count(shard, text, rows == 0);
        items_ += 1;
        cuts_.dropped += rows == 0;
        size_ += rows;
      }
    }
  }

  Place find(int64_t row) const {
    if (row < 0 || row >= size_) throw Error(concat("row ", row, " of ", size_, " does not exist"));
    Place place = *std::prev(std::partition_point(bookmarks_.begin(), bookmarks_.end(),
                                                  [row](const Place& mark) { return mark.row <= row; }));
    place.row = row - place.row;
    for (int64_t rows = 0; place.row >= (rows = rows_in(*place.shard, place.text)); place.row -= rows) {
      place.text += texts_per_item_;
    }
    return place;
  }

  const SpecialTokens special_;
  const DataOptions options_;
  int64_t stride_ = 0;  // the scored tokens of a row that its item outlasts

 private:
  std::vector<Shard> shards_;
  int texts_per_item_;
  std::vector<Place> bookmarks_;
  int64_t size_ = 0;
};

class PairRows final : public ItemRows {
 public:
  PairRows(std::vector<Shard> shards, const Tokenizer& tokenizer, const DataOptions& options)
      : ItemRows(std::move(shards), tokenizer.frame(true), options, 2),
        reserve_(target_reserve(options, 2)),
        has_template_(tokenizer.has_template()) {
    index([&](const Shard& shard, int64_t text, bool is_dropped) {
      const Kept kept = is_dropped ? Kept{0, 0} : keep(shard, text);
      cuts_.sources += !is_dropped && kept.source < shard.length(text);
      cuts_.targets += !is_dropped && kept.target < shard.length(text + 1);
      cuts_.dropped_tokens +=
          shard.length(text) + shard.length(text + 1) - kept.source - kept.target - !kept.is_whole;
    });
  }

  RowShape shape(int64_t row) const override {
    const Place place = find(row);
    return keep(*place.shard, place.text).shape();
  }

  Example at(int64_t row) const override {
    const auto [shard, text, part] = find(row);
    const Kept kept = keep(*shard, text);
    Example example{kept.shape(), {special_.begin}};
    const std::vector<Token> source = shard->bare_text(text, special_);
    // A chat's question is at its end.
    const bool is_chat = has_template_ || std::ranges::count(source, special_.separator) > 0;
    const auto first = is_chat ? source.end() - kept.source : source.begin();
    example.tokens.insert(example.tokens.end(), first, first + kept.source);
    example.tokens.push_back(special_.separator);
    shard->read(shard->start(text + 1), kept.target + !kept.is_whole, example.tokens);
    if (kept.is_whole) example.tokens.push_back(special_.end);
    return example;
  }

 private:
  struct Kept {
    int64_t source, target;
    bool is_whole = true;  // else the target's next token takes the place of the end
    RowShape shape() const { return {static_cast<int>(source + 2), static_cast<int>(target + 1), is_whole}; }
  };

  Kept keep(const Shard& shard, int64_t text) const {
    const int64_t room = options_.context - kPairFrame;
    const int64_t source = capped(shard.length(text), options_.source_length);
    const int64_t target =
        std::min(capped(shard.length(text + 1), options_.target_length), std::max(room - source, reserve_));
    return {std::min(source, room - target), target, target == shard.length(text + 1)};
  }

  int64_t rows_in(const Shard& shard, int64_t text) const override {
    if (!options_.drop_long) return 1;
    const Kept kept = keep(shard, text);
    return kept.source == shard.length(text) && kept.target == shard.length(text + 1);
  }

  int64_t reserve_;
  bool has_template_;
};

class DocumentRows final : public ItemRows {
 public:
  DocumentRows(std::vector<Shard> shards, SpecialTokens special, const DataOptions& options)
      : ItemRows(std::move(shards), special, options, 1), stored_begin_(special.begin != special.end) {
    const bool divides = options.target_length > 0 && !options.drop_long;
    stride_ = capped(options.context - 1, divides ? options.target_length + 1 : 0);
    index([&](const Shard& shard, int64_t text, bool is_dropped) {
      if (length(shard, text) < 0)
        throw InputError(concat(shard.name(), ": document ", text + 1, " has no end token"));
      if (is_dropped) cuts_.dropped_tokens += length(shard, text);
    });
  }

  RowShape shape(int64_t row) const override { return shape_at(find(row)); }

  // Position 0 of a document is its begin token, and the one after its text is its end token.
  Example at(int64_t row) const override {
    const Place place = find(row);
    Example example{shape_at(place), {}};
    const bool opens = place.row == 0;
    if (opens) example.tokens.push_back(special_.begin);
    const int64_t first =
        place.shard->start(place.text) + stored_begin_ + (opens ? 0 : place.row * stride_ - 1);
    place.shard->read(first, example.shape.target + 1 - opens - example.shape.closed, example.tokens);
    if (example.shape.closed) example.tokens.push_back(special_.end);
    return example;
  }

 private:
  int64_t length(const Shard& shard, int64_t text) const { return shard.length(text) - stored_begin_ - 1; }

  int64_t rows_in(const Shard& shard, int64_t text) const override {
    const int64_t tokens = length(shard, text);
    return options_.drop_long && capped(tokens, options_.target_length) < tokens ? 0 : tokens / stride_ + 1;
  }

  RowShape shape_at(const Place& place) const {
    const int64_t left = length(*place.shard, place.text) + 1 - place.row * stride_;
    return {1, static_cast<int>(std::min(left, stride_)), left <= stride_};
  }

  bool stored_begin_;
};

// Slices of all the documents end to end. Each row starts with the last token of the one before.
class PackedRows final : public Rows {
 public:
  PackedRows(std::vector<Shard> shards, SpecialTokens special, int context, bool only_full)
      : shards_(std::move(shards)), begin_(special.begin), starts_{special.begin == special.end ? 1 : 0} {
    for (const Shard& shard : shards_) {
      starts_.push_back(starts_.back() + shard.tokens());
      items_ += shard.texts();
    }
    scored_ = std::max<int64_t>(starts_.back() - 1, 0);
    stride_ = std::clamp<int64_t>(scored_, 1, context - 1);  // too little text gives one short row, not none
    if (only_full) cuts_.dropped_tokens = scored_ % stride_;
    size_ = (scored_ - cuts_.dropped_tokens + stride_ - 1) / stride_;
  }

  int64_t size() const override { return size_; }
  RowShape shape(int64_t row) const override {
    return {1, static_cast<int>(std::min(stride_, scored_ - row * stride_)), false};
  }

  // Row r scores the positions from r·stride + 1 on.
  void visit(const Visit& take) const override {
    int64_t item = 0;
    for (size_t i = 0; i < shards_.size(); ++i) {
      const Shard& shard = shards_[i];
      for (int64_t text = 0; text < shard.texts(); ++text, ++item) {
        const int64_t start = starts_[i] + shard.start(text), end = start + shard.length(text);
        for (int64_t row = std::max<int64_t>(start - 1, 0) / stride_; row < size_ && row * stride_ + 1 < end;
             ++row)
          take({row, item, &shard, text, std::max<int64_t>(row * stride_ + starts_[0] - start, 0)});
      }
    }
  }

  Example at(int64_t row) const override {
    if (row < 0 || row >= size_) throw Error(concat("row ", row, " of ", size_, " does not exist"));
    Example example{shape(row), {}};
    int64_t position = row * stride_;
    const int64_t end = position + example.shape.target + 1;
    if (position < starts_[0]) {  // the first document's begin token, where shards leave those out
      example.tokens.push_back(begin_);
      ++position;
    }
    while (position < end) {
      const auto shard = std::upper_bound(starts_.begin(), starts_.end(), position) - starts_.begin() - 1;
      const int64_t count = std::min(end, starts_[shard + 1]) - position;
      shards_[shard].read(position - starts_[shard], count, example.tokens);
      position += count;
    }
    return example;
  }

 private:
  std::vector<Shard> shards_;
  Token begin_;
  std::vector<int64_t> starts_;
  int64_t scored_ = 0, stride_ = 1, size_ = 0;
};

void check_lengths(const DataOptions& options, bool pairs) {
  const int least = pairs ? kPairFrame + 2 : 2;
  if (options.context < least) {
    throw InputError(
        concat("data.context is ", options.context, ", and a row needs at least ", least, " tokens"));
  }
  if (options.source_length < 0 || options.target_length < 0) {
    throw InputError("data.source_length and data.target_length cannot be negative");
  }
}

}  // namespace

void Rows::report(const std::string& name, const Notice& notice) const {
  const auto say = [&](const std::string& what, int64_t count) {
    if (count > 0 && notice) notice(concat(name, ": ", what, ": ", count));
  };
  const std::string fit = concat(" to fit the context and length limits, of ", items_);
  say("dropped" + fit, cuts_.dropped);
  say("sources cut" + fit, cuts_.sources);
  say("targets cut" + fit, cuts_.targets);
  if (cuts_.dropped + cuts_.sources + cuts_.targets == 0)
    say("tokens dropped after the last full row", cuts_.dropped_tokens);
}

std::shared_ptr<const Rows> rows_of(std::vector<Shard> shards, const Tokenizer& tokenizer,
                                    const DataOptions& options, bool for_training) {
  const bool pairs = !shards.empty() && shards[0].holds_pairs();
  check_lengths(options, pairs);
  if (pairs) return std::make_shared<PairRows>(std::move(shards), tokenizer, options);
  const SpecialTokens special = tokenizer.special();
  if (!options.pack) return std::make_shared<DocumentRows>(std::move(shards), special, options);
  return std::make_shared<PackedRows>(std::move(shards), special, options.context, for_training);
}

void fit_lengths(std::span<const Shard> shards, int most_context, DataOptions& options) {
  const auto nearly_longest = [&](int side) {
    std::vector<int64_t> counts(most_context + 1);
    int64_t pairs = 0;
    for (const Shard& shard : shards) {
      for (int64_t text = side; text < shard.texts(); text += 2, ++pairs)
        ++counts[capped(shard.length(text), most_context)];
    }
    int length = most_context;
    for (int64_t longer = 0; length > 0 && (longer += counts[length]) <= pairs / 200;) --length;
    return length;
  };
  const int source = nearly_longest(0), room = most_context - kPairFrame;
  const int target = std::min(nearly_longest(1), room - std::min(source, room / 2));
  // A prompt for sampling leaves a quarter of the room, or the target length.
  const int needed = source + std::max({target, options.target_length, source / 3 + 1}) + kPairFrame;
  options.context = std::max(options.context, std::min(needed, most_context));
  if (options.target_length > 0) options.target_length = std::max(options.target_length, target);
}

int64_t longest_source(const DataOptions& options) {
  check_lengths(options, true);
  return capped(options.context - kPairFrame - target_reserve(options, 4), options.source_length);
}

}  // namespace dlm
