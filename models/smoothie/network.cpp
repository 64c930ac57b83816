#include "models/smoothie/network.h"

#include "ops/copy/copy.h"
#include "ops/rope/rope.h"

namespace dlm {
namespace {

constexpr float kNormEps = 1e-5f;
constexpr double kLongestPeriod = 10000;

}  // namespace

SourceKeys SmoothieNetwork::encode(const Tensor& sources, const TextRows& rows, const Pass& pass) const {
  const Tensor encoded = run_encoder(source_, sources, rows, pass);
  parameters_.announce_use(*source_keys_.front().weight, *source_keys_.back().weight);
  SourceKeys keys{{}, rows.extents};
  for (const Linear& project : source_keys_) {
    const Tensor& both = keys.blocks.emplace_back(project(encoded));
    rotate(both.col_range(0, both.cols() / 2), rows);
  }
  return keys;
}

Tensor SmoothieNetwork::operator()(const Tensor& noisy, const Tensor& times, const Tensor& previous,
                                   const SourceKeys& sources, const TextRows& rows, const Pass& pass) const {
  const Tensor remembered = self_conditioned_ ? encode_previous(previous, rows, pass) : Tensor();
  Residual x = enter(decoder_, noisy, rows);
  std::vector<Tensor> skips;
  for (int layer = 0; layer < config_.layers; ++layer) {
    const Block& block = decoder_.blocks[layer];
    parameters_.announce_use(*block.qkv.weight, *block.down.weight);
    // x += the mirrored block's input + the time's projection + the last prediction's
    Branch entry{.table = pass.modulations != nullptr ? (*pass.modulations)[layer] : block.time(times),
                 .rows = rows.level};
    if (layer < config_.layers / 2) {
      skips.push_back(x.normed);
    } else if (config_.layers - layer == std::ssize(skips)) {
      entry.values = skips.back();
      skips.pop_back();
    }
    if (remembered) {
      entry.values = linear(remembered, *block.previous.weight, {.residual = entry.values});
      entry.bias = *block.previous.bias;
    }
    const bool is_read =
        layer + 1 < config_.layers / 2 || (layer + 1 == config_.layers && output_.weight != nullptr);
    x = run_block(block, add(x.sum, entry, block.after_entry), rows, pass,
                  sources.blocks.empty() ? Tensor() : sources.blocks[layer], is_read);
  }
  return output_.weight != nullptr ? output_(x.normed, {.fp32 = true}) : pre_norm_ ? x.normed : x.sum;
}

// Without dropout, zeros are encoded alike in all texts of one length, so one text's will do. A sampler's
// pass may be replayed, and so cannot upload that text's rows.
Tensor SmoothieNetwork::encode_previous(const Tensor& previous, const TextRows& rows,
                                        const Pass& pass) const {
  if (previous) return run_encoder(previous_, previous, rows, pass);
  const int32_t longest = rows.mask.view.most_keys;
  if (pass.dropout || pass.modulations != nullptr || longest * std::ssize(rows.extents) != rows.ids.rows())
    return run_encoder(previous_, zeros(device_, rows.ids.rows(), embedding_), rows, pass);
  const TextRows one(device_, {0}, {longest});
  return take_rows(run_encoder(previous_, zeros(device_, longest, embedding_), one, pass), rows.position);
}

Residual SmoothieNetwork::enter(const Stack& stack, const Tensor& embeddings, const TextRows& rows) const {
  const Tensor x =
      stack.input.weight != nullptr ? stack.input(rounded(embeddings), {.fp32 = true}) : embeddings;
  return add(x, {.table = *positions_, .rows = rows.position}, stack.after_input);
}

Tensor SmoothieNetwork::run_encoder(const Stack& stack, const Tensor& embeddings, const TextRows& rows,
                                    const Pass& pass) const {
  Residual x = enter(stack, embeddings, rows);
  for (const Block& block : stack.blocks) {
    parameters_.announce_use(*block.qkv.weight, *block.down.weight);
    x = run_block(block, std::move(x), rows, pass);
  }
  return x.normed;
}

// Each branch reads the stream in the compute type, `normed`. Without `rounds`, nothing reads the last such
// copy.
Residual SmoothieNetwork::run_block(const Block& block, Residual x, const TextRows& rows, const Pass& pass,
                                    const Tensor& source_keys, bool rounds) const {
  const int64_t d = config_.head_width(), queries = config_.heads * d, keys = config_.key_heads() * d;
  const auto branch = [&](uint32_t number, const Tensor& values, const Linear& last) {
    return Branch{.values = values,
                  .bias = *last.bias,
                  .dropout = pass.dropout ? static_cast<float>(config_.dropout) : 0,
                  .stream = random_stream(pass.seed, Purpose::kDropout, pass.step, block.site + number),
                  .ids = rows.ids};
  };

  Tensor h = block.qkv(x.normed);
  h = attention(h.col_range(0, queries), h.col_range(queries, keys), h.col_range(queries + keys, keys),
                rows.mask, d, {rows.position.index, angles_});
  x = add(x.sum, branch(0, linear(h, *block.out.weight), block.out), block.after_attention);
  if (source_keys) {
    h = block.cross_query(x.normed);
    rotate(h, rows);
    h = attention(h, source_keys.col_range(0, keys), source_keys.col_range(keys, keys), rows.source_mask, d);
    x = add(x.sum, branch(1, linear(h, *block.cross_out.weight), block.cross_out), block.after_cross);
  }
  h = gelu_mlp(x.normed, *block.up.weight, *block.up.bias, *block.down.weight);
  return add(x.sum, branch(2, h, block.down), block.after_mlp, rounds);
}

// x ← LayerNorm(x + dropout(branch)), in one pass with its biases and its copy in the compute type.
Residual SmoothieNetwork::add(const Tensor& x, const Branch& branch, const Norm& norm, bool rounds) const {
  Normalisation terms{.centred = true, .eps = kNormEps, .post = !pre_norm_, .rounds = rounds};
  if (norm.gain != nullptr) {
    terms.gain = *norm.gain;
    terms.shift.bias = *norm.bias;
  }
  return residual_norm(x, branch, terms, {}, parameters_.compute_type());
}

Tensor SmoothieNetwork::embed_times(const std::vector<double>& times) const {
  const int64_t width = config_.width, half = width / 2;
  std::vector<float> sinusoids(times.size() * width);
  for (int64_t k = 0; k < half; ++k) {
    const double frequency = std::pow(kLongestPeriod, -static_cast<double>(k) / half);
    for (int64_t i = 0; i < std::ssize(times); ++i) {
      sinusoids[i * width + k] = std::cos(times[i] * frequency);
      sinusoids[i * width + half + k] = std::sin(times[i] * frequency);
    }
  }
  return time_out_(time_in_(rounded(upload(device_, sinusoids, width)), {.activation = Activation::kSilu}));
}

Modulations SmoothieNetwork::project_times(const Tensor& times) const {
  Modulations projections;
  for (const Block& block : decoder_.blocks) projections.push_back(block.time(times));
  return projections;
}

Tensor SmoothieNetwork::rounded(const Tensor& x) const {
  const DType compute = parameters_.compute_type();
  return x.dtype() == device_.storage(compute) ? x : cast(x, compute);
}

void SmoothieNetwork::rotate(const Tensor& heads, const TextRows& rows) const {
  if (angles_) rope_in_place(heads, rows.position.index, angles_);
}

}  // namespace dlm
