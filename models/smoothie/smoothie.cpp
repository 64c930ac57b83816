#include "models/smoothie/smoothie.h"

#include <numeric>

#include "engine/tape.h"
#include "models/additions/copying_start.h"
#include "ops/bound/bound.h"
#include "ops/copy/copy.h"
#include "ops/loss/loss.h"
#include "ops/modulate/modulate.h"
#include "ops/noise/noise.h"

namespace dlm {
namespace {

using Pass = SmoothieNetwork::Pass;

const EmbeddingTable& checked_table(const ModelConfig& config, const TextShape& text) {
  expect(text.embeddings != nullptr, "the method ", config.method, " needs a table of embeddings");
  return *text.embeddings;
}

Linear simplex_head(Parameters& parameters, const ModelConfig& config, const EmbeddingTable& table) {
  const int width = config.network.width;
  if (config.own.of<SmoothieConfig>().copying_start)
    return CopyingStart(parameters, config.network, table.width).head("head", table);
  return {parameters, "head", width, static_cast<int>(table.rows()), Linear::usual_spread(width), true};
}

// base + x times its text's `factor` of the move.
Tensor add_scaled(const Tensor& base, const Tensor& x, const std::vector<Move>& moves, double Move::*factor,
                  const TextRows& rows) {
  std::vector<float> gates;
  for (const Move& move : moves) gates.insert(gates.end(), x.cols(), static_cast<float>(move.*factor));
  return add_gated(base, x, upload(x.device(), gates, x.cols()), rows.text.index);
}

}  // namespace

// Examples on their canvases, ready for the network.
struct SmoothieModel::Corrupted {
  std::vector<int32_t> numbers, entries;
  std::vector<double> times;
  std::vector<float> weights;  // of each row's loss
  std::optional<TextRows> rows;
  SourceKeys sources;
  Estimate truth;
  Tensor noisy, top_entries;
};

SmoothieModel::SmoothieModel(Device& device, const ModelConfig& config, const TextShape& text,
                             Process::Kind kind)
    : Model(device, text),
      config_(config.own.of<SmoothieConfig>()),
      process_(kind, config_, checked_table(config, text).rows(), checked_table(config, text).width),
      network_(parameters_, device, config, text.embeddings->width, text.context, text.conditional,
               process_.kind() != Process::kSimplex),
      embeddings_(upload(device, text.embeddings->values, text.embeddings->width)),
      mean_(text.embeddings->width) {
  const EmbeddingTable& table = *text.embeddings;
  if (entry_of(text.end) < 0) throw InputError("the table of embeddings has no row for the end token");
  for (size_t i = 0; config_.rescale_input && i < table.values.size(); ++i)
    mean_[i % table.width] += double{table.values[i]} / table.rows();
  if (process_.kind() == Process::kSimplex) head_ = simplex_head(parameters_, config, table);
}

int32_t SmoothieModel::entry_of(Token token) const {
  const std::vector<Token>& tokens = text_.embeddings->tokens;
  const auto found = std::lower_bound(tokens.begin(), tokens.end(), token);
  return found != tokens.end() && *found == token ? static_cast<int32_t>(found - tokens.begin()) : -1;
}

int64_t SmoothieModel::state_width() const {
  return process_.kind() == Process::kEmbedding ? embeddings_.cols() : embeddings_.rows();
}

const SmoothingTable& SmoothieModel::table() const {
  if (!table_.values) table_ = smoothing_table(embeddings_, parameters_.compute_type());
  return table_;
}

int SmoothieModel::longest_canvas(int prompt) const {
  const int room = text_.context - (text_.conditional ? prompt : 1);
  return text_.target_length > 0 ? std::min(room, text_.target_length + 1) : room;
}

// A prompt is the begin token, the source and the separator, whose place the target's end token takes.
int SmoothieModel::first_canvas(int prompt) const {
  const int longest = longest_canvas(prompt);
  return text_.conditional && config_.canvas_margin > 0
             ? std::min(longest, prompt - 1 + config_.canvas_margin)
             : longest;
}

int64_t SmoothieModel::training_rows(const RowShape& shape) const {
  const int first = first_canvas(shape.prompt);
  return shape.prompt + (shape.target <= first ? first : longest_canvas(shape.prompt));
}

// The sampler meets a target that overflows the first canvas on both. Training shows one of the two, at
// twice the weight.
int SmoothieModel::training_canvas(const NumberedExample& example, const Stream& coins, float& weight) const {
  const int first = first_canvas(example.shape.prompt), longest = longest_canvas(example.shape.prompt);
  expect(example.shape.target <= longest, "a target is longer than the longest canvas");
  const bool fits = example.shape.target <= first;
  weight = fits ? 1 : 2;
  return fits || coins.below(2, example.number) == 0 ? first : longest;
}

SourceKeys SmoothieModel::encode(const std::vector<std::span<const Token>>& prompts,
                                 const std::vector<int32_t>& numbers, const Pass& pass) const {
  std::vector<int32_t> entries, lengths;
  for (const std::span<const Token> prompt : prompts) {
    for (const Token token : prompt.subspan(1)) entries.push_back(entry_of(token));
    lengths.push_back(static_cast<int32_t>(prompt.size() - 1));
  }
  return network_.encode(estimate_of(entries).embeddings, TextRows(device_, numbers, lengths), pass);
}

// For Smoothie, D_t = D_0/σ_t² + δ·ε with D_0 of Eq. 2, and then h_t = softmax(D_t)·E (Eq. 3).
Tensor SmoothieModel::move(const Estimate& clean, const std::vector<Move>& moves,
                           const std::vector<double>& times, const Noise& noise, const TextRows& rows,
                           Tensor* top_entries) const {
  const int64_t count = rows.ids.rows(), width = embeddings_.cols();
  if (process_.kind() == Process::kEmbedding) {
    const Tensor epsilon = standard_normal(width, noise.stream, noise.ids);
    Tensor x = add_scaled(zeros(device_, count, width), epsilon, moves, &Move::spread, rows);
    x = add_scaled(x, clean.embeddings, moves, &Move::weight, rows);
    if (noise.state) {
      x = add_scaled(x, noise.state, moves, &Move::keep, rows);
      overwrite(noise.state, x);
    }
    if (top_entries != nullptr) *top_entries = nearest_tokens(table(), x);
    return x;
  }

  std::vector<float> mix;
  for (size_t i = 0; i < moves.size(); ++i) {
    for (int32_t place = 0; place < rows.extents[i].count; ++place) {
      for (const double factor : {moves[i].keep, moves[i].weight, moves[i].spread})
        mix.push_back(static_cast<float>(factor));
    }
  }
  const bool is_simplex = process_.kind() == Process::kSimplex;
  const Smoothed smoothed =
      smooth(table(),
             {upload(device_, mix, kMixColumns), is_simplex ? Tensor() : clean.embeddings,
              is_simplex ? clean.entries : Tensor(), noise.stream, noise.ids, noise.state},
             {.mean = true, .token = top_entries != nullptr});
  if (top_entries != nullptr) *top_entries = smoothed.token;
  return !is_simplex && config_.rescale_input ? rescaled(smoothed.mean, times, rows) : smoothed.mean;
}

// Ours: h_t less the table's mean, scaled to be a linear estimate of the embedding.
Tensor SmoothieModel::rescaled(const Tensor& h, const std::vector<double>& times,
                               const TextRows& rows) const {
  const int64_t width = h.cols();
  std::vector<float> scales, shifts;
  for (const double t : times) {
    const double gain = process_.input_gain(t);
    scales.insert(scales.end(), width, static_cast<float>(gain - 1));
    for (const double mean : mean_) shifts.push_back(static_cast<float>(-gain * mean));
  }
  return modulate(h, upload(device_, scales, width), upload(device_, shifts, width), rows.text.index);
}

Logits SmoothieModel::logits(const Tensor& output) const {
  parameters_.announce_use(*head_.weight, *head_.weight);
  return {cast(output, parameters_.compute_type()), *head_.weight, *head_.bias};
}

SmoothieModel::Estimate SmoothieModel::estimate(const Tensor& output, bool decodes) const {
  if (process_.kind() != Process::kSimplex)
    return {output, decodes ? nearest_tokens(table(), output) : Tensor()};
  RowIndex chosen;
  chosen.index = choose_tokens(logits(output), {}).token;
  return {embedding(embeddings_, chosen), chosen.index};
}

SmoothieModel::Estimate SmoothieModel::estimate_ending_late(const Tensor& output,
                                                            double end_probability) const {
  constexpr float kForbidden = -1e30f;
  Logits terms = logits(output);
  const Choice top = choose_tokens(terms, {});
  const int32_t end = entry_of(text_.end);
  std::vector<float> bias = read<float>(terms.bias);
  bias[end] = kForbidden;
  terms.bias = upload(device_, bias, std::ssize(bias));
  std::vector<int32_t> entries = read<int32_t>(choose_tokens(terms, {}).token);
  const std::vector<int32_t> tops = read<int32_t>(top.token);
  const std::vector<float> probabilities = read<float>(top.confidence);
  for (size_t i = 0; i < entries.size(); ++i) {
    if (tops[i] == end && probabilities[i] > end_probability) entries[i] = end;
  }
  return estimate_of(entries);
}

SmoothieModel::Estimate SmoothieModel::estimate_of(const std::vector<int32_t>& entries) const {
  const RowIndex rows(device_, entries);
  return {embedding(embeddings_, rows), rows.index};
}

// A mean of nearly orthogonal embeddings, projected on one of them, gives that one's probability.
std::vector<float> SmoothieModel::confidences(const Tensor& output, const Estimate& estimate) const {
  if (process_.kind() == Process::kSimplex) return read<float>(choose_tokens(logits(output), {}).confidence);
  const int64_t width = embeddings_.cols();
  const std::vector<float> predicted = read<float>(output);
  std::vector<float> shares;
  for (const int32_t entry : read<int32_t>(estimate.entries)) {
    const float *e = &text_.embeddings->values[entry * width], *own = &predicted[shares.size() * width];
    const float share =
        std::inner_product(e, e + width, own, 0.f) / std::inner_product(e, e + width, e, 1e-20f);
    shares.push_back(std::clamp(share, 0.f, 1.f));
  }
  return shares;
}

// The first half of Algorithm 1. Each example draws its own time, unless `t` is given.
SmoothieModel::Corrupted SmoothieModel::corrupt(Examples examples, const Pass& pass,
                                                std::optional<double> t) const {
  const auto stream = [&pass](Purpose purpose) { return random_stream(pass.seed, purpose, pass.step); };
  Corrupted batch;
  std::vector<std::span<const Token>> prompts;
  std::vector<int32_t> lengths;
  std::vector<Move> moves;
  for (const NumberedExample& example : examples) {
    float weight = 1;
    lengths.push_back(training_canvas(example, stream(Purpose::kGroupShift), weight));
    for (int place = 0; place < lengths.back(); ++place) {
      const Token token =
          place < example.shape.target ? example.tokens[example.shape.prompt + place] : text_.end;
      batch.entries.push_back(entry_of(token));
      batch.weights.push_back(batch.entries.back() < 0 ? 0 : weight);
    }
    prompts.push_back(std::span(example.tokens).first(example.shape.prompt));
    batch.numbers.push_back(example.number);
    batch.times.push_back(t.value_or(stream(Purpose::kTime).uniform(example.number)));
    moves.push_back(process_.corruption(batch.times.back()));
  }
  const TextRows& rows = batch.rows.emplace(device_, batch.numbers, lengths);
  batch.truth = estimate_of(batch.entries);
  batch.noisy = move(batch.truth, moves, batch.times, {stream(Purpose::kLatentNoise), rows.ids}, rows,
                     t ? &batch.top_entries : nullptr);
  if (text_.conditional) batch.sources = encode(prompts, batch.numbers, pass);
  return batch;
}

// Self-conditioning. For a share of the examples, a prediction from the same noisy input. For the others,
// zeros.
Tensor SmoothieModel::first_prediction(const Corrupted& batch, const Pass& pass) const {
  const Tape pause(Tape::kPause);
  const Stream coins = random_stream(pass.seed, Purpose::kSelfConditioning, pass.step);
  std::vector<int32_t> numbers, lengths, taken, places(batch.entries.size(), -1);
  std::vector<double> times;
  SourceKeys sources{batch.sources.blocks};
  for (size_t i = 0; i < batch.numbers.size(); ++i) {
    if (coins.uniform(batch.numbers[i]) >= config_.self_conditioning) continue;
    const auto [first, count] = batch.rows->extents[i];
    numbers.push_back(batch.numbers[i]);
    lengths.push_back(count);
    times.push_back(batch.times[i]);
    if (text_.conditional) sources.extents.push_back(batch.sources.extents[i]);
    for (int32_t row = first; row < first + count; ++row) {
      places[row] = static_cast<int32_t>(taken.size());
      taken.push_back(row);
    }
  }
  if (taken.empty()) return zeros(device_, batch.noisy.rows(), batch.noisy.cols());
  const Tensor noisy = take_rows(batch.noisy, RowIndex(device_, taken));
  const Tensor output = network_(noisy, times, zeros(device_, noisy.rows(), noisy.cols()), sources,
                                 TextRows(device_, numbers, lengths), {});
  return take_rows(estimate(output, false).embeddings, RowIndex(device_, places));
}

Tensor SmoothieModel::denoise(const Corrupted& batch, const Pass& pass) const {
  const Tensor previous = config_.self_conditioning > 0 ? first_prediction(batch, pass) : Tensor();
  return network_(batch.noisy, batch.times, previous, batch.sources, *batch.rows, pass);
}

// For each row: L_E (Eq. 8 and Theorem 4.1), as a mean over the embedding's columns, or Simplex's
// cross-entropy.
Tensor SmoothieModel::losses(const Tensor& output, const Corrupted& batch) const {
  if (process_.kind() != Process::kSimplex) return mean_squared_error(batch.truth.embeddings, output);
  std::vector<int32_t> targets = batch.entries;
  std::replace(targets.begin(), targets.end(), -1, 0);
  return cross_entropy(logits(output), upload(device_, targets));
}

void SmoothieModel::add_losses(Examples examples, const Step& step, const Tensor& totals) const {
  const Pass pass{true, step.seed, step.number};
  Corrupted batch = corrupt(examples, pass, std::nullopt);
  for (float& weight : batch.weights) weight /= static_cast<float>(step.tokens);
  add_loss(totals, losses(denoise(batch, pass), batch), upload(device_, batch.weights));
}

std::vector<Likelihood> SmoothieModel::likelihoods(Examples examples, uint64_t seed) const {
  const Pass pass{false, seed};
  const Corrupted batch = corrupt(examples, pass, std::nullopt);
  const std::vector<float> each = read<float>(losses(denoise(batch, pass), batch));
  std::vector<Likelihood> results;
  for (const auto [first, count] : batch.rows->extents) {
    const float* own = &each[first];
    results.push_back({.diffusion = std::inner_product(own, own + count, &batch.weights[first], 0.0)});
  }
  return results;
}

std::vector<Probe> SmoothieModel::probe(Examples examples, double t, uint64_t seed) const {
  const Corrupted batch = corrupt(examples, {false, seed}, t);
  const Tensor output =
      network_(batch.noisy, batch.times, zeros(device_, batch.noisy.rows(), batch.noisy.cols()),
               batch.sources, *batch.rows, {});
  const std::vector<float> each = read<float>(losses(output, batch));
  const std::vector<int32_t> noisy = read<int32_t>(batch.top_entries),
                             predicted = read<int32_t>(estimate(output, true).entries);
  std::vector<Probe> probes;
  for (const auto [first, count] : batch.rows->extents) {
    Probe& found = probes.emplace_back();
    for (int32_t row = first; row < first + count; ++row) {
      found.loss += double{each[row]} * batch.weights[row];
      found.noisy.push_back(token_of(noisy[row]));
      found.predicted.push_back(token_of(predicted[row]));
    }
  }
  return probes;
}

}  // namespace dlm
