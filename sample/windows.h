#pragma once

#include <deque>

#include "models/clock/clock.h"
#include "sample/chooser.h"

namespace dlm {

// The Gaussian posterior step from γ_t down to γ_s, towards an estimate e:  z ← keep·z + towards·e +
// spread·ε. A noise temperature τ below 1 pulls towards e harder, which sharpens the samples.
struct PosteriorStep {
  PosteriorStep(double gamma_t, double gamma_s, double noise_temperature);
  double keep, towards, spread;
};

// The latents that follow each draft's committed tokens, and the KV cache of those. The latents live on the
// host: they are a few numbers a token, and their arithmetic is in double.
class Windows {
 public:
  // A sampler that may commit early `looks_ahead`: it also shows the network the window's latents whose
  // clocks have not started.
  Windows(const ClockModel& model, const SamplerSetup& setup, bool looks_ahead);

  // Refills the draft's window on the right, and adds it to its segment.
  void open(Draft& draft, Segment& segment);

  // One forward pass, which caches the segments' clean tokens and denoises the opened windows. Each of those
  // drafts gets a guess for each latent. Returns the next token of each row that predicts one.
  std::vector<Token> denoise(std::vector<Draft>& drafts, std::vector<Segment> segments);

  // Whether a call with a window also passes over the input embeddings.
  bool reads_embeddings() const { return model_.config().soft_input && !blank_input_; }
  std::vector<int> ages(const Draft& draft) const;
  // Forgets the window's first latents and guesses, whose tokens have been committed.
  void drop(Draft& draft, size_t count);
  void clear(Draft& draft);  // all of them

 private:
  struct Latent {
    int age = 0;  // calls since its clock started. From N on it rests at u = 0
    std::vector<double> z;
    std::vector<float> estimate;
  };
  struct Window {
    std::deque<Latent> latents;
    int64_t call = 0;  // of the standard schedule: a latent moves once this has reached its first call
  };

  bool has_started(const Draft& draft, int position) const;
  const float* embedding_of(Token token);
  void update(Latent& latent, int32_t example, int position, const float* goal) const;

  const ClockModel& model_;
  SamplerSetup setup_;
  bool looks_ahead_;
  Calls calls_;
  KvCache cache_;
  double noise_scale_;
  int width_;
  Tensor table_;
  std::optional<SoftInput> soft_input_;  // made when it is first needed, since it copies the embeddings
  Tensor blank_input_;                   // its value at z = 0, if latents start there
  bool rounds_;                          // latents move towards their top token's embedding
  std::vector<float> host_table_;
  std::vector<double> gammas_;  // these three by age
  std::vector<Stream> noise_;
  std::vector<PosteriorStep> steps_;
  Modulations modulations_;      // the clean tokens', then by age
  std::vector<Window> windows_;  // by slot
};

}  // namespace dlm
