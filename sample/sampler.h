#pragma once

#include <functional>
#include <memory>
#include <unordered_map>

#include "engine/ranks/ranks.h"
#include "models/decoder/batch.h"
#include "models/model.h"

namespace dlm {

struct Method;

// The recipe's [sample] table. `dlm recipes --keys` describes each key.
struct SampleConfig {
  std::string sampler = "auto", estimate = "auto";
  int updates = 0, max_tokens = 0;
  double temperature = -1, noise_temperature = 1, threshold = 0.9;
  int top_k = 0, min_tokens = 0, length_penalty_start = 0;
  double top_p = 1, repetition_penalty = 1, length_penalty = 1;
  bool penalise_prompt = false;

  // Ours, not the papers'.
  double greedy_noise = 1;
  bool stagger = true, lookup = true;
  int best_of = 1;

  OwnSettings own;                 // the keys that methods add
  const Method* method = nullptr;  // once resolved

  // With every automatic choice made for this model.
  SampleConfig resolved(const ModelConfig& model, bool conditional) const;
};

// What a sampler believes about a position that it has not committed.
struct Guess {
  Token token = kNoToken;  // none for a position that is still masked
  float noise = 1;         // its time: 1 is pure noise, 0 is clean
  float confidence = 0;    // the token's probability, or the method's nearest thing to it
};

// A text in the making, and its slot of the KV cache.
struct Draft {
  int32_t number = 0, slot = 0;  // the number names its random draws
  std::vector<Token> tokens;     // the prompt, then what has been committed
  int prompt = 0, cached = 0;
  int calls = 0;  // forward passes
  int limit = 0;  // the most tokens after the prompt. A sampler with a shorter canvas lowers it
  // If the prompt had gaps: all of it but its first token, which is then `prompt`. A gap is kNoToken.
  std::vector<Token> pattern;

  // For a watcher. The guesses are for the positions after `tokens`.
  int64_t place = 0;  // in its request
  std::vector<Guess> guesses;
  int accepted = -1;          // after a verification: how many drafted tokens it kept
  Token rejected = kNoToken;  // and the one that the last committed token replaced

  int length() const { return static_cast<int>(tokens.size()); }
  Token known_at(int position) const { return in_pattern(position) ? pattern[position - prompt] : kNoToken; }
  bool is_gap(int position) const { return in_pattern(position) && pattern[position - prompt] == kNoToken; }
  bool in_pattern(int position) const { return position - prompt < std::ssize(pattern); }
  void limit_to(int room);  // throws if the pattern needs more
  // The tokens that the cache lacks, as the start of this draft's part of a forward pass. A `shifted`
  // network reads the last token in every pass.
  Segment take_uncached(bool shifted = false);
};

struct SamplerSetup {
  SampleConfig config;  // resolved
  uint64_t seed = 0;
  int slots = 1;  // the most drafts at a time
  Token end = 0;
  bool watched = false;  // guesses that cost extra work are wanted
  int side_by_side = 1;  // what `slots` would be on one rank
};

// One forward pass over all the drafts, after which each commits as many tokens as it is ready to. A draft
// with no calls is new to its slot.
class Sampler {
 public:
  virtual ~Sampler() = default;
  virtual void advance(std::vector<Draft>& drafts) = 0;
};

struct Sample {
  std::vector<Token> tokens;  // after the prompt, and without the end token
  int calls = 0;
  bool ended = false;             // by the end token, not by a limit of length
  float first_token_seconds = 0;  // from when it took its slot
};

// Numbers each sample by its prompt, and by how many samples have had that prompt before it.
class NoiseNumbers {
 public:
  int32_t next(std::span<const Token> prompt);

 private:
  std::unordered_map<uint64_t, uint32_t> earlier_;
};

// The tokens that end a text. Samplers know only the first, and any other is replaced by it.
struct EndTokens {
  EndTokens(Token only = 0) : all{only} {}                          // NOLINT(google-explicit-constructor)
  EndTokens(std::vector<Token> tokens) : all(std::move(tokens)) {}  // NOLINT(google-explicit-constructor)
  std::vector<Token> all;
};

// Lets one text after another, each in a request of its own, share what their tokens start with.
struct KeptCache {
  std::unique_ptr<Sampler> sampler;
  std::vector<Token> tokens;  // those that its cache holds
};

struct SampleRequest {
  int64_t count = 0;
  // A prompt may have gaps (kNoToken) if the method fills them. Its sample is then the whole text.
  std::function<std::vector<Token>(int64_t)> prompt;
  EndTokens ends;
  uint64_t seed = 0;
  int batch = 32;
  // If given, sees each of this rank's drafts after every call. Its tokens may run past the text's end.
  std::function<void(const Draft&)> watch;
  std::function<void()> after_call;  // if given, runs after every forward pass
  NoiseNumbers* numbers = nullptr;   // if given, this request goes on from earlier ones
  KeptCache* kept = nullptr;         // for a request of one text
};

// Hands over the samples in order. A finished draft's slot is refilled at once; on the CPU a sample depends
// only on its prompt, which repeat of that prompt it is, and the seed. The ranks share the work, and each is
// handed all the samples. `config` must be resolved. Under its `best_of`, nothing is watched or kept.
void generate(const Model& model, const SampleConfig& config, const SampleRequest& request,
              const std::function<void(int64_t, const Sample&)>& take, Ranks& ranks = Ranks::alone());

}  // namespace dlm
