#include "models/smoothie/smoothie.h"

#include "engine/tape.h"
#include "ops/bound/bound.h"
#include "ops/loss/loss.h"

namespace dlm {
namespace {

int table_width(const TextShape& text) {
  expect(text.embeddings != nullptr, "Smoothie and its baselines need a table of embeddings");
  return text.embeddings->width;
}

}  // namespace

SmoothieModel::SmoothieModel(Device& device, const ModelConfig& config, const TextShape& text)
    : SmoothieModel(device, config, text,
                    std::make_unique<SmoothieProcess>(config.own.of<SmoothieConfig>(), table_width(text)),
                    true) {}

SmoothieModel::SmoothieModel(Device& device, const ModelConfig& config, const TextShape& text,
                             std::unique_ptr<Process> process, bool regresses)
    : Model(device, text),
      config_(config.own.of<SmoothieConfig>()),
      process_(std::move(process)),
      network_(parameters_, device, config, table_width(text), text.context, text.conditional, regresses),
      embeddings_(upload(device, text.embeddings->values, text.embeddings->width)) {
  if (entry_of(padding()) < 0)
    throw InputError(
        concat("the table of embeddings has no row for ", padding() == text.end ? "the end token" : "[PAD]"));
}

// Algorithm 1.
void SmoothieModel::add_losses(Examples examples, const Step& step, const Tensor& totals) const {
  const Pass pass{true, step.seed, step.number};
  Corrupted batch = corrupt(examples, pass, std::nullopt);
  for (const auto [first, count] : batch.rows->extents) {
    for (float& weight : std::span(batch.weights).subspan(first, count))
      weight /= static_cast<float>(config_.as_authors ? count * step.examples : step.tokens);
  }
  add_loss(totals, losses(denoise(batch, pass), batch), upload(device_, batch.weights));
}

// Each example draws its own time, unless `t` is given.
SmoothieModel::Corrupted SmoothieModel::corrupt(Examples examples, const Pass& pass,
                                                std::optional<double> t) const {
  const auto stream = [&pass](Purpose purpose) { return random_stream(pass.seed, purpose, pass.step); };
  Corrupted batch;
  std::vector<std::span<const Token>> prompts;
  std::vector<int32_t> lengths;
  std::vector<Level> levels;
  for (const NumberedExample& example : examples) {
    const auto [length, weight] = canvases().in_training(example, stream(Purpose::kGroupShift));
    for (int place = 0; place < length; ++place) {
      const Token token =
          place < example.shape.target ? example.tokens[example.shape.prompt + place] : text_.end;
      batch.entries.push_back(entry_of(token == text_.end ? padding() : token));
      batch.weights.push_back(batch.entries.back() < 0 ? 0 : weight);
    }
    lengths.push_back(length);
    prompts.push_back(std::span(example.tokens).first(example.shape.prompt));
    batch.numbers.push_back(example.number);
    batch.times.push_back(t.value_or(stream(Purpose::kTime).uniform(example.number)));
    levels.push_back({batch.times.back(), process_->corruption(batch.times.back())});
  }
  TextRows& rows = batch.rows.emplace(device_, batch.numbers, lengths);
  batch.truth = estimate_of(upload(device_, batch.entries));
  batch.noisy = move(batch.truth, tabulate(levels), rows, {stream(Purpose::kLatentNoise)},
                     t ? &batch.top_entries : nullptr);
  batch.sources = encode(prompts, batch.numbers, pass);
  rows.attend_to(batch.sources.extents);
  return batch;
}

// D_t = D_0/σ_t² + δ·ε, with D_0 = -½|clean - E|² (Eq. 2), and then h_t = softmax(D_t)·E (Eq. 3).
Tensor SmoothieModel::move(const Estimate& clean, const Tensor& levels, const TextRows& rows,
                           const Noise& noise, Tensor* top_entries) const {
  const Scores scores{.mix = take_rows(levels, rows.level),
                      .query = clean.embeddings,
                      .stream = noise.stream,
                      .ids = rows.ids,
                      .state = noise.state};
  const Smoothed smoothed = smooth(table(), scores, {.mean = true, .token = top_entries != nullptr});
  if (top_entries != nullptr) *top_entries = smoothed.token;
  return smoothed.mean;
}

// ê = f_θ(h_t, t, an earlier ê, the source).
Tensor SmoothieModel::denoise(const Corrupted& batch, const Pass& pass) const {
  const Tensor previous = first_prediction(batch, pass);
  return network_(batch.noisy, network_.embed_times(batch.times), previous, batch.sources, *batch.rows, pass);
}

// Self-conditioning. For a share of the examples, a prediction from the same noisy input. For the others,
// zeros.
Tensor SmoothieModel::first_prediction(const Corrupted& batch, const Pass& pass) const {
  const Tape pause(Tape::kPause);
  const Stream coins = random_stream(pass.seed, Purpose::kSelfConditioning, pass.step);
  std::vector<int32_t> numbers, lengths, taken, places(batch.entries.size(), -1);
  std::vector<double> times;
  std::vector<Extent> sources;
  for (size_t i = 0; i < batch.numbers.size(); ++i) {
    if (coins.uniform(batch.numbers[i]) >= config_.self_conditioning) continue;
    const auto [first, count] = batch.rows->extents[i];
    numbers.push_back(batch.numbers[i]);
    lengths.push_back(count);
    times.push_back(batch.times[i]);
    if (text_.conditional) sources.push_back(batch.sources.extents[i]);
    for (int32_t row = first; row < first + count; ++row) {
      places[row] = static_cast<int32_t>(taken.size());
      taken.push_back(row);
    }
  }
  if (taken.empty()) return {};
  TextRows rows(device_, numbers, lengths);
  rows.attend_to(sources);
  const Tensor output = network_(take_rows(batch.noisy, RowIndex(device_, taken)),
                                 network_.embed_times(times), {}, batch.sources, rows, {});
  return take_rows(estimate(output, false).embeddings, RowIndex(device_, places));
}

// For each row: L_E (Eq. 8 and Theorem 4.1), as a mean over the embedding's columns.
Tensor SmoothieModel::losses(const Tensor& output, const Corrupted& batch) const {
  return mean_squared_error(batch.truth.embeddings, output);
}

SmoothieModel::Estimate SmoothieModel::estimate(const Tensor& output, bool decodes) const {
  return {output, decodes ? nearest_tokens(table(), output) : Tensor()};
}

SmoothieModel::Estimate SmoothieModel::estimate_of(const Tensor& entries) const {
  return {take_rows(embeddings_, RowIndex(entries)), entries};
}

SourceKeys SmoothieModel::encode(const std::vector<std::span<const Token>>& prompts,
                                 const std::vector<int32_t>& numbers, const Pass& pass) const {
  if (!text_.conditional) return {};
  std::vector<int32_t> entries, lengths;
  for (const std::span<const Token> prompt : prompts) {
    // The authors' source has no separator. An empty one keeps it, so that attention has a key.
    lengths.push_back(std::max(1, static_cast<int32_t>(prompt.size()) - (config_.as_authors ? 2 : 1)));
    for (const Token token : prompt.subspan(1, lengths.back())) entries.push_back(entry_of(token));
  }
  const Tensor sources = estimate_of(upload(device_, entries)).embeddings;
  return network_.encode(sources, TextRows(device_, numbers, lengths), pass);
}

Tensor SmoothieModel::tabulate(const std::vector<Level>& levels) const {
  std::vector<float> values;
  for (const Level& level : levels) std::ranges::copy(level_row(level), std::back_inserter(values));
  return upload(device_, values, std::ssize(values) / std::ssize(levels));
}

// In the order of `MixColumn`.
std::vector<float> SmoothieModel::level_row(const Level& level) const {
  const auto [keep, weight, spread] = level.move;
  return {static_cast<float>(keep), static_cast<float>(weight), static_cast<float>(spread)};
}

int32_t SmoothieModel::entry_of(Token token) const {
  const std::vector<Token>& tokens = text_.embeddings->tokens;
  const auto found = std::lower_bound(tokens.begin(), tokens.end(), token);
  return found != tokens.end() && *found == token ? static_cast<int32_t>(found - tokens.begin()) : -1;
}

const SmoothingTable& SmoothieModel::table() const {
  if (!table_.values) table_ = smoothing_table(embeddings_, parameters_.compute_type());
  return table_;
}

int64_t SmoothieModel::training_rows(const RowShape& shape) const {
  const int first = canvases().first(shape.prompt);
  return shape.prompt + (shape.target <= first ? first : canvases().longest(shape.prompt));
}

}  // namespace dlm
