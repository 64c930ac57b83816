#include "sample/clock.h"

#include <deque>
#include <map>

#include "ops/noise/noise.h"

namespace dlm {
namespace {

// The window lives on the host: it is a few numbers a token, and its arithmetic is in double.
struct Latent {
  int age = 0;  // updates so far
  std::vector<double> z;
  std::vector<float> estimate;
};
using Window = std::deque<Latent>;

class ClockSampler : public Sampler {
 public:
  ClockSampler(const ClockModel& model, const SamplerSetup& setup)
      : model_(model),
        config_(setup.config),
        seed_(setup.seed),
        cache_(model.network().make_cache(setup.slots)),
        width_(model.config().latent),
        table_(model.table()) {
    if (config_.estimate == "token") host_table_ = read<float>(table_);
    const ScheduleCurve curve = model.curve();
    for (int age = 0; age <= config_.updates; ++age) {
      gammas_.push_back(curve.at(1 - static_cast<double>(age) / config_.updates).gamma);
      noise_.push_back(random_stream(seed_, Purpose::kSamplerNoise, age));
      if (age > 0) steps_.emplace_back(gammas_[age - 1], gammas_[age], config_.noise_temperature);
    }
  }

  void advance(std::vector<Draft>& drafts) override {
    std::vector<Segment> segments;
    std::vector<float> z, gamma, previous;
    for (Draft& draft : drafts) {
      const Window& window = refill(draft);
      Segment& segment = segments.emplace_back(draft.take_uncached());
      segment.noisy = static_cast<int32_t>(window.size());
      segment.noisy_start = draft.length();
      for (const Latent& latent : window) {
        z.insert(z.end(), latent.z.begin(), latent.z.end());
        gamma.push_back(static_cast<float>(gammas_[latent.age]));
        previous.insert(previous.end(), latent.estimate.begin(), latent.estimate.end());
      }
    }
    Device& device = model_.device();
    const Batch batch(device, model_.mask_rule(), segments, cache_.slot_size);
    const ClockModel::Latents latents{upload(device, z, width_), upload(device, gamma),
                                      upload(device, previous, width_)};
    const Choice choice = choose_tokens(model_.denoise(batch, latents, table_, {.cache = &cache_}).logits,
                                        {static_cast<float>(config_.temperature),
                                         random_stream(seed_, Purpose::kTokenDraw), batch.latent_ids});
    const std::vector<Token> tokens = read<Token>(choice.token);
    const std::vector<float> estimates = read<float>(choice.estimate),
                             confidences = read<float>(choice.confidence);

    int64_t n = 0;
    for (Draft& draft : drafts) {
      Window& window = windows_[draft.slot];
      int position = draft.length();
      draft.guesses.clear();
      for (Latent& latent : window) {
        update(latent, draft.number, position++, tokens[n], &estimates[n * width_]);
        if (latent.age == config_.updates) {
          draft.tokens.push_back(tokens[n]);
        } else {
          draft.guesses.push_back(
              {tokens[n], 1 - static_cast<float>(latent.age) / config_.updates, confidences[n]});
        }
        ++n;
      }
      while (!window.empty() && window.front().age == config_.updates) window.pop_front();
    }
  }

 private:
  // Adds the latents whose clocks start at this call.
  const Window& refill(const Draft& draft) {
    Window& window = windows_[draft.slot];
    if (draft.calls == 0) window.clear();
    for (int position = draft.length() + static_cast<int>(window.size()); position < model_.text().context;
         ++position) {
      if (int64_t{position - draft.prompt} * config_.updates / model_.config().window > draft.calls) break;
      Latent& latent = window.emplace_back(Latent{.estimate = std::vector<float>(width_)});
      for (int d = 0; d < width_; ++d) latent.z.push_back(noise_[0].normal(draft.number, position, d));
    }
    return window;
  }

  void update(Latent& latent, int32_t example, int position, Token token, const float* estimate) const {
    const PosteriorStep& step = steps_[latent.age++];
    if (latent.age == config_.updates) return;
    const float* goal = host_table_.empty() ? estimate : &host_table_[int64_t{token} * width_];
    for (int d = 0; d < width_; ++d) {
      latent.z[d] = step.keep * latent.z[d] + step.towards * goal[d] +
                    step.spread * noise_[latent.age].normal(example, position, d);
    }
    if (model_.config().self_conditioning > 0) latent.estimate.assign(estimate, estimate + width_);
  }

  const ClockModel& model_;
  SampleConfig config_;
  uint64_t seed_;
  KvCache cache_;
  int width_;
  Tensor table_;
  std::vector<float> host_table_;
  std::vector<double> gammas_;  // these three by age
  std::vector<Stream> noise_;
  std::vector<PosteriorStep> steps_;
  std::map<int32_t, Window> windows_;  // by slot
};

}  // namespace

// With r = exp(γ_s - γ_t), the mean is α_s·(r·z/α_t + (1 - r)·e) and the variance is (1 - r)·σ_s². The mean
// takes r^(1/τ) for r: Plaid's temperature to first order, and stable over the long steps of a small N.
PosteriorStep::PosteriorStep(double gamma_t, double gamma_s, double noise_temperature) {
  const NoiseLevel<double> t(gamma_t), s(gamma_s);
  const double fall = std::min(0.0, gamma_s - gamma_t);
  keep = std::exp(fall / noise_temperature) * s.alpha / t.alpha;
  towards = -std::expm1(fall / noise_temperature) * s.alpha;
  spread = std::sqrt(-std::expm1(fall)) * s.sigma;
}

std::unique_ptr<Sampler> clock_sampler(const ClockModel& model, const SamplerSetup& setup) {
  return std::make_unique<ClockSampler>(model, setup);
}

}  // namespace dlm
