#include "train/run/fine_tuning.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>
#include <numeric>
#include <set>

#include "data/tokenizer/json_field.h"
#include "data/tokenizer/model_folder.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using tokenizer::Field;

constexpr const char *kEmbeddings = "model.embed_tokens.weight", *kHead = "lm_head.weight";

// An option may be absent, or have the one value that our network computes.
void expect_only(const Field& options, const char* usual_values) {
  const Json usual = Json::parse(usual_values);
  for (const auto& option : usual.items()) {
    const Field found = options[option.key().c_str()];
    if (found.present() && found.json() != option.value()) found.refuse(found.json().dump());
  }
}

void read_network(const Field& config, Recipe& recipe) {
  const Field type = config["model_type"], classes = config["architectures"], layers = config["layer_types"];
  if (type.text() != "llama" && type.text() != "qwen2" && type.text() != "qwen3")
    type.fail(Field::excerpt(type.text()), " is not supported; llama, qwen2 and qwen3 are");
  for (size_t i = 0; i < classes.size(); ++i) {
    if (!classes.item(i).text().ends_with("ForCausalLM")) classes.refuse(classes.item(i).text());
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    if (layers.item(i).text() != "full_attention") layers.refuse(layers.item(i).text());
  }
  expect_only(config, R"({"hidden_act": "silu", "attention_bias": false, "mlp_bias": false, "auto_map": null,
    "use_sliding_window": false, "quantization_config": null, "partial_rotary_factor": 1, "rope_interleaved": false})");

  for (const auto& [name, method] : methods()) {
    if (method.start.is_next_token) recipe.model.method = name;
  }
  recipe.model.network = {
      .network = type.text(), .head_size = type.text() == "qwen3" ? 128 : 0, .dropout = 0, .logit_cap = 0};
  recipe.model.network.tied = config["tie_word_embeddings"].flag_or(false);
  const auto take = [&](const char* key, const Field& from, const char* name, bool is_required = false) {
    const Field field = from[name];
    if (!field.json().is_number() && (field.present() || is_required)) field.fail("must be a number");
    if (field.present()) recipe.set(concat("model.", key, "=", field.json().dump()), concat(name, ", as"));
  };
  take("layers", config, "num_hidden_layers", true);
  take("width", config, "hidden_size", true);
  take("heads", config, "num_attention_heads", true);
  take("hidden", config, "intermediate_size", true);
  take("kv_heads", config, "num_key_value_heads");
  take("head_size", config, "head_dim");
  take("norm_eps", config, "rms_norm_eps", config.json().contains("rms_norm_eps"));
  take("rope_base", config, "rope_theta", config.json().contains("rope_theta"));
  // The second is the first's name since version 5 of transformers.
  for (const Field& rope : {config["rope_scaling"], config["rope_parameters"]}) {
    const std::string kind = rope["rope_type"].text_or(rope["type"].text_or("default").c_str());
    if (kind != "default" && kind != "llama3") rope.refuse(kind);
    expect_only(rope,
                R"({"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192,
      "partial_rotary_factor": 1})");
    take("rope_base", rope, "rope_theta", rope.json().contains("rope_theta"));
    if (kind == "llama3") take("rope_stretch", rope, "factor", true);
  }
  if (const Field positions = config["max_position_embeddings"]; positions.present())
    recipe.data.context = std::min(positions.number_below(INT32_MAX), static_cast<int>(kLongest));
  recipe.check();
}

Recipe recipe_of(const std::string& name) {
  const std::string path = tokenizer::locate(name, "config.json");
  if (path == name || !is_present(path))
    throw InputError(name + ": not a run folder or a model: it has no recipe.toml or config.json");
  const Json config = read_model_json(path);
  Recipe recipe;
  try {
    read_network(Field(config), recipe);
  } catch (const InputError& error) {
    throw InputError(concat(path, ": ", error.what()));
  }
  recipe.data.tokenizer = recipe.run.pretrained = tokenizer::lasting_name(name);
  Tokenizer::load(name);  // which may refuse it too
  return recipe;
}

}  // namespace

// Adam moves each weight by about the learning rate, and families differ tenfold in the size of their
// weights.
PretrainedModel::PretrainedModel(const std::string& name) : recipe_(recipe_of(name)), weights_(name) {
  constexpr double kRateOverSize = 1.5e-3;
  const NetworkConfig& network = recipe_.model.network;
  const std::vector<float> sample =
      values_of(Part{concat("model.layers.", network.layers / 2, ".mlp.down_proj.weight"), network.width,
                     network.hidden_width()});
  const double size =
      std::sqrt(std::inner_product(sample.begin(), sample.end(), sample.begin(), 0.0) / sample.size());
  recipe_.set(fmt::format("train.learning_rate={:.0e}", kRateOverSize * size), name);
  recipe_.train.steps = kUsualSteps;
  for (const char* setting : {"train.batch=16", "train.table_learning_rate=1e-3", "train.warmup=20",
                              "train.decay_share=0.8", "train.ema=0.9", "train.valid_rows=32"})
    recipe_.set(setting);
}

std::vector<PretrainedModel::Part> PretrainedModel::parts_of(const Parameters::Entry& entry) const {
  const std::string& name = entry.name;
  if (name == "embedding.weight") return {{kEmbeddings, entry.rows, entry.cols}};
  if (name == "head.weight") return {{kHead, entry.rows, entry.cols}};
  if (name == "final_norm.gain") return {{"model.norm.weight", 0, entry.cols}};
  if (!name.starts_with("blocks.")) return {};

  const NetworkConfig& network = recipe_.model.network;
  const int64_t width = network.width, d = network.head_width(), hidden = network.hidden_width(),
                queries = network.heads * d, keys = network.key_heads() * d;
  const std::map<std::string, std::vector<Part>> layer{
      {"attention_norm.gain", {{"input_layernorm.weight", 0, width}}},
      {"mlp_norm.gain", {{"post_attention_layernorm.weight", 0, width}}},
      {"q_norm.gain", {{"self_attn.q_norm.weight", 0, d}}},
      {"k_norm.gain", {{"self_attn.k_norm.weight", 0, d}}},
      {"qkv.weight",
       {{"self_attn.q_proj.weight", queries, width},
        {"self_attn.k_proj.weight", keys, width},
        {"self_attn.v_proj.weight", keys, width}}},
      {"qkv.bias",
       {{"self_attn.q_proj.bias", 0, queries},
        {"self_attn.k_proj.bias", 0, keys},
        {"self_attn.v_proj.bias", 0, keys}}},
      {"out.weight", {{"self_attn.o_proj.weight", width, queries}}},
      {"up.weight", {{"mlp.gate_proj.weight", hidden, width}, {"mlp.up_proj.weight", hidden, width}}},
      {"down.weight", {{"mlp.down_proj.weight", width, hidden}}}};
  const size_t number = name.find('.'), rest = name.find('.', number + 1) + 1;
  std::vector<Part> parts = layer.at(name.substr(rest));
  for (Part& part : parts) part.name = concat("model.layers", name.substr(number, rest - number), part.name);
  return parts;
}

// The vocabulary's tables may be padded with rows that no token has.
const StoredTensor& PretrainedModel::checked(const Part& part) const {
  const StoredTensor& stored = weights_.at(part.name);
  std::vector<int64_t> shape = part.rows > 0 ? std::vector{part.rows, part.cols} : std::vector{part.cols};
  const bool has_tokens = part.name == kEmbeddings || part.name == kHead;
  if (has_tokens && stored.shape.size() == 2) shape[0] = std::max(shape[0], stored.shape[0]);
  if (stored.shape != shape) {
    throw InputError(fmt::format("{}: tensor {} is [{}], but config.json and the tokenizer need [{}]",
                                 weights_.path_of(part.name), part.name, fmt::join(stored.shape, ", "),
                                 fmt::join(shape, ", ")));
  }
  return stored;
}

std::vector<float> PretrainedModel::values_of(const Part& part) const {
  return numbers_of(checked(part), std::max<int64_t>(part.rows, 1) * part.cols, weights_.path_of(part.name));
}

std::vector<float> PretrainedModel::values_of(const Parameters::Entry& entry) const {
  std::vector<float> values;
  for (const Part& part : parts_of(entry)) {
    const std::vector<float> more = values_of(part);
    values.insert(values.end(), more.begin(), more.end());
  }
  return values;
}

void PretrainedModel::expect_fit(const Parameters& parameters) const {
  std::set<std::string> used;
  for (const Parameters::Entry& entry : parameters.entries()) {
    for (const Part& part : parts_of(entry)) {
      values_of(part);  // so that a bad number is refused before anything is written
      used.insert(part.name);
    }
  }
  // Some files repeat a tied head, and old ones store the rotary frequencies.
  for (const std::string& name : weights_.names()) {
    const bool is_repeat =
        name == kHead && std::ranges::equal(weights_.at(kHead).bytes, weights_.at(kEmbeddings).bytes);
    if (!used.contains(name) && !is_repeat && !name.ends_with(".rotary_emb.inv_freq"))
      throw InputError(concat(weights_.path(), ": tensor ", Field::excerpt(name),
                              " has no place in the network of config.json"));
  }
}

}  // namespace dlm
