#include "train/recipe/recipe.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <toml++/toml.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "data/io/files.h"
#include "ops/attention/attention.h"

namespace dlm {
namespace {

constexpr size_t kLargestRecipe = 16 << 20;

// Keys that are gone, and the value that each now has. They only steered the making of a run's table, which
// its folder holds, so a stored run is whole whatever it says of them.
const std::map<std::string, int> kRetired{{"embeddings.window", 2}, {"embeddings.rare_count", 4}};

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a.substr(0, 100)) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      diagonal = std::exchange(
          row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

std::string_view last_part(std::string_view name) { return name.substr(name.rfind('.') + 1); }

// The nearest key goes by the last part first, since a key is as often in the wrong table as misspelt.
RecipeKey find_key(const std::vector<RecipeKey>& keys, const std::string& name, const std::string& place) {
  if (kRetired.contains(name))
    throw InputError(
        concat(place, ": ", name, " is retired, and is always ", kRetired.at(name), "; leave it out"));
  const auto distance = [&name](const RecipeKey& key) {
    return edit_distance(last_part(name), last_part(key.name)) * 2 + edit_distance(name, key.name);
  };
  const auto exact = std::ranges::find(keys, name, &RecipeKey::name);
  if (exact != keys.end()) return *exact;
  const auto nearest = std::ranges::min_element(keys, {}, distance);
  throw InputError(concat(place, ": unknown key ", name, "; the nearest is ", nearest->name));
}

void assign(const RecipeKey& key, const toml::node& node, const std::string& place) {
  const auto refuse = [&](const std::string& wanted) {
    return InputError(concat(place, ": ", key.name, " must be ", wanted));
  };
  const auto to_field = [&]<class T>(T* field) {
    if constexpr (std::is_same_v<T, bool>) {
      if (!node.is_boolean()) throw refuse("true or false");
      *field = node.as_boolean()->get();
    } else if constexpr (std::is_arithmetic_v<T>) {
      const std::optional<T> value = node.is_number() ? node.value<T>() : std::nullopt;
      if (!value || !(*value >= key.least && *value <= key.most)) {
        throw refuse(fmt::format("a {} from {} to {}", std::is_integral_v<T> ? "whole number" : "number",
                                 key.least, key.most));
      }
      *field = *value;
    } else if constexpr (std::is_same_v<T, std::string>) {
      if (!node.is_string()) throw refuse("text in quotes");
      *field = node.as_string()->get();
      if (!key.choices.empty() && std::ranges::count(key.choices, *field) == 0) {
        throw refuse(fmt::format("one of {}, not {}", fmt::join(key.choices, ", "), *field));
      }
    } else {
      field->clear();
      const auto append = [&](const toml::node& item) {
        if (!item.is_string()) throw refuse("a list of texts in quotes");
        field->push_back(item.as_string()->get());
      };
      if (!node.is_array()) return append(node);
      std::for_each(node.as_array()->begin(), node.as_array()->end(), append);
    }
  };
  std::visit(to_field, key.field);
}

std::string place_of(const std::string& origin, const toml::source_region& source) {
  return concat(origin, ":", source.begin.line);
}

void assign_all(Recipe& recipe, const toml::table& table, const std::string& prefix,
                const std::string& origin, bool is_stored) {
  const std::vector<RecipeKey> keys = keys_of(recipe);
  for (const auto& [label, node] : table) {
    const std::string name = concat(prefix, label.str()), place = place_of(origin, node.source());
    if (kRetired.contains(name) && (is_stored || node.value<double>() == kRetired.at(name))) continue;
    if (name == "run.first_release") continue;  // which version 0.2.0 stored
    if (node.is_table() && prefix.empty()) {
      assign_all(recipe, *node.as_table(), name + ".", origin, is_stored);
    } else if (name != "base" && name != "format") {
      assign(find_key(keys, name, place), node, place);
      recipe.given[name] = {KeyOrigin::kFile, place};
    }
  }
}

BuiltInRecipe built_in(const std::string& name, const std::string& complaint) {
  std::vector<std::string> names;
  for (const BuiltInRecipe& recipe : built_in_recipes()) {
    if (name == recipe.name) return recipe;
    names.emplace_back(recipe.name);
  }
  throw InputError(fmt::format("{} (there are {})", complaint, fmt::join(names, ", ")));
}

Recipe parse(std::string_view text, const std::string& origin, bool is_stored = false) {
  if (text.size() > kLargestRecipe) throw InputError(concat(origin, ": too large to be a recipe"));
  toml::table table;
  try {
    table = toml::parse(text);
  } catch (const toml::parse_error& error) {
    throw InputError(concat(place_of(origin, error.source()), ": ", error.description()));
  }
  if (const toml::node* format = table.get("format");
      format != nullptr && format->value_or(0) != Recipe::kFormat) {
    throw InputError(concat(place_of(origin, format->source()), ": this dlm reads format ", Recipe::kFormat,
                            " only; a newer one may read this file"));
  }
  Recipe recipe;
  if (const toml::node* base = table.get("base")) {
    const BuiltInRecipe parent =
        built_in(base->value_or(""), place_of(origin, base->source()) + ": base must name a built-in recipe");
    recipe = parse(parent.text, parent.name);
    recipe.given.clear();
  }
  assign_all(recipe, table, "", origin, is_stored);
  return recipe;
}

// A file that dlm wrote lists every key. Of a run's, none is the user's choice; of a listing from
// `dlm recipes`, those are whose values no built-in recipe has.
void forget_listed_keys(Recipe& recipe) {
  if (!recipe.run.data_fingerprint.empty()) return recipe.given.clear();
  if (!recipe.given.contains("run.data_fingerprint")) return;
  const auto own = recipe.values();
  const auto forget = [&](const Recipe& listed) {
    for (const auto& [key, value] : listed.values()) {
      if (own.at(key) == value) recipe.given.erase(key);
    }
  };
  forget({});
  for (const BuiltInRecipe& listed : built_in_recipes()) forget(parse(listed.text, listed.name));
}

Recipe read_recipe(const std::string& path, bool is_stored) {
  Recipe recipe = parse(map_file(path).bytes, path, is_stored);
  forget_listed_keys(recipe);
  return recipe;
}

std::string spell(const std::string& text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    const bool plain =
        static_cast<unsigned char>(letter) >= 0x20 && letter != 0x7f && letter != '"' && letter != '\\';
    quoted += plain ? std::string(1, letter) : fmt::format("\\u{:04x}", static_cast<int>(letter));
  }
  return quoted + '"';
}

std::string spell(const std::vector<std::string>& texts) {
  std::string list;
  for (const std::string& text : texts) list += concat(list.empty() ? "" : ", ", spell(text));
  return "[" + list + "]";
}

template <class Scalar>
std::string spell(Scalar value) {
  return fmt::format("{}", value);
}

std::string write_toml(Recipe recipe, bool with_help) {
  std::string text = concat("format = ", Recipe::kFormat, "\n"), table;
  for (const RecipeKey& key : keys_of(recipe)) {
    if (const std::string owner = key.name.substr(0, key.name.find('.')); owner != table)
      text += "\n[" + (table = owner) + "]\n";
    const std::string line = concat(last_part(key.name), " = ", spell_value(key));
    const std::string choices = key.choices.empty() ? "" : fmt::format(" ({})", fmt::join(key.choices, ", "));
    text += with_help
                ? fmt::format("{:30} # {}{}{}\n", line, key.is(kOurs) ? "ours: " : "", key.help, choices)
                : line + "\n";
  }
  return text;
}

}  // namespace

std::string spell_value(const RecipeKey& key) {
  return std::visit([](auto* field) { return spell(*field); }, key.field);
}

const std::vector<BuiltInRecipe>& built_in_recipes() {
  static const std::vector<BuiltInRecipe> recipes{
#include "built_in_recipes.h"
  };
  return recipes;
}

Recipe Recipe::load(const std::string& name) {
  if (is_file(name)) return read_recipe(name, false);
  Recipe recipe = parse(built_in(name, name + ": neither a file nor a built-in recipe").text, name);
  recipe.given.clear();
  return recipe;
}

Recipe Recipe::stored(const std::string& path) { return read_recipe(path, true); }

void Recipe::set(const std::string& assignment, const KeyOrigin& choice) {
  const std::string& place = choice.place;
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos) throw InputError(place + ": expected key=value");
  const std::vector<RecipeKey> keys = keys_of(*this);
  const RecipeKey key =
      find_key(keys, assignment.substr(0, assignment.find_last_not_of(" =", equals) + 1), place);
  const std::string value = assignment.substr(equals + 1);
  const bool takes_text = std::holds_alternative<std::string*>(key.field) ||
                          std::holds_alternative<std::vector<std::string>*>(key.field);
  toml::table parsed{{"value", value}};
  try {
    toml::table as_toml = toml::parse("value = " + value);
    if (!takes_text || as_toml["value"].is_string() || as_toml["value"].is_array())
      parsed = std::move(as_toml);
  } catch (const toml::parse_error&) {  // NOLINT(bugprone-empty-catch): then it is bare text
  }
  assign(key, *parsed.get("value"), place);
  given[key.name] = choice;
}

std::string Recipe::key_at(RecipeKey::Field field) {
  const RecipeKeys keys = keys_of(*this);
  const auto key = std::ranges::find(keys, field, &RecipeKey::field);
  expect(key != keys.end(), "a field is no key of this recipe");
  return key->name;
}

void Recipe::check() const {
  const NetworkConfig& network = model.network;
  require(network.head_size > 0 || network.width % network.heads == 0,
          "model.heads must divide model.width, unless model.head_size is set");
  require(network.head_width() % 2 == 0 && network.head_width() <= kLargestHead,
          "a head's size (model.width / model.heads) must be even and at most 128");
  require(network.heads % network.key_heads() == 0, "model.kv_heads must divide model.heads");
  require(train.steps > 0 || run.has_parent(),
          "--steps 0 (train.steps) only converts a model, so it needs --init");
  method().check(model);
  require(int64_t{train.rows_per_micro_batch()} * 2 * (data.context + method().overhang(model)) <= INT32_MAX,
          "a micro-batch may hold at most 2^30 tokens: lower train.micro_batch or data.context");
}

TextShape Recipe::text_shape(const Tokenizer& tokenizer, std::shared_ptr<const EmbeddingTable> table) const {
  const std::vector<Token> pad = tokenizer.encode_parts({{{"[PAD]", true}}});
  return {
      tokenizer.size(),
      data.context,
      tokenizer.frame(run.conditional).end,
      data.source_length,
      data.pack ? 0 : data.target_length,
      run.conditional,
      std::move(table),
      pad.size() == 1 && tokenizer.decode(pad).empty() && pad[0] != tokenizer.unknown() ? pad[0] : kNoToken};
}

std::string Recipe::to_toml() const { return write_toml(*this, false); }

std::map<std::string, std::string> Recipe::values() const {
  Recipe copy = *this;
  std::map<std::string, std::string> spelt;
  for (const RecipeKey& key : keys_of(copy)) spelt[key.name] = spell_value(key);
  return spelt;
}

std::string describe_keys() { return write_toml({}, true); }

}  // namespace dlm
