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

// An option may be absent, or have the one value that our network computes.
void expect_only(const Field& options, const char* usual_values) {
  const Json usual = Json::parse(usual_values);
  for (const auto& option : usual.items()) {
    const Field found = options[option.key().c_str()];
    if (found.present() && found.json() != option.value()) found.refuse(found.json().dump());
  }
}

void take_number(Recipe& recipe, const std::string& key, const Field& from, const char* name,
                 bool is_required) {
  const Field field = from[name];
  if (!field.json().is_number() && (field.present() || is_required)) field.fail("must be a number");
  if (field.present()) recipe.set(concat(key, "=", field.json().dump()), concat(name, ", as"));
}

// A DiT, as kuleshov-group's classes configure it. Without `cross_attn` its one block is the whole row.
void read_released(const Field& config, Recipe& recipe) {
  expect_only(config, R"({"time_conditioning": false, "causal": false, "adaln": true})");
  take_number(recipe, "model.layers", config, "n_blocks", true);
  take_number(recipe, "model.width", config, "hidden_dim", true);
  take_number(recipe, "model.heads", config, "n_heads", true);
  take_number(recipe, "model.condition", config, "cond_dim", true);
  take_number(recipe, "data.context", config, "model_length", true);
  recipe.data.vocabulary = config["vocab_size"].number_below(INT32_MAX) - 1;
  const Field size = config["block_size"];
  const bool has_blocks = size.present() && config["cross_attn"].flag_or(true);
  const int block = has_blocks ? size.number_below(recipe.data.context + 1) : recipe.data.context;
  if (block == 0) size.refuse("0");
  recipe.model.method = config["model_type"].text();
  recipe.method().start.as_released(recipe.model, block);
}

void read_network(const Field& config, Recipe& recipe) {
  const Field type = config["model_type"], classes = config["architectures"], layers = config["layer_types"];
  if (type.text() != "llama" && type.text() != "qwen2" && type.text() != "qwen3")
    type.fail(Field::excerpt(type.text()),
              " is not supported; llama, qwen2 and qwen3 are, and some diffusion models");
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
    take_number(recipe, concat("model.", key), from, name, is_required);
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
    expect_only(rope, kLlama3Scaling);
    expect_only(rope, R"({"partial_rotary_factor": 1})");
    take("rope_base", rope, "rope_theta", rope.json().contains("rope_theta"));
    if (kind == "llama3") take("rope_stretch", rope, "factor", true);
  }
  if (const Field positions = config["max_position_embeddings"]; positions.present())
    recipe.data.context = std::min(positions.number_below(INT32_MAX), static_cast<int>(kLongest));
}

Recipe recipe_of(const std::string& name) {
  const std::string path = tokenizer::locate(name, "config.json");
  if (path == name || !is_present(path))
    throw InputError(name + ": not a run folder or a model: it has no recipe.toml or config.json");
  const Json config = read_model_json(path);
  Recipe recipe;
  read_at(path, [&] {
    const std::string type = Field(config)["model_type"].text();
    const bool is_method = methods().contains(type) && methods().at(type).start.as_released != nullptr;
    (is_method ? read_released : read_network)(Field(config), recipe);
    recipe.check();
  });
  recipe.data.tokenizer = recipe.run.pretrained = tokenizer::lasting_name(name);
  // The diffusion models are released without their tokenizer.
  const bool is_released = !recipe.method().start.is_next_token;
  if (is_released && !fs::exists(fs::path(name) / "tokenizer.json"))
    recipe.data.tokenizer = "openai-community/gpt2";
  const int tokens = Tokenizer::load(recipe.data.tokenizer).size();  // which may refuse it too
  if (is_released && tokens != recipe.data.vocabulary)
    throw InputError(concat(path, ": vocab_size must be ", tokens + 1, ", for the mask and the tokens of ",
                            recipe.data.tokenizer));
  return recipe;
}

}  // namespace

// Adam moves each weight by about the learning rate, and families differ tenfold in the size of their
// weights.
PretrainedModel::PretrainedModel(const std::string& name) : recipe_(recipe_of(name)), weights_(name) {
  constexpr double kRateOverSize = 1.5e-3;
  // A tied matrix may be stored under either name. As in transformers, a head that differs is not tied.
  bool& tied = recipe_.model.network.tied;
  if (tied && weights_.has(kHead) && !weights_.has(kEmbeddings)) weights_.rename(kHead, kEmbeddings);
  if (tied && weights_.has(kHead))
    tied = std::ranges::equal(weights_.at(kHead).bytes, weights_.at(kEmbeddings).bytes);
  const NetworkConfig& network = recipe_.model.network;
  std::vector<float> sample;
  read({concat("blocks.", network.layers / 2, ".down.weight"), network.width, network.hidden_width(),
        Group::kMatrices},
       appending_to(sample));
  const double size =
      std::sqrt(std::inner_product(sample.begin(), sample.end(), sample.begin(), 0.0) / sample.size());
  recipe_.set(fmt::format("train.learning_rate={:.0e}", kRateOverSize * size), name);
  recipe_.train.steps = kUsualSteps;
  for (const char* setting : {"train.batch=16", "train.table_learning_rate=1e-3", "train.warmup=20",
                              "train.decay_share=0.8", "train.ema=0.9", "train.valid_rows=32"})
    recipe_.set(setting);
}

std::vector<TensorPart> PretrainedModel::parts_of(const Parameters::Entry& entry) const {
  if (predicts_next_token()) return dlm::parts_of(entry, recipe_.model.network);
  return {released_part_of(entry, recipe_.data.vocabulary)};
}

// The vocabulary's tables may be padded with rows that no token has.
const StoredTensor& PretrainedModel::checked(const TensorPart& part) const {
  const StoredTensor& stored = weights_.at(part.name);
  std::vector<int64_t> shape = part.shape();
  const bool has_tokens = part.name == kEmbeddings || part.name == kHead;
  if (has_tokens && stored.shape.size() == 2) shape[0] = std::max(shape[0], stored.shape[0]);
  if (stored.shape != shape) {
    throw InputError(fmt::format("{}: tensor {} is [{}], but config.json and the tokenizer need [{}]",
                                 weights_.path_of(part.name), part.name, fmt::join(stored.shape, ", "),
                                 fmt::join(shape, ", ")));
  }
  return stored;
}

int64_t PretrainedModel::read(const Parameters::Entry& entry, const TakeValues& take) const {
  const std::vector<TensorPart> parts = parts_of(entry);
  for (const TensorPart& part : parts)
    read_numbers(checked(part), part.unused_before, part.count() - part.unused_after,
                 weights_.path_of(part.name), take);
  return parts.empty() ? 0 : entry.rows * entry.cols;
}

void PretrainedModel::expect_fit(const Parameters& parameters) const {
  std::set<std::string> used;
  for (const Parameters::Entry& entry : parameters.entries()) {
    read(entry, [](auto) {});  // so that a bad number is refused before anything is written
    for (const TensorPart& part : parts_of(entry)) used.insert(part.name);
  }
  // Some files repeat a tied head, and others store the rotary frequencies or training's range of t.
  for (const std::string& name : weights_.names()) {
    const bool is_repeat = recipe_.model.network.tied && name == kHead;
    if (!used.contains(name) && !is_repeat && !name.ends_with(".rotary_emb.inv_freq") &&
        !name.starts_with("sampling_eps_"))
      throw InputError(concat(weights_.path(), ": tensor ", Field::excerpt(name),
                              " has no place in the network of config.json"));
  }
}

}  // namespace dlm
