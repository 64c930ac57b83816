#include "train/transformers/export.h"

#include <set>

#include "data/io/new_folder.h"
#include "data/io/safetensors.h"
#include "data/io/weights.h"
#include "eval/likelihood.h"
#include "train/transformers/tensor_names.h"

namespace dlm {
namespace {

using Json = nlohmann::json;

// Empty if there is none.
std::string obstacle(const Recipe& recipe, const Model& model) {
  const NetworkConfig& network = recipe.model.network;
  if (!predicts_next_token(model))
    return concat("this ", recipe.model.method, " model was not trained to predict the next token");
  if (network.is_dit()) return "model.network is dit, and not llama, qwen2 or qwen3";
  if (network.logit_cap != 0) return "model.logit_cap is not 0, and Llama and Qwen have no cap";
  if (network.aligned && recipe.run.conditional)
    return "model.aligned gives a target other positions than theirs";
  return "";
}

Json config_of(const Recipe& recipe, int vocabulary) {
  const NetworkConfig& network = recipe.model.network;
  std::string family = network.network;
  family[0] = static_cast<char>(std::toupper(family[0]));
  Json config{{"architectures", {family + "ForCausalLM"}},
              {"model_type", network.network},
              {"num_hidden_layers", network.layers},
              {"hidden_size", network.width},
              {"num_attention_heads", network.heads},
              {"num_key_value_heads", network.key_heads()},
              {"head_dim", network.head_width()},
              {"intermediate_size", network.hidden_width()},
              {"rms_norm_eps", network.epsilon()},
              {"rope_theta", network.rope_base},
              {"tie_word_embeddings", network.tied},
              {"vocab_size", vocabulary},
              {"max_position_embeddings", recipe.data.context},
              {"torch_dtype", "float32"}};
  if (network.rope_stretch != 1) {
    config["rope_scaling"] = Json::parse(kLlama3Scaling);
    config["rope_scaling"].update({{"rope_type", "llama3"}, {"factor", network.rope_stretch}});
  }
  return config;
}

// Each is a stretch of the run's own file.
std::vector<StoredTensor> tensors_of(const Safetensors& file, const Parameters& parameters,
                                     const NetworkConfig& network) {
  std::vector<StoredTensor> tensors;
  for (const Parameters::Entry& entry : parameters.entries()) {
    std::span<const std::byte> rest = file.at(entry.name).bytes;
    for (const TensorPart& part : parts_of(entry, network)) {
      tensors.push_back({part.name, "F32", part.shape(), rest.first(part.count() * sizeof(float))});
      rest = rest.subspan(tensors.back().bytes.size());
    }
  }
  return tensors;
}

// `transformers` must give the model the tokens that dlm does. So a text gets the begin token, and a model of
// pairs that has no chat template gets its frame as one.
void write_tokenizer(const Tokenizer& tokenizer, bool conditional, const NewFolder& folder) {
  Json file = Json::parse(tokenizer.json());
  std::map<Token, std::string> spelt;
  for (const auto& entry : file["model"]["vocab"].items()) spelt[entry.value()] = entry.key();
  for (const Json& added : file.value("added_tokens", Json())) spelt[added["id"]] = added["content"];
  const SpecialTokens frame = tokenizer.frame(true);
  const std::string begin = spelt[tokenizer.special().begin], end = spelt[frame.end];
  Json config{{"tokenizer_class", "PreTrainedTokenizerFast"},
              {"model_input_names", {"input_ids", "attention_mask"}},
              {"clean_up_tokenization_spaces", false},
              {"bos_token", begin},
              {"eos_token", end},
              {"pad_token", end}};
  if (tokenizer.has_template()) {
    const Json own = Json::parse(tokenizer.published()).at("tokenizer_config");
    for (const char* key : {"chat_template", "bos_token", "eos_token", "pad_token", "unk_token"}) {
      if (own.contains(key)) config[key] = own[key];
    }
  } else {
    const Json first{{"SpecialToken", {{"id", begin}, {"type_id", 0}}}};
    const auto text = [](const char* id) { return Json{{"Sequence", {{"id", id}, {"type_id", 0}}}}; };
    file["post_processor"] = {
        {"type", "TemplateProcessing"},
        {"single", {first, text("A")}},
        {"pair", {first, text("A"), text("B")}},
        {"special_tokens", {{begin, {{"id", begin}, {"ids", {frame.begin}}, {"tokens", {begin}}}}}}};
    config["sep_token"] = spelt[frame.separator];
    if (conditional)
      config["chat_template"] =
          "{{ bos_token }}{% for turn in messages %}"
          "{{ turn.content if turn.content.startswith(('  ', '\\t')) or '\\n' in turn.content else "
          "turn.content | trim }}"
          "{{ eos_token if loop.last and not add_generation_prompt else sep_token }}{% endfor %}";
  }
  write_file(folder / "tokenizer.json", file.dump());
  write_file(folder / "tokenizer_config.json", config.dump(2) + '\n');
}

}  // namespace

void export_to_transformers(const RunFolder& run, const std::string& weights, const std::string& path) {
  const Recipe recipe = run.sampling_recipe();
  recipe.check();
  const Tokenizer tokenizer = run.tokenizer();
  const std::unique_ptr<Device> shapes = open_device("cpu", {.shape_only = true});
  const std::unique_ptr<Model> model =
      make_model(*shapes, recipe.model, recipe.text_shape(tokenizer, run.embeddings()));
  if (const std::string cause = obstacle(recipe, *model); !cause.empty())
    throw InputError(concat(run.path(), ": cannot be exported to transformers: ", cause));
  model->parameters().allocate_frozen(*shapes, DType::kF32);
  load_weights(run.weights(weights), model->parameters());  // which copies nothing here, and checks them
  const Safetensors file(run.weights(weights));

  const std::vector<Token> ends = tokenizer.ends();
  const Json tokens{{"bos_token_id", tokenizer.special().begin},
                    {"eos_token_id", std::set(ends.begin(), ends.end())}};
  Json config = config_of(recipe, tokenizer.size());
  config.update(tokens);

  NewFolder folder(path, "an export");
  write_safetensors(folder / "model.safetensors", tensors_of(file, model->parameters(), recipe.model.network),
                    {{"format", "pt"}});
  write_tokenizer(tokenizer, recipe.run.conditional, folder);
  write_file(folder / "generation_config.json", tokens.dump(2) + '\n');
  write_file(folder / "config.json", config.dump(2) + '\n');
  folder.finish();
}

}  // namespace dlm
