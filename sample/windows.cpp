#include "sample/windows.h"

#include <algorithm>
#include <numeric>

#include "ops/noise/noise.h"

namespace dlm {

// With r = exp(γ_s - γ_t), the mean is α_s·(r·z/α_t + (1 - r)·e) and the variance is (1 - r)·σ_s². The mean
// takes r^(1/τ) for r: Plaid's temperature to first order, and stable over the long steps of a small N.
PosteriorStep::PosteriorStep(double gamma_t, double gamma_s, double noise_temperature) {
  const NoiseLevel<double> t(gamma_t), s(gamma_s);
  const double fall = std::min(0.0, gamma_s - gamma_t);
  keep = std::exp(fall / noise_temperature) * s.alpha / t.alpha;
  towards = -std::expm1(fall / noise_temperature) * s.alpha;
  spread = std::sqrt(-std::expm1(fall)) * s.sigma;
}

Windows::Windows(const ClockModel& model, const SamplerSetup& setup, bool looks_ahead)
    : model_(model),
      setup_(setup),
      looks_ahead_(looks_ahead),
      calls_(model.device()),
      cache_{setup.slots},
      noise_scale_(setup_.config.temperature == 0 ? setup_.config.greedy_noise : 1),
      width_(model.config().latent),
      table_(model.table()),
      rounds_(setup_.config.estimate == "token"),
      windows_(setup.slots) {
  if (noise_scale_ == 0) soft_input_ = model.soft_input(table_);
  if (soft_input_ && !soft_input_->feeds_back())
    blank_input_ = (*soft_input_)(zeros(model.device(), 1, width_), zeros(model.device(), 1, 1));
  const ScheduleCurve curve = model.curve();
  for (int age = 0; age <= setup_.config.updates; ++age) {
    gammas_.push_back(curve.at(1 - static_cast<double>(age) / setup_.config.updates).gamma);
    noise_.push_back(random_stream(setup.seed, Purpose::kSamplerNoise, age));
    if (age > 0) steps_.emplace_back(gammas_[age - 1], gammas_[age], setup_.config.noise_temperature);
  }
  modulations_ = model.modulations_at({gammas_.begin(), gammas_.end()});
}

bool Windows::has_started(const Draft& draft, int position) const {
  return (looks_ahead_ && !setup_.config.stagger) ||
         model_.clock().first_call(position - draft.prompt, setup_.config.updates) <=
             windows_[draft.slot].call;
}

void Windows::open(Draft& draft, Segment& segment) {
  const Clock& clock = model_.clock();
  const int committed = draft.length() - draft.prompt;
  Window& window = windows_[draft.slot];
  if (draft.calls == 1) {
    clear(draft);
    draft.limit_to(clock.room(draft.prompt));
  }
  // Early commits skip the calls in which nothing would move.
  window.call = std::max(window.call, clock.first_call(committed, setup_.config.updates));
  for (int position = draft.length() + static_cast<int>(window.latents.size());
       position < draft.prompt + clock.reach(draft.prompt, committed) &&
       (looks_ahead_ || has_started(draft, position));
       ++position) {
    Latent& latent = window.latents.emplace_back(Latent{.estimate = std::vector<float>(width_)});
    for (int d = 0; d < width_; ++d)
      latent.z.push_back(static_cast<float>(noise_scale_ * noise_[0].normal(draft.number, position, d)));
  }
  segment.noisy = static_cast<int32_t>(window.latents.size());
  segment.noisy_start = draft.length();
}

std::vector<Token> Windows::denoise(std::vector<Draft>& drafts, std::vector<Segment> segments) {
  std::vector<float> z, gamma, previous;
  std::vector<Site> sites, noisy;
  std::vector<std::vector<int32_t>> conditions(drafts.size());
  for (size_t i = 0; i < drafts.size(); ++i) {
    const Draft& draft = drafts[i];
    for (int j = segments[i].predictions - 1; j >= 0; --j)
      sites.push_back({draft.tokens, draft.prompt, draft.length() - j});
    for (int j = 0; j < segments[i].noisy; ++j) {
      const Latent& latent = windows_[draft.slot].latents[j];
      z.insert(z.end(), latent.z.begin(), latent.z.end());
      const int age = std::min(latent.age, setup_.config.updates);
      gamma.push_back(static_cast<float>(gammas_[age]));
      conditions[i].push_back(1 + age);
      previous.insert(previous.end(), latent.estimate.begin(), latent.estimate.end());
      noisy.push_back({draft.tokens, draft.prompt, draft.length() + j, draft.is_gap(draft.length() + j)});
    }
    segments[i].conditions = conditions[i];
  }
  if (!soft_input_ && !noisy.empty()) soft_input_ = model_.soft_input(table_);
  calls_.begin();
  Parcel& inputs = calls_.inputs;
  const Batch batch = model_.network().batch_of(inputs, model_.mask_rule(), segments, &cache_);
  ClockModel::Latents latents;
  if (!noisy.empty()) latents = {inputs.add(z, width_), inputs.add(gamma), inputs.add(previous, width_)};
  // Latents with no noise that have not yet moved need no pass over the embeddings.
  const bool are_blank = blank_input_ && !z.empty() && std::ranges::all_of(z, [](float x) { return x == 0; });
  const RowIndex blanks =
      are_blank ? RowIndex(inputs, std::vector<int32_t>(noisy.size()), false) : RowIndex();
  // One pass over the head serves the predicting rows too, with a prior of zero.
  const size_t predictions = sites.size();
  sites.insert(sites.end(), noisy.begin(), noisy.end());
  std::vector<int32_t> latent_of(sites.size(), -1);
  std::iota(latent_of.end() - std::ssize(noisy), latent_of.end(), 0);
  const RowIndex priors = predictions > 0 ? RowIndex(inputs, latent_of, false) : RowIndex();
  // A blank latent's prior is zero too, so unless an estimate is wanted the head needs no table.
  const bool feeds_back = model_.config().self_conditioning > 0,
             reads_table = !noisy.empty() && (!are_blank || feeds_back || !rounds_);
  const Chooser chooser(setup_, calls_, sites, reads_table ? width_ : 0);
  calls_.run(batch, [&] {
    if (soft_input_ && latents.z)
      latents.soft_input = are_blank ? take_rows(blank_input_, blanks)
                                     : (*soft_input_)(latents.z, latents.gamma, latents.previous);
    auto [hidden, logits] =
        model_.denoise(batch, latents, table_, {.cache = &cache_, .modulations = &modulations_}, 1);
    if (!reads_table) logits.query = logits.table = {};
    if (predictions > 0) {
      logits.hidden = hidden;
      if (logits.query) logits.query = take_rows(logits.query, priors);
    }
    chooser.choose(logits, batch.read_ids);
  });
  Chosen chosen = chooser.chosen();

  auto n = static_cast<int64_t>(predictions);
  for (size_t i = 0; i < drafts.size(); ++i) {
    if (segments[i].noisy == 0) continue;
    Draft& draft = drafts[i];
    Window& window = windows_[draft.slot];
    draft.guesses.clear();
    for (Latent& latent : window.latents) {
      const float* estimate = reads_table ? &chosen.estimates[n * width_] : nullptr;
      if (const Token known = draft.known_at(sites[n].position); known != kNoToken) {
        chosen.tokens[n] = known;
        chosen.confidences[n] = 1;
        estimate = embedding_of(known);
      }
      if (has_started(draft, sites[n].position))
        update(latent, draft.number, sites[n].position, rounds_ ? embedding_of(chosen.tokens[n]) : estimate);
      if (feeds_back) latent.estimate.assign(estimate, estimate + width_);
      const float time = std::max(0.f, 1 - static_cast<float>(latent.age) / setup_.config.updates);
      draft.guesses.push_back({chosen.tokens[n], time, chosen.confidences[n]});
      ++n;
    }
    ++window.call;
  }
  chosen.tokens.resize(predictions);
  return chosen.tokens;
}

const float* Windows::embedding_of(Token token) {
  if (host_table_.empty()) host_table_ = read<float>(table_);
  return &host_table_[int64_t{token} * width_];
}

void Windows::update(Latent& latent, int32_t example, int position, const float* goal) const {
  if (latent.age++ >= setup_.config.updates) return;
  const PosteriorStep& step = steps_[latent.age - 1];
  for (int d = 0; d < width_; ++d) {
    latent.z[d] = step.keep * latent.z[d] + step.towards * goal[d];
    if (noise_scale_ > 0)
      latent.z[d] += noise_scale_ * step.spread * noise_[latent.age].normal(example, position, d);
  }
}

std::vector<int> Windows::ages(const Draft& draft) const {
  std::vector<int> result;
  for (const Latent& latent : windows_[draft.slot].latents) result.push_back(latent.age);
  return result;
}

void Windows::drop(Draft& draft, size_t count) {
  std::deque<Latent>& latents = windows_[draft.slot].latents;
  const auto dropped = static_cast<int64_t>(std::min(count, latents.size()));
  latents.erase(latents.begin(), latents.begin() + dropped);
  draft.guesses.erase(draft.guesses.begin(), draft.guesses.begin() + dropped);
}

void Windows::clear(Draft& draft) {
  windows_[draft.slot] = {};
  draft.guesses.clear();
}

}  // namespace dlm
