#include "sample/speculative.h"

#include <algorithm>

#include "sample/lookup.h"
#include "sample/windows.h"

namespace dlm {
namespace {

// The paper's guesses: the window's alone.
class SpeculativeSampler : public Sampler {
 public:
  SpeculativeSampler(const ClockModel& model, const SamplerSetup& setup)
      : end_(setup.end), is_greedy_(setup.config.temperature == 0), windows_(model, setup, true) {}

  void advance(std::vector<Draft>& drafts) override {
    std::vector<Segment> segments;
    for (Draft& draft : drafts) {
      const int committed = draft.length();
      const bool drafts_on = propose(draft);
      Segment& segment = segments.emplace_back(draft.take_uncached());
      segment.predictions = 1 + draft.length() - committed;
      if (!drafts_on) continue;
      windows_.drop(draft, draft.length() - committed);
      windows_.open(draft, segment);
    }
    const std::vector<Token> predicted = windows_.denoise(drafts, segments);
    const Token* next = predicted.data();
    for (size_t i = 0; i < drafts.size(); next += segments[i++].predictions) {
      Draft& draft = drafts[i];
      const int proposed = segments[i].predictions - 1;
      const auto proposal = draft.tokens.end() - proposed;
      const auto matched =
          static_cast<int>(std::mismatch(proposal, draft.tokens.end(), next).first - proposal);
      draft.accepted = proposed > 0 ? matched : -1;
      draft.rejected = matched < proposed ? proposal[matched] : kNoToken;
      draft.cached -= proposed - matched;
      draft.tokens.resize(draft.cached);
      draft.tokens.push_back(next[matched]);
      if (segments[i].noisy == 0) {
        windows_.drop(draft, matched + 1);
        draft.guesses.clear();
      } else if (matched == proposed) {
        windows_.drop(draft, 1);
      } else {
        windows_.clear(draft);
      }
      learn(draft, matched, proposed, segments[i].noisy > 0);
    }
  }

 protected:
  // Appends the guesses to verify, and returns whether to draft behind them. A drawn guess shares its noise,
  // and may hold at any confidence.
  virtual bool propose(Draft& draft) {
    constexpr float kLeastToVerify = 0.1f, kLeastToDraft = 0.2f;
    const int committed = draft.length();
    float chance = 1;
    for (const Guess& guess : draft.guesses) {
      if (is_greedy_ && draft.length() > committed && chance * guess.confidence < kLeastToVerify) break;
      if (is_last(draft, guess)) return false;
      chance *= guess.confidence;
      draft.tokens.push_back(guess.token);
    }
    return chance >= kLeastToDraft;
  }
  // After a call that committed `matched` guesses and one token more, of those `proposed`.
  virtual void learn(const Draft& /*draft*/, int /*matched*/, int /*proposed*/, bool /*drafted*/) {}

  // No row need follow it.
  bool is_last(const Draft& draft, const Guess& guess) const {
    return guess.token == end_ || draft.length() + 1 >= draft.prompt + draft.limit;
  }

  Token end_;
  bool is_greedy_;
  Windows windows_;
};

// The time that one more row for each text adds, as a share of a call with one each. These are constants of a
// kind of device, so no choice follows a timing.
float row_cost(const Device& device, int texts) {
  const float alone = !device.takes_packed_weights() ? 0.005f : device.has_fast_bf16() ? 0.04f : 0.12f;
  return alone * texts / (1 + alone * (texts - 1));
}

// A row is worth running if it should win more tokens than its time would at the text's pace so far.
class LookupSampler : public SpeculativeSampler {
 public:
  LookupSampler(const ClockModel& model, const SamplerSetup& setup)
      : SpeculativeSampler(model, setup),
        row_cost_(row_cost(model.device(), setup.side_by_side)),
        window_cost_(row_cost_ * model.clock().window()),
        records_(setup.slots) {
    constexpr float kSoftInputCost = 2.5f;  // for each of its numbers, over a weight's in a product
    if (!windows_.reads_embeddings()) return;
    window_cost_ += kSoftInputCost * model.network().embeddings().size() / model.parameters().count();
    if (!model.network().reads_latents()) window_cost_ = INFINITY;  // it would never win that back
  }

 private:
  // How a text has gone.
  struct Record {
    Lookup lookup;
    float tokens = 1, time = 1;  // time is in calls of one row
    float won = 0, windows = 0;  // the tokens that its windows added to lookup's
    bool had_window = false;
  };

  bool propose(Draft& draft) override {
    constexpr size_t kMostGuesses = 15;
    constexpr float kLeastIfDrawn = 0.3f,
                    kHopedFor = 1;  // tokens, from a window, until a text shows otherwise
    Record& record = records_[draft.slot];
    if (draft.calls == 0) record = {};
    record.had_window = !draft.guesses.empty();
    if (!record.had_window) windows_.clear(draft);
    const float pace = record.tokens / record.time;
    float chance = 1;
    for (size_t i = 0; i < kMostGuesses; ++i) {
      Guess guess = record.lookup.guess(draft.tokens),
            denoised = i < draft.guesses.size() ? draft.guesses[i] : Guess();
      if (!is_greedy_ && denoised.token != kNoToken)
        denoised.confidence = std::max(denoised.confidence, kLeastIfDrawn);
      if (denoised.token == guess.token) {
        guess.confidence += (1 - guess.confidence) * denoised.confidence;
      } else if (denoised.confidence > guess.confidence) {
        guess = denoised;
      }
      if (chance * guess.confidence < row_cost_ * pace) break;
      if (is_last(draft, guess)) return false;
      chance *= guess.confidence;
      draft.tokens.push_back(guess.token);
    }
    // The window is of use only if all of those hold.
    return chance * (record.won + kHopedFor) / (record.windows + 1) >= window_cost_ * pace;
  }

  void learn(const Draft& draft, int matched, int proposed, bool drafted) override {
    constexpr float kKept = 0.98f;  // what is forgotten lets a long text try its window again
    Record& record = records_[draft.slot];
    int looked_up = 0;  // of the matches, as far as lookup alone would have come
    for (int i = 0; i <= matched; ++i) {
      const bool is_hit = record.lookup.learn(std::span(draft.tokens).first(draft.length() - matched + i));
      looked_up += is_hit && looked_up == i && i < matched;
    }
    record.tokens += matched + 1;
    record.time += 1 + row_cost_ * proposed + (drafted ? window_cost_ : 0);
    record.won = kKept * record.won + (record.had_window ? matched - looked_up : 0);
    record.windows = kKept * record.windows + (record.had_window ? 1 : 0);
  }

  float row_cost_, window_cost_;
  std::vector<Record> records_;  // by slot
};

}  // namespace

std::unique_ptr<Sampler> speculative_sampler(const ClockModel& model, const SamplerSetup& setup) {
  if (setup.config.lookup) return std::make_unique<LookupSampler>(model, setup);
  return std::make_unique<SpeculativeSampler>(model, setup);
}

}  // namespace dlm
