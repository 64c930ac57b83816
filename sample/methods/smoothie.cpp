// The records of Smoothie and its baselines, Embedding and Simplex.
#include "models/smoothie/variants.h"
#include "sample/method.h"
#include "sample/solvers.h"

namespace dlm {
namespace {

// clang-format off
RecipeKeys keys(ModelConfig& model, SampleConfig& sample) {
  auto& smoothie = model.own.of<SmoothieConfig>();
  auto& solver = sample.own.of<SolverConfig>();
  return with_ours({
      {"smoothie.sigma_min", &smoothie.sigma_min, "σ at t = 0, as for embeddings of width 768", 1, 1e6},
      {"smoothie.sigma_max", &smoothie.sigma_max, "the same at t = 1", 1, 1e6},
      {"smoothie.schedule_scale", &smoothie.schedule_scale,
       "d_s; more spends longer at low noise in Smoothie, and at high noise in Embedding", 1e-2, 1e3},
      {"smoothie.delta", &smoothie.delta, "δ, the noise on the scores in training", 0, 8},
      {"smoothie.variance", &smoothie.variance,
       "paper: δ², or (1 - σ⁻⁴)·δ² for DDPM and DDIM; code: (1 - (σmin/σ)⁴)·δ² everywhere", 0, 0, {"paper", "code"}},
      {"smoothie.simplex_value", &smoothie.simplex_value, "k, the size of Simplex's logits", 1e-2, 100},
      {kShapesTensors, "smoothie.self_conditioning", &smoothie.self_conditioning,
       "the share of examples that see a first prediction; 0 turns it off everywhere", 0, 1},
      {kShapesTensors, "smoothie.encoder_layers", &smoothie.encoder_layers, "blocks of the source's encoder", 1, 1024},
      {"smoothie.self_conditioning_layers", &smoothie.self_conditioning_layers,
       "blocks of the last prediction's encoder", 0, 1024},
      {kAsParent, "smoothie.as_authors", &smoothie.as_authors,
       "[PAD] fills a canvas, a source has no separator, and the loss is a mean over the canvas, as in the authors' code"},

      {"sample.steps", &solver.steps, "of Smoothie's solvers (--steps)", 1, kWidest},
      {"sample.delta", &solver.delta,
       "δ̃, the solvers' noise; -1: 0.1 if conditional, else 1 (--delta)", -1, 100},
      {"sample.ddpm_share", &solver.ddpm_share, "of the hybrid solver's steps, which come first", 0, 1},
      {"sample.feed_back", &solver.feed_back, "a self-conditioned Smoothie network sees its last prediction"},
  }, {
      {"smoothie.simplex_first", &smoothie.simplex_first, "where Simplex's t = 0 lies on the cosine schedule", 0, 1},
      {"smoothie.simplex_last", &smoothie.simplex_last, "and its t = 1", 0, 1},
      {"smoothie.canvas_margin", &smoothie.canvas_margin,
       "first try a canvas this much longer than the source; 0: always the longest", 0, kLongest},
      {kMatchesParent, "smoothie.pre_norm", &smoothie.pre_norm, "normalise before each branch, not after each sum"},
      {kMatchesParent, "smoothie.rotary", &smoothie.rotary, "rotary positions too, in self- and cross-attention"},
      {kFirstWeights, "smoothie.copying_start", &smoothie.copying_start,
       "cross-attention starts by passing on the source's embeddings near each position"},
      {"smoothie.rescale_input", &smoothie.rescale_input,
       "Smoothie's network reads h_t as a linear estimate of the embedding"},

      {"sample.end_threshold", &solver.end_threshold,
       "a predicted embedding becomes the end token's if it holds more of it than this, and else loses that part; 0: off", 0, 1},
      {"sample.end_probability", &solver.end_probability,
       "Simplex predicts the end token only if it is more probable than this, and else the best other one", 0, 1},
      {"sample.strength", &solver.strength, "a predicted embedding is scaled to this RMS; 0: off", 0, 100},
      {"sample.repulsion", &solver.repulsion,
       "a predicted embedding loses this share of its part along the next one, unless the source doubles a token", 0, 0.99},
  });
}

Scopes scopes(const ModelConfig& model, const SampleConfig& /*sample*/, bool conditional) {
  const auto smoothie = model.own.of<SmoothieConfig>();
  const bool simplex = model.method == "simplex";
  const std::string method = "the method is " + model.method;
  return {
      {{"smoothie.sigma_min", "smoothie.sigma_max", "smoothie.delta", "smoothie.variance", "smoothie.rescale_input"},
       model.method == "smoothie", method},
      {{"smoothie.schedule_scale", "sample.estimate", "sample.end_threshold", "sample.strength", "sample.repulsion"},
       !simplex, method},
      {{"smoothie.simplex_value", "smoothie.simplex_first", "smoothie.simplex_last", "sample.end_probability"},
       simplex, method},
      {{"smoothie.self_conditioning_layers", "sample.feed_back"}, smoothie.self_conditioning > 0,
       "smoothie.self_conditioning is 0"},
      {{"model.rope_base"}, smoothie.rotary, "smoothie.rotary is false"},
      {{"smoothie.encoder_layers", "smoothie.canvas_margin", "sample.repulsion"}, conditional, "plain text has no source"},
  };
}
// clang-format on

Scopes sampler_scopes(const ModelConfig& /*model*/, const SampleConfig& sample) {
  return {{{"sample.ddpm_share"}, sample.sampler == "hybrid", "the sampler is " + sample.sampler},
          {{"sample.repulsion"}, sample.own.of<SolverConfig>().strength > 0, "sample.strength is 0"},
          {{"sample.repulsion"}, sample.estimate != "token", "sample.estimate is token"}};
}

void check(const ModelConfig& model) {
  const auto smoothie = model.own.of<SmoothieConfig>();
  require(model.network.is_dit(),
          concat("model.network = ", model.network.network, " does not go with the method ", model.method));
  require(smoothie.sigma_min < smoothie.sigma_max, "smoothie.sigma_min must be below smoothie.sigma_max");
  require(smoothie.simplex_first < smoothie.simplex_last,
          "smoothie.simplex_first must be below smoothie.simplex_last");
}

std::unique_ptr<Model> smoothie_model(Device& device, const ModelConfig& config, const TextShape& text) {
  const bool rescales = config.own.of<SmoothieConfig>().rescale_input;
  return (rescales ? construct<RescaledSmoothieModel> : construct<SmoothieModel>)(device, config, text);
}

const SmoothieModel& own(const Model& model) { return dynamic_cast<const SmoothieModel&>(model); }

std::unique_ptr<Sampler> sampler(const Model& model, const SamplerSetup& setup) {
  return solver_sampler(own(model), setup);
}

void resolve(SampleConfig& sample, const ModelConfig& /*model*/, bool conditional) {
  if (double& delta = sample.own.of<SolverConfig>().delta; delta < 0) delta = conditional ? 0.1 : 1;
  if (sample.estimate == "auto") sample.estimate = "soft";
}

Figures figures(const Model& model, const ModelConfig& config) {
  const TextShape& text = model.text();
  Figures drawn = figures_under({Clock::kFull, 1, text}, TrainingRows::kNoisy, text, config.method);
  if (text.conditional)
    drawn.mask.remark = "The source has its own encoder, which every position reads in full.";
  const Process& process = own(model).process();
  if (const auto* smoothie = dynamic_cast<const SmoothieProcess*>(&process)) {
    drawn.schedule = {"Smoothie's σ(t), the reach of the smoothing", "t", "σ",
                      [smoothie](double t) { return smoothie->sigma(t); }};
  } else {
    drawn.schedule = {"The baselines' weight of the clean signal", "t", "weight",
                      [&process](double t) { return process.corruption(t).weight; }};
  }
  return drawn;
}

std::vector<Probe> probe(const Model& model, Examples examples, double t, uint64_t seed) {
  return own(model).probe(examples, t, seed);
}

template <auto kModel>
Method record(const char* name) {
  return {
      .name = name,
      .keys = keys,
      .reads = {"sample.estimate"},
      .scopes = scopes,
      .check = check,
      .model = kModel,
      .reads_table = true,
      .sampling = {.names = {"rebuild", "ddpm", "ddim", "hybrid"},
                   .make = sampler,
                   .resolve = resolve,
                   .scopes = sampler_scopes,
                   .steps_key = "sample.steps",
                   .streams = false,
                   .sweep = "--sweep steps=5,20,100",
                   .varied = "sample.delta=0.8",
                   .fills_gaps = [](const ModelConfig&, const SampleConfig&) { return true; }},
      .figures = figures,
      .probe = probe,
      .start = {.methods = {"smoothie", "embedding", "simplex"}},
  };
}

const bool registered = add_method(record<smoothie_model>("smoothie")) &&
                        add_method(record<construct<EmbeddingModel>>("embedding")) &&
                        add_method(record<construct<SimplexModel>>("simplex"));

}  // namespace
}  // namespace dlm
