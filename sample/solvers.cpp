#include "sample/solvers.h"

#include <algorithm>
#include <numeric>

#include "engine/memory/replays.h"

namespace dlm {
namespace {

SolverConfig never_ending(SolverConfig config) {
  config.end_threshold = 1e3;
  config.end_probability = 1;
  return config;
}

// Smoothie's Algorithm 2. Each call moves every draft's state one step down in time, and predicts its whole
// canvas from that. The last step commits the nearest tokens, so drafts always start and end together. An
// unconditional model's prompt replaces its part of each prediction, but for its gaps.
class SolverSampler : public Sampler {
 public:
  SolverSampler(const SmoothieModel& model, const SamplerSetup& setup)
      : model_(model),
        device_(model.device()),
        setup_(setup),
        config_(setup.config.own.of<SolverConfig>()),
        estimate_(adjusted_estimator(model, config_, model.padding())),
        gap_estimate_(adjusted_estimator(model, never_ending(config_), model.padding())),
        repel_(repulsion(model, config_)),
        inputs_(device_) {
    if (int64_t{setup.slots} * model.text().context > INT32_MAX)
      throw InputError(concat("a batch of ", setup.slots, " is too large for this context"));
    std::vector<SmoothieModel::Level> levels;
    std::vector<double> times;
    for (int step = 0; step < config_.steps; ++step) {
      times.push_back(time(step));
      levels.push_back({time(step), move_to(step)});
    }
    levels_ = model.tabulate(levels);
    times_ = model.network().project_times(model.network().embed_times(times));
  }

  // A step is one upload, and work that the device can replay.
  void advance(std::vector<Draft>& drafts) override {
    if (step_ == 0) lay_out(drafts);
    expect(drafts.size() == rows_->extents.size(), "a solver's drafts must start and end together");
    send_step(drafts);
    const bool is_read = setup_.watched || step_ + 1 == config_.steps;
    std::vector<float> confidences;
    const auto work = [&] {
      const Tensor noisy = model_.move(goal_, levels_, *rows_,
                                       {random_stream(setup_.seed, Purpose::kSamplerNoise), state_}, nullptr);
      const Tensor output = model_.network()(noisy, {}, config_.feed_back ? goal_.embeddings : Tensor(),
                                             sources_, *rows_, {.modulations = &times_});
      const bool rounds = setup_.config.estimate == "token";
      const SmoothieModel::Estimate estimate = estimate_(output, is_read || rounds);
      if (setup_.watched) confidences = model_.confidences(output, estimate);
      const auto goal_of = [&](const auto& guess) {
        return rounds ? model_.estimate_of(guess.entries) : guess;
      };
      aim_at(goal_of(estimate), all_rows_);
      if (gap_rows_.index)
        aim_at(goal_of(gap_estimate_(take_rows(output, gap_rows_), is_read || rounds)), gap_rows_);
      if (repel_ && !rounds) repel_(goal_.embeddings, rivals_);
      if (known_.entries) aim_at(known_, known_rows_);
    };
    is_read ? work() : replays_->run(inputs_.layout(), work);

    ++step_;
    const std::vector<int32_t> entries = is_read ? read<int32_t>(goal_.entries) : std::vector<int32_t>();
    for (size_t i = 0; i < drafts.size(); ++i) {
      ++drafts[i].calls;
      if (is_read) conclude(drafts[i], rows_->extents[i], entries, confidences);
    }
    step_ %= config_.steps;
  }

 private:
  int prefix(const Draft& draft) const { return model_.text().conditional ? 0 : draft.prompt - 1; }
  double time(int step) const { return 1 - static_cast<double>(step) / config_.steps; }

  Move move_to(int step) const {
    if (step == 0) return model_.process().start(config_.delta);
    const std::string& name = setup_.config.sampler;
    const bool draws = name == "ddpm" || (name == "hybrid" && step <= config_.ddpm_share * config_.steps);
    const Solver solver = draws ? Solver::kDdpm : name == "ddim" ? Solver::kDdim : Solver::kRebuild;
    return model_.process().step(solver, time(step - 1), time(step), config_.delta);
  }

  // Puts the drafts' canvases end to end, with a prediction of zeros, and encodes their sources.
  void lay_out(std::vector<Draft>& drafts) {
    std::vector<std::span<const Token>> prompts;
    std::vector<int32_t> numbers, lengths, known_rows, known_entries, gap_rows, rivals;
    int32_t count = 0;
    for (Draft& draft : drafts) {
      const int longest = model_.canvases().longest(draft.prompt);
      const int canvas = draft.calls == 0 ? model_.canvases().first(draft.prompt) : longest;
      if (prefix(draft) >= canvas)
        throw InputError(
            concat("a prompt of ", prefix(draft), " tokens fills this model's canvas of ", canvas));
      draft.limit_to(longest - prefix(draft));
      std::vector<Token> given = draft.pattern;
      given.insert(given.begin(), draft.tokens.end() - prefix(draft), draft.tokens.end());
      for (int32_t place = 0; place < std::ssize(given); ++place) {
        (given[place] == kNoToken ? gap_rows : known_rows).push_back(count + place);
        if (given[place] != kNoToken) known_entries.push_back(model_.entry_of(given[place]));
      }
      // A row's rival is the next one, unless the text may need to copy a doubled token from its source.
      const bool has_double = std::ranges::adjacent_find(draft.tokens) != draft.tokens.end();
      for (int32_t next = 1; next <= canvas; ++next)
        rivals.push_back(has_double || next == canvas ? -1 : count + next);
      prompts.emplace_back(draft.tokens);
      numbers.push_back(draft.number);
      lengths.push_back(canvas);
      count += canvas;
    }
    replays_.emplace(device_);  // the old recordings hold the old tensors' addresses
    sources_ = {};
    state_ = {};
    sources_ = model_.encode(prompts, numbers);
    rows_.emplace(device_, numbers, lengths).attend_to(sources_.extents);
    std::vector<int32_t> all(count);
    std::iota(all.begin(), all.end(), 0);
    all_rows_ = RowIndex(device_, all);
    known_rows_ = RowIndex(device_, known_rows);
    if (repel_) rivals_ = RowIndex(device_, rivals);
    gap_rows_ = gap_rows.empty() ? RowIndex() : RowIndex(device_, gap_rows);
    known_ =
        known_rows.empty() ? SmoothieModel::Estimate() : model_.estimate_of(upload(device_, known_entries));
    goal_ = {zeros(device_, count, model_.text().embeddings->width), zeros(device_, count, 1, DType::kI32)};
    if (setup_.config.sampler != "rebuild") state_ = zeros(device_, count, model_.state_width());
  }

  // Tells the device each row's level, and the counters of its noise, which are new in every call.
  void send_step(const std::vector<Draft>& drafts) {
    std::vector<int32_t> ids;
    for (size_t i = 0; i < drafts.size(); ++i) {
      const auto first_id = static_cast<uint32_t>(int64_t{drafts[i].calls} * model_.text().context);
      for (int32_t place = 0; place < rows_->extents[i].count; ++place)
        ids.insert(ids.end(), {drafts[i].number, static_cast<int32_t>(first_id + place)});
    }
    inputs_.clear();
    rows_->ids = inputs_.add(ids, 2);
    rows_->level = RowIndex(inputs_.add(std::vector<int32_t>(ids.size() / 2, step_)));
    inputs_.send();
  }

  // Makes the estimate the clean value of these rows in the next step.
  void aim_at(const SmoothieModel::Estimate& estimate, const RowIndex& rows) const {
    scatter_rows(estimate.embeddings, rows, goal_.embeddings);
    if (estimate.entries) scatter_rows(estimate.entries, rows, goal_.entries);
  }

  // Shows a watcher the guesses, or after the last step commits them. A text with no end on a short canvas
  // stays unwritten, and starts again on the longest.
  void conclude(Draft& draft, Extent canvas, const std::vector<int32_t>& entries,
                const std::vector<float>& confidences) const {
    const bool is_done = step_ == config_.steps;
    draft.guesses.clear();
    std::vector<Token> tokens;
    for (int32_t row = canvas.first + prefix(draft); row < canvas.first + canvas.count; ++row) {
      const Token known = draft.known_at(draft.prompt + static_cast<int>(tokens.size()));
      tokens.push_back(known != kNoToken ? known : model_.token_of(entries[row]));
      if (!is_done)
        draft.guesses.push_back({tokens.back(), static_cast<float>(time(step_)), confidences[row]});
    }
    // As the authors read a canvas: words after a padding token still count.
    if (model_.padding() != setup_.end && draft.pattern.empty() && std::erase(tokens, model_.padding()) > 0)
      tokens.push_back(setup_.end);
    const bool is_longest = canvas.count == model_.canvases().longest(draft.prompt);
    if (is_done && (is_longest || std::ranges::count(tokens, setup_.end) > 0))
      draft.tokens.insert(draft.tokens.end(), tokens.begin(), tokens.end());
  }

  const SmoothieModel& model_;
  Device& device_;
  SamplerSetup setup_;
  SolverConfig config_;
  Estimator estimate_, gap_estimate_;
  Repulsion repel_;
  // With a row for each step.
  Tensor levels_;
  Modulations times_;

  int step_ = 0;
  Parcel inputs_;
  std::optional<Replays> replays_;
  std::optional<TextRows> rows_;
  SourceKeys sources_;
  RowIndex all_rows_, known_rows_, gap_rows_, rivals_;
  SmoothieModel::Estimate goal_, known_;  // the last prediction, and the prompts' part of it
  Tensor state_;                          // what DDPM and DDIM keep
};

}  // namespace

std::unique_ptr<Sampler> solver_sampler(const SmoothieModel& model, const SamplerSetup& setup) {
  return std::make_unique<SolverSampler>(model, setup);
}

}  // namespace dlm
