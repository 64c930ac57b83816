#include "models/smoothie/network.h"

#include "ops/copy/copy.h"
#include "ops/dropout/dropout.h"
#include "ops/norm/norm.h"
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
  const Tensor remembered =
      self_conditioned_
          ? run_encoder(previous_, previous ? previous : zeros(device_, noisy.rows(), noisy.cols()), rows,
                        pass)
          : Tensor();
  Tensor x = enter(decoder_, noisy, rows);
  std::vector<Tensor> skips;
  for (int layer = 0; layer < config_.layers; ++layer) {
    const Block& block = decoder_.blocks[layer];
    parameters_.announce_use(*block.qkv.weight, *block.down.weight);
    if (layer < config_.layers / 2) {
      skips.push_back(x);
    } else if (config_.layers - layer == std::ssize(skips)) {
      x = sum_of(x, skips.back());
      skips.pop_back();
    }
    x = add_rows(x, pass.modulations != nullptr ? (*pass.modulations)[layer] : block.time(times), rows.level);
    if (remembered) x = block.previous(remembered, {.residual = x});
    x = run_block(block, x, rows, pass, sources.blocks.empty() ? Tensor() : sources.blocks[layer]);
  }
  x = leave(decoder_, x);
  return output_.weight != nullptr ? output_(rounded(x), {.fp32 = true}) : x;
}

Tensor SmoothieNetwork::enter(const Stack& stack, const Tensor& embeddings, const TextRows& rows) const {
  const Tensor x =
      stack.input.weight != nullptr ? stack.input(rounded(embeddings), {.fp32 = true}) : embeddings;
  return add_rows(x, *positions_, rows.position);
}

Tensor SmoothieNetwork::leave(const Stack& stack, const Tensor& x) const {
  const auto [gain, bias] = stack.final_norm;
  return pre_norm_ ? biased_layer_norm(x, *gain, *bias, kNormEps, parameters_.compute_type()) : x;
}

Tensor SmoothieNetwork::run_encoder(const Stack& stack, const Tensor& embeddings, const TextRows& rows,
                                    const Pass& pass) const {
  Tensor x = enter(stack, embeddings, rows);
  for (const Block& block : stack.blocks) {
    parameters_.announce_use(*block.qkv.weight, *block.down.weight);
    x = run_block(block, x, rows, pass);
  }
  return rounded(leave(stack, x));
}

Tensor SmoothieNetwork::run_block(const Block& block, Tensor x, const TextRows& rows, const Pass& pass,
                                  const Tensor& source_keys) const {
  const int64_t d = config_.head_width(), queries = config_.heads * d, keys = config_.key_heads() * d;
  // x ← norm(x + dropout(project(inner(x)))), or with pre-norm x + dropout(project(inner(norm(x)))).
  const auto add_branch = [&](uint32_t branch, const Norm& norm, const Linear& project, const auto& inner) {
    const auto normalised = [&](DType dtype) {
      return biased_layer_norm(x, *norm.gain, *norm.bias, kNormEps, dtype);
    };
    const Tensor h = inner(pre_norm_ ? normalised(parameters_.compute_type()) : rounded(x));
    if (pass.dropout && config_.dropout > 0) {
      x = dropout(project(h), static_cast<float>(config_.dropout),
                  random_stream(pass.seed, Purpose::kDropout, pass.step, block.site + branch), rows.ids, x);
    } else {
      x = project(h, {.residual = x});
    }
    if (!pre_norm_) x = normalised(DType::kF32);
  };

  add_branch(0, block.attention_norm, block.out, [&](const Tensor& h) {
    const Tensor qkv = block.qkv(h);
    return attention(qkv.col_range(0, queries), qkv.col_range(queries, keys),
                     qkv.col_range(queries + keys, keys), rows.mask, d, {rows.position.index, angles_});
  });
  if (source_keys) {
    add_branch(1, block.cross_norm, block.cross_out, [&](const Tensor& h) {
      const Tensor q = block.cross_query(h);
      rotate(q, rows);
      return attention(q, source_keys.col_range(0, keys), source_keys.col_range(keys, keys), rows.source_mask,
                       d);
    });
  }
  add_branch(2, block.mlp_norm, block.down,
             [&](const Tensor& h) { return block.up(h, {.activation = Activation::kGelu}); });
  return x;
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
