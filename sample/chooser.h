#pragma once

#include <optional>

#include "engine/memory/replays.h"
#include "models/decoder/batch.h"
#include "ops/pick/pick.h"
#include "sample/keys.h"
#include "sample/sampler.h"

namespace dlm {

// A sampler's forward passes. Each is one upload, the device's work, and one read. The work is replayed when
// its shapes have come before, since queuing it takes a GPU's host far longer than the GPU takes to do it.
class Calls {
 public:
  explicit Calls(Device& device) : inputs(device), results(device), replays_(device) {}

  // Empties the parcels for the next call.
  void begin();
  // `work` may depend on the batch and on the parcels' tensors, and on nothing else that changes.
  void run(const Batch& batch, const std::function<void()>& work);

  Parcel inputs, results;

 private:
  Replays replays_;
};

// Where a row's token will stand: after `known`, which starts with the prompt, or further on.
struct Site {
  std::span<const Token> known;
  int prompt, position;
  bool is_gap = false;  // which no end token may fill
};

struct Chosen {
  std::vector<Token> tokens;
  std::vector<float> confidences, estimates;
};

// Picks one call's tokens as the [sample] table says. A position's draw has the same noise in every call and
// sampler.
class Chooser {
 public:
  // Before the call runs, with a site for each row of the logits. `latent` is the estimates' width, or 0.
  Chooser(const SamplerSetup& setup, Calls& calls, std::span<const Site> sites, int latent = 0);
  // As part of its work. `ids` has a row for each site.
  void choose(const Logits& logits, const Tensor& ids) const;
  // After it.
  Chosen chosen() const;

 private:
  const Parcel& results_;
  Draw draw_;
  std::optional<Filters> filters_;
  Choice choice_;
};

// For the record of a method that is a `DecoderModel` and samples through a chooser: the shared keys that it
// reads, their automatic values, and when they have no effect. With `reads_mean`, the sampler uses the whole
// filtered distribution, and not just a draw.
KeyNames decoder_keys_and(KeyNames more);
void resolve_choice(SampleConfig& config, bool conditional);
Scopes with_choice_scopes(Scopes scopes, const SampleConfig& resolved, bool reads_mean = false);

}  // namespace dlm
