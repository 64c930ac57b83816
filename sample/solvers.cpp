#include "sample/solvers.h"

#include <algorithm>

namespace dlm {
namespace {

// Smoothie's Algorithm 2. Each call moves every draft's state one step down in time, and predicts its whole
// canvas from that. The last step commits the nearest tokens. An unconditional model's prompt replaces its
// part of each prediction.
class SolverSampler : public Sampler {
 public:
  SolverSampler(const SmoothieModel& model, const SamplerSetup& setup)
      : model_(model),
        device_(model.device()),
        setup_(setup),
        config_(setup.config.own.of<SolverConfig>()),
        slots_(setup.slots),
        source_room_(model.text().context) {
    const TextShape& text = model.text();
    if (int64_t{setup.slots} * text.context > INT32_MAX)
      throw InputError(concat("a batch of ", setup.slots, " is too large for this context"));
    if (text.source_length > 0) source_room_ = std::min(source_room_, text.source_length + 1);
    sources_ = model.network().empty_keys(int64_t{setup.slots} * source_room_);
  }

  void advance(std::vector<Draft>& drafts) override {
    admit(drafts);
    lay_out(drafts);
    std::vector<Move> moves;
    std::vector<double> times;
    std::vector<int32_t> ids;
    bool decodes = setup_.watched || rounds() || is_simplex();
    for (const Draft& draft : drafts) {
      const Slot& slot = slots_[draft.slot];
      times.push_back(time(slot.step));
      moves.push_back(move_to(slot.step));
      const auto first_id = static_cast<uint32_t>(int64_t{draft.calls} * model_.text().context);
      for (int32_t place = 0; place < slot.canvas; ++place)
        ids.insert(ids.end(), {draft.number, static_cast<int32_t>(first_id + place)});
      decodes = decodes || slot.step + 1 == config_.steps;
    }
    const SmoothieModel::Noise noise{random_stream(setup_.seed, Purpose::kSamplerNoise),
                                     upload(device_, ids, 2), state_};
    const Tensor noisy = model_.move({goal_, is_simplex() ? upload(device_, entries_) : Tensor()}, moves,
                                     times, noise, *rows_);
    const Tensor previous = config_.feed_back ? goal_ : zeros(device_, goal_.rows(), goal_.cols());
    const Tensor output = model_.network()(noisy, times, previous, sources_, *rows_, {});

    const SmoothieModel::Estimate estimate = adjusted_estimate(model_, config_, setup_.end, output, decodes);
    if (decodes) entries_ = read<int32_t>(estimate.entries);
    const std::vector<float> confidences =
        setup_.watched ? model_.confidences(output, estimate) : std::vector<float>();
    goal_ = rounds() ? model_.estimate_of(entries_).embeddings : estimate.embeddings;
    impose_prefixes(drafts);
    for (Draft& draft : drafts) conclude(draft, confidences);
  }

 private:
  struct Slot {
    int canvas = 0, step = 0;
    int32_t first_row = -1;  // in the tensors that the last call left
  };

  bool is_simplex() const { return model_.process().kind() == Process::kSimplex; }
  bool rounds() const { return setup_.config.estimate == "token"; }
  int prefix(const Draft& draft) const { return model_.text().conditional ? 0 : draft.prompt - 1; }
  double time(int step) const { return 1 - static_cast<double>(step) / config_.steps; }

  // "rebuild" is Eq. 9: D_s = D_0(ê_t)/σ_s² + δ̃·ε, which forgets D_t. DDPM and DDIM keep a part of it, under
  // the variance of Eq. 11.
  Move move_to(int step) const {
    if (step == 0) return model_.process().start(config_.delta);
    if (step == 1 && model_.process().starts_short())
      return model_.process().marginal(time(1), config_.delta);
    const std::string& name = setup_.config.sampler;
    const bool draws = name == "ddpm" || (name == "hybrid" && step <= config_.ddpm_share * config_.steps);
    const Solver solver = draws ? Solver::kDdpm : name == "ddim" ? Solver::kDdim : Solver::kRebuild;
    return model_.process().step(solver, time(step - 1), time(step), config_.delta);
  }

  // Gives each new draft a canvas, and keeps its source's keys and values.
  void admit(std::vector<Draft>& drafts) {
    std::vector<std::span<const Token>> prompts;
    std::vector<int32_t> numbers, places;
    for (Draft& draft : drafts) {
      if (draft.calls > 0) continue;
      const int canvas = model_.first_canvas(draft.prompt);
      if (prefix(draft) >= canvas)
        throw InputError(
            concat("a prompt of ", prefix(draft), " tokens fills this model's canvas of ", canvas));
      slots_[draft.slot] = {canvas};
      draft.limit = std::min(draft.limit, model_.longest_canvas(draft.prompt) - prefix(draft));
      if (!model_.text().conditional) continue;
      expect(draft.prompt - 1 <= source_room_, "a source is longer than data.source_length");
      prompts.emplace_back(draft.tokens);
      numbers.push_back(draft.number);
      for (int32_t i = 0; i < draft.prompt - 1; ++i) places.push_back(draft.slot * source_room_ + i);
    }
    if (prompts.empty()) return;
    const SourceKeys keys = model_.encode(prompts, numbers);
    const RowIndex rows(device_, places);
    for (size_t i = 0; i < keys.blocks.size(); ++i) scatter_rows(keys.blocks[i], rows, sources_.blocks[i]);
  }

  // When drafts have come or gone, packs the others' rows anew. A new canvas starts from zeros.
  void lay_out(const std::vector<Draft>& drafts) {
    const auto is_new = [this](const Draft& draft) { return slots_[draft.slot].step == 0; };
    if (rows_ && rows_->extents.size() == drafts.size() && std::none_of(drafts.begin(), drafts.end(), is_new))
      return;
    std::vector<int32_t> numbers, lengths, old_rows, entries;
    sources_.extents.clear();
    for (const Draft& draft : drafts) {
      Slot& slot = slots_[draft.slot];
      for (int32_t place = 0; place < slot.canvas; ++place) {
        old_rows.push_back(is_new(draft) ? -1 : slot.first_row + place);
        entries.push_back(is_new(draft) ? -1 : entries_[old_rows.back()]);
      }
      slot.first_row = static_cast<int32_t>(old_rows.size()) - slot.canvas;
      numbers.push_back(draft.number);
      lengths.push_back(slot.canvas);
      if (model_.text().conditional)
        sources_.extents.push_back({draft.slot * source_room_, draft.prompt - 1});
    }
    rows_.emplace(device_, numbers, lengths);
    entries_ = entries;
    const RowIndex carried(device_, old_rows);
    const auto carry = [&](Tensor& tensor, int64_t width) {
      if (carried.largest < 0) tensor = {};
      tensor = tensor ? take_rows(tensor, carried) : zeros(device_, std::ssize(old_rows), width);
    };
    carry(goal_, model_.text().embeddings->width);
    if (setup_.config.sampler != "rebuild") carry(state_, model_.state_width());
  }

  void impose_prefixes(const std::vector<Draft>& drafts) {
    std::vector<int32_t> rows, entries;
    for (const Draft& draft : drafts) {
      for (int32_t place = 0; place < prefix(draft); ++place) {
        rows.push_back(slots_[draft.slot].first_row + place);
        entries.push_back(entries_[rows.back()] = model_.entry_of(draft.tokens[1 + place]));
      }
    }
    if (!rows.empty()) scatter_rows(model_.estimate_of(entries).embeddings, RowIndex(device_, rows), goal_);
  }

  void conclude(Draft& draft, const std::vector<float>& confidences) {
    Slot& slot = slots_[draft.slot];
    ++draft.calls;
    const bool is_done = ++slot.step == config_.steps;
    draft.guesses.clear();
    if (!is_done && !setup_.watched) return;
    std::vector<Token> tokens;
    for (int32_t row = slot.first_row + prefix(draft); row < slot.first_row + slot.canvas; ++row) {
      tokens.push_back(model_.token_of(entries_[row]));
      if (!is_done)
        draft.guesses.push_back({tokens.back(), static_cast<float>(time(slot.step)), confidences[row]});
    }
    if (!is_done) return;
    const int longest = model_.longest_canvas(draft.prompt);
    if (slot.canvas < longest && std::find(tokens.begin(), tokens.end(), setup_.end) == tokens.end()) {
      slot = {longest};
      return;
    }
    draft.tokens.insert(draft.tokens.end(), tokens.begin(), tokens.end());
  }

  const SmoothieModel& model_;
  Device& device_;
  SamplerSetup setup_;
  SolverConfig config_;
  std::vector<Slot> slots_;
  int32_t source_room_;  // each slot's rows of `sources_`
  SourceKeys sources_;
  // The drafts' canvases, end to end: the last prediction, its table rows, and what DDPM and DDIM keep.
  std::optional<TextRows> rows_;
  Tensor goal_, state_;
  std::vector<int32_t> entries_;
};

}  // namespace

std::unique_ptr<Sampler> solver_sampler(const SmoothieModel& model, const SamplerSetup& setup) {
  return std::make_unique<SolverSampler>(model, setup);
}

}  // namespace dlm
