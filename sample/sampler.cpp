#include "sample/sampler.h"

#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <utility>

#include "data/io/stable_hash.h"
#include "engine/tools/profiler.h"
#include "models/decoder/decoder.h"
#include "sample/best_of.h"
#include "sample/method.h"

namespace dlm {
namespace {

using Take = std::function<void(int64_t, const Sample&)>;

// Filters keep only the first end token away until `min_tokens`, so the others do not count before that.
void unify_ends(Draft& draft, const std::vector<Token>& ends, int min_tokens) {
  const auto first = draft.tokens.begin() + std::min(draft.prompt + min_tokens, draft.length());
  const auto stop = std::find_first_of(first, draft.tokens.end(), ends.begin(), ends.end());
  if (stop != draft.tokens.end()) *stop = ends.front();
}

// A token's keys and values must depend only on the tokens before it, and not on where a prompt ends.
int reusable(const Model& model, const KeptCache& kept, const std::vector<Token>& prompt) {
  const auto* decoder = dynamic_cast<const DecoderModel*>(&model);
  if (decoder == nullptr || !decoder->predicts_next_token() || decoder->network().arrangement().aligned)
    return 0;
  const auto differing =
      std::mismatch(prompt.begin(), prompt.end() - 1, kept.tokens.begin(), kept.tokens.end());
  return static_cast<int>(differing.first - prompt.begin());
}

std::optional<Sample> if_finished(const Draft& draft, Token end) {
  const int limit = draft.limit;
  const auto first = draft.tokens.begin() + draft.prompt,
             last = first + std::min(limit, draft.length() - draft.prompt);
  const auto stop = draft.pattern.empty() ? std::find(first, last, end) : last;
  if (stop == last && last - first < limit) return std::nullopt;
  return Sample{{first, stop}, draft.calls, stop != last || !draft.pattern.empty()};
}

void generate_share(const Model& model, const SampleConfig& config, const SampleRequest& request,
                    Ranks::Share share, NoiseNumbers& numbers, const Take& take) {
  if (share.count == 0) return;
  const int slots = static_cast<int>(std::min<int64_t>(request.batch, share.count)),
            context = model.text().context;
  expect(request.kept == nullptr || request.count == 1, "a kept cache serves one text at a time");
  const std::vector<Token>& ends = request.ends.all;
  KeptCache own;
  KeptCache& kept = request.kept != nullptr ? *request.kept : own;
  if (!kept.sampler) {
    kept.sampler = config.method->sampling.make(
        model, {config, request.seed, slots, ends.front(), static_cast<bool>(request.watch),
                static_cast<int>(std::min<int64_t>(request.batch, request.count))});
  }
  std::vector<Draft> drafts;
  std::map<int64_t, Sample> waiting;
  const int64_t end = share.first + share.count;
  int64_t started = share.first;
  struct Stopwatch {
    double start = 0, first_token = 0;
  };
  std::vector<Stopwatch> stopwatches(slots);
  const auto fresh = [&](int32_t slot) {
    Draft draft{.slot = slot, .tokens = request.prompt(started), .place = started};
    draft.number = numbers.next(draft.tokens);
    if (std::ranges::count(draft.tokens, kNoToken) > 0) {
      draft.pattern.assign(draft.tokens.begin() + 1, draft.tokens.end());
      draft.tokens.resize(1);
    }
    draft.prompt = draft.length();
    expect(draft.prompt > 0 && draft.prompt < context, "a prompt must leave room in the context");
    draft.limit = draft.pattern.empty() ? context : static_cast<int>(draft.pattern.size());
    draft.limit_to(std::min(context - draft.prompt, config.max_tokens > 0 ? config.max_tokens : context));
    draft.cached = reusable(model, kept, draft.tokens);
    stopwatches[slot] = {now()};
    ++started;
    return draft;
  };
  drafts.reserve(slots);
  for (int32_t slot = 0; slot < slots; ++slot) drafts.push_back(fresh(slot));

  for (int64_t delivered = share.first; delivered < end;) {
    kept.sampler->advance(drafts);
    if (request.after_call) request.after_call();
    std::vector<Draft> going_on;
    for (Draft& draft : drafts) {
      Stopwatch& stopwatch = stopwatches[draft.slot];
      if (stopwatch.first_token == 0 && draft.length() > draft.prompt) stopwatch.first_token = now();
      if (draft.pattern.empty()) unify_ends(draft, ends, config.min_tokens);
      if (request.watch) request.watch(draft);
      std::optional<Sample> sample = if_finished(draft, ends.front());
      if (!sample) {
        going_on.push_back(std::move(draft));
        continue;
      }
      if (config.best_of > 1) stopwatch.first_token = now();  // none is certain before the choice
      sample->first_token_seconds = static_cast<float>(stopwatch.first_token - stopwatch.start);
      if (request.kept != nullptr) {
        draft.tokens.resize(std::min<size_t>(draft.cached, draft.prompt + sample->tokens.size()));
        kept.tokens = std::move(draft.tokens);
      }
      waiting.emplace(draft.place, std::move(*sample));
      if (started < end) going_on.push_back(fresh(draft.slot));
    }
    drafts = std::move(going_on);
    for (; waiting.contains(delivered); ++delivered) take(delivered, waiting.extract(delivered).mapped());
  }
}

void generate_all(const Model& model, const SampleConfig& config, const SampleRequest& request,
                  const Take& take, Ranks& ranks) {
  NoiseNumbers own;
  NoiseNumbers& numbers = request.numbers != nullptr ? *request.numbers : own;
  if (ranks.count() == 1) return generate_share(model, config, request, {0, request.count}, numbers, take);
  const auto pass_over = [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) numbers.next(request.prompt(i));
  };
  // A round ends with batches that are not full, so it is long. It also ends with the only output.
  constexpr int64_t kBatchesInRound = 8;
  for (int64_t done = 0; done < request.count;) {
    const int64_t round = std::min(request.count - done, kBatchesInRound * request.batch * ranks.count());
    const Ranks::Share share = ranks.share_of(round);
    pass_over(done, done + share.first);
    std::vector<Token> packed;  // each sample's length, its three other fields, and its tokens
    generate_share(model, config, request, {done + share.first, share.count}, numbers,
                   [&](int64_t, const Sample& sample) {
                     packed.insert(packed.end(),
                                   {static_cast<Token>(sample.tokens.size()), sample.calls,
                                    sample.ended ? 1 : 0, std::bit_cast<Token>(sample.first_token_seconds)});
                     packed.insert(packed.end(), sample.tokens.begin(), sample.tokens.end());
                   });
    pass_over(done + share.first + share.count, done + round);
    for (const std::vector<Token>& part : ranks.gather_lists(packed)) {
      for (auto next = part.begin(); next != part.end(); next += 4 + next[0]) {
        take(done++, {{next + 4, next + 4 + next[0]}, next[1], next[2] != 0, std::bit_cast<float>(next[3])});
      }
    }
  }
}

}  // namespace

void Draft::limit_to(int room) {
  if (room < std::ssize(pattern))
    throw InputError(concat("a prompt with gaps has ", pattern.size(), " tokens, and only ", room, " fit"));
  limit = std::min(limit, room);
}

Segment Draft::take_uncached(bool shifted) {
  if (shifted) cached = std::min(cached, length() - 1);
  const Segment segment{.example = number,
                        .clean = std::span(tokens).subspan(cached),
                        .cached = cached,
                        .slot = slot,
                        .prompt = prompt};
  cached = length();
  ++calls;
  return segment;
}

int32_t NoiseNumbers::next(std::span<const Token> prompt) {
  const uint64_t hash = stable_hash(format_tokens(prompt));
  return static_cast<int32_t>((hash + earlier_[hash]++) & INT32_MAX);
}

void generate(const Model& model, const SampleConfig& config, const SampleRequest& request, const Take& take,
              Ranks& ranks) {
  expect(config.method != nullptr, "the sample settings are not resolved");
  if (config.best_of == 1) return generate_all(model, config, request, take, ranks);
  SampleRequest more = request;
  more.count *= config.best_of;
  more.prompt = [&](int64_t i) { return request.prompt(i / config.best_of); };
  more.watch = nullptr;
  more.kept = nullptr;
  std::vector<Sample> draws;
  const auto choose = [&](int64_t i, const Sample& draw) {
    draws.push_back(draw);
    if (std::ssize(draws) == config.best_of) take(i / config.best_of, most_agreed(std::exchange(draws, {})));
  };
  generate_all(model, config, more, choose, ranks);
}

}  // namespace dlm
