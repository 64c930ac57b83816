#include "train/run/fine_tuning.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "models/additions/next_token_start.h"

namespace dlm {
namespace {

KeyNames joined(KeyNames first, const KeyNames& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// With the sizes that 0 stands for.
std::map<std::string, std::string> values_of(Recipe recipe) {
  NetworkConfig& network = recipe.model.network;
  network.kv_heads = network.key_heads();
  network.head_size = network.head_width();
  network.hidden = network.hidden_width();
  return recipe.values();
}

// "KEY is A, not B" for each key that differs and begins with one of `prefixes`, in the order of those.
std::vector<std::string> differences(const Recipe& child, const Recipe& parent, const KeyNames& prefixes) {
  const auto wanted = values_of(child), stored = values_of(parent);
  std::vector<std::string> found;
  for (const std::string& prefix : prefixes) {
    for (const auto& [key, value] : stored) {
      if (key.starts_with(prefix) && wanted.at(key) != value)
        found.push_back(concat(key, " is ", value, ", not ", wanted.at(key)));
    }
  }
  return found;
}

std::map<std::string, std::string> assignments(const KeyNames& texts) {
  std::map<std::string, std::string> values;
  for (const std::string& text : texts)
    values[text.substr(0, text.find('='))] = text.substr(text.find('=') + 1);
  return values;
}

// As a built-in recipe would: it is not the user's choice.
void set_default(Recipe& recipe, const std::string& key, const std::string& value) {
  const auto given = recipe.given;
  recipe.set(key + "=" + value);
  recipe.given = given;
}

// Learned positions follow the context: a shorter one drops rows, and a longer one adds fresh ones.
bool fits(const StoredTensor& stored, const Parameters::Entry& entry) {
  return stored.dtype == "F32" && stored.shape.size() == 2 && stored.shape[1] == entry.cols &&
         (stored.shape[0] == entry.rows || entry.name.ends_with("positions.weight"));
}

}  // namespace

void skip_fade_ins(Recipe& recipe, const RunFolder& parent) {
  const Recipe earlier = parent.holds_run() ? parent.recipe() : Recipe();
  for (const auto& [name, method] : methods()) {
    for (const std::string& key : method.start.fade_ins) {
      if (!recipe.given.contains(key) || differences(recipe, earlier, {key}).empty())
        set_default(recipe, key, "0");
    }
  }
}

Parent::Parent(const std::string& name) : folder_(name) {
  recipe_ = folder_.holds_run() ? folder_.recipe() : published_.emplace(name).recipe();
  if (!published_) weights_.emplace(folder_.weights("ema")).check_seal();
}

void Parent::impose(Recipe& recipe, const std::string& key, const std::string& value) const {
  const std::string own = values_of(recipe).at(key);
  if (own != value && recipe.given.contains(key)) {
    throw InputError(concat(recipe.given.at(key), ": ", key, " has no effect, since it comes from ",
                            folder_.path(), ", whose ", key, " is ", value, ", not ", own));
  }
  if (own != value) set_default(recipe, key, value);
}

// A next-token model or a pretrained one decides the whole network. Any other must be given its own.
void Parent::hand_down_network(Recipe& recipe) const {
  const Method::Start& start = recipe.method().start;
  const bool is_new_method = converts(recipe) && !start.as_next_token.empty();
  KeyNames network{"model.network",  "model.layers",    "model.width", "model.heads",
                   "model.kv_heads", "model.head_size", "model.hidden"};
  KeyNames imposed{"model.aligned", "model.qk_norm", "model.norm_eps", "model.rope_stretch"};
  if (is_new_method || !recipe_.run.pretrained.empty())
    imposed = joined(joined(imposed, network), {"model.rope_base", "model.logit_cap", "model.tied"});
  if (!is_new_method) imposed.emplace_back("model.shifted");
  if (!is_new_method && std::ranges::count(start.methods, recipe_.model.method) == 0)
    network.insert(network.begin(), "model.method");

  const auto stored = values_of(recipe_);
  for (const std::string& key : imposed) impose(recipe, key, stored.at(key));
  for (const auto& [key, value] : assignments(start.as_next_token))
    impose(recipe, key, is_new_method ? value : stored.at(key));
  for (const std::string& difference : differences(recipe, recipe_, joined(network, start.matching))) {
    throw InputError(concat("--init ", folder_.path(), ": another network: its ", difference,
                            published_ ? "; this method cannot start from a next-token model"
                                       : "; with no recipe given, the run's own is used"));
  }
}

// A recipe's settings are meant for random weights, and would wreck pretrained ones.
void Parent::hand_down_tuning(Recipe& recipe) const {
  const auto stored = recipe_.values();
  auto defaults = assignments(recipe.method().start.when_pretrained);
  for (const char* key :
       {"model.dropout", "train.steps", "train.batch", "train.learning_rate", "train.muon",
        "train.table_learning_rate", "train.warmup", "train.decay_share", "train.weight_decay", "train.ema",
        "train.valid_rows", "sample.updates", "sample.stagger"})
    defaults[key] = stored.at(key);
  for (const auto& [key, value] : defaults) {
    if (!recipe.given.contains(key)) set_default(recipe, key, value);
  }
  if (recipe.train.steps == 0 && !recipe.given.contains("train.steps"))
    recipe.train.steps = PretrainedModel::kUsualSteps;
}

void Parent::hand_down(Recipe& recipe, const Notice& notice) const {
  const bool was_aligned = recipe.model.network.aligned;
  hand_down_network(recipe);
  recipe.run.pretrained = recipe_.run.pretrained;
  if (!recipe.run.pretrained.empty() && recipe.run.data_fingerprint.empty()) hand_down_tuning(recipe);
  const KeyNames handed_down = joined({"data.tokenizer", "data.vocabulary", "embeddings."},
                                      converts(recipe) ? KeyNames() : recipe.method().start.inherited);
  for (const auto& [key, value] : values_of(recipe_)) {
    if (recipe.given.contains(key) && is_listed(handed_down, key)) impose(recipe, key, value);
  }
  if (published_) {
    recipe.data.tokenizer = recipe_.data.tokenizer;
    recipe.run.init.clear();
    return;
  }
  if (was_aligned != recipe.model.network.aligned)
    notice(fmt::format("model.aligned is {}, as the weights of {} expect", !was_aligned, folder_.path()));
  const auto overruled = differences(recipe, recipe_, {"data.tokenizer", "data.vocabulary", "embeddings."});
  if (!overruled.empty()) {
    notice(fmt::format("the tokenizer{} from {}, so {}",
                       recipe.method().reads_table ? " and the table come" : " comes", folder_.path(),
                       fmt::join(overruled, "; ")));
  }
  recipe.data.tokenizer = recipe_.data.tokenizer;
  recipe.data.vocabulary = recipe_.data.vocabulary;
  recipe.embeddings = recipe_.embeddings;
}

void Parent::expect_fit(const Recipe& recipe, const Parameters& parameters) const {
  if (published_) return published_->expect_fit(parameters);
  const auto refuse = [&](const std::string& name, const std::string& fault) {
    const KeyNames shaping =
        joined({"model.method", "model.condition", "model.tied"}, recipe.method().start.shaping);
    const auto causes = differences(recipe, recipe_, joined(shaping, {"run.conditional"}));
    return InputError(fmt::format("--init {}: another network: tensor {} {}{}{}", folder_.path(),
                                  name.substr(0, 200), fault, causes.empty() ? "" : "; its ",
                                  fmt::join(causes, "; its ")));
  };
  std::map<std::string, const StoredTensor*> unused;
  for (const StoredTensor& tensor : weights_->tensors()) unused[tensor.name] = &tensor;
  for (const Parameters::Entry& entry : parameters.entries()) {
    if (!unused.contains(entry.name) && converts(recipe)) continue;
    if (!unused.contains(entry.name)) throw refuse(entry.name, "is missing");
    const StoredTensor& stored = *unused.extract(entry.name).mapped();
    if (!fits(stored, entry)) {
      throw refuse(entry.name, fmt::format("is {} [{}], not F32 [{}, {}]", stored.dtype,
                                           fmt::join(stored.shape, ", "), entry.rows, entry.cols));
    }
  }
  if (!unused.empty()) throw refuse(unused.begin()->first, "has no place");
}

void Parent::start(Parameters& parameters, const Recipe& recipe, const Corpus& corpus) const {
  for (const Parameters::Entry& entry : parameters.entries()) {
    if (published_) {
      if (const auto values = published_->values_of(entry); !values.empty()) parameters.set(entry, values);
    } else if (std::ranges::count(weights_->tensors(), entry.name, &StoredTensor::name) > 0) {
      std::vector<float> values = read<float>(Parameters::part(parameters.values(), entry));
      const std::span stored = weights_->at(entry.name).bytes;
      std::memcpy(values.data(), stored.data(), std::min(stored.size(), values.size() * sizeof(float)));
      parameters.set(entry, values);
    }
  }
  if (converts(recipe)) start_from_embeddings(parameters, corpus);
}

}  // namespace dlm
