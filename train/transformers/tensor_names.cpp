#include "train/transformers/tensor_names.h"

#include <map>

#include "engine/error.h"

namespace dlm {

std::vector<TensorPart> parts_of(const Parameters::Entry& entry, const NetworkConfig& network) {
  const std::string& name = entry.name;
  if (name == "embedding.weight") return {{kEmbeddings, entry.rows, entry.cols}};
  if (name == "head.weight") return {{kHead, entry.rows, entry.cols}};
  if (name == "final_norm.gain") return {{"model.norm.weight", 0, entry.cols}};
  if (!name.starts_with("blocks.")) return {};

  const int64_t width = network.width, d = network.head_width(), hidden = network.hidden_width(),
                queries = network.heads * d, keys = network.key_heads() * d;
  const std::map<std::string, std::vector<TensorPart>> layer{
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
  std::vector<TensorPart> parts = layer.at(name.substr(rest));
  for (TensorPart& part : parts)
    part.name = concat("model.layers", name.substr(number, rest - number), part.name);
  return parts;
}

TensorPart released_part_of(const Parameters::Entry& entry, int64_t tokens) {
  const std::string &name = entry.name, table = "backbone.vocab_embed.embedding",
                    head = "backbone.output_layer.linear.";
  if (name == "embedding.weight") return {table, tokens + 1, entry.cols, 0, entry.cols};
  if (name == "mask.bias") return {table, tokens + 1, entry.cols, tokens * entry.cols};
  if (name == "head.weight") return {head + "weight", tokens + 1, entry.cols, 0, entry.cols};
  if (name == "head.bias") return {head + "bias", 0, tokens + 1, 0, 1};

  // clang-format off
  const std::map<std::string, std::string> layers{
      {"level_in", "sigma_map.mlp.0"}, {"level_out", "sigma_map.mlp.2"}, {"modulation", "adaLN_modulation"},
      {"attention_norm", "norm1"}, {"qkv", "attn_qkv"}, {"out", "attn_out"},
      {"mlp_norm", "norm2"}, {"up", "mlp.0"}, {"down", "mlp.2"},
      {"final_norm", "output_layer.norm_final"}, {"final_modulation", "output_layer.adaLN_modulation"}};
  // clang-format on
  const size_t dot = name.rfind('.'), start = name.rfind('.', dot - 1) + 1;  // after any "blocks.3."
  return {concat("backbone.", name.substr(0, start), layers.at(name.substr(start, dot - start)),
                 name.ends_with(".bias") ? ".bias" : ".weight"),
          entry.group == Group::kMatrices ? entry.rows : 0, entry.cols};
}

}  // namespace dlm
