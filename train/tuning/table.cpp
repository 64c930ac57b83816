#include "train/tuning/table.h"

#include "data/io/files.h"
#include "data/io/json.h"
#include "engine/tools/build_facts.h"

namespace dlm {
namespace {

using Json = nlohmann::json;

const std::vector<std::pair<const char*, const char*>> kBuiltIn{
#include "built_in_tunings.h"
};

struct Table {
  Tuning tuning;
  Facts made_for;
};

Facts what_decides_timings(const Device& device) {
  return {{"device", device.identity()}, {"cublas", build_facts()["build.cublas"]}};
}

int variant_in(const Json& value, const std::string& key) {
  constexpr uint64_t kLargest = 99;
  if (!value.is_number_unsigned() || value > kLargest)
    throw InputError(concat(key, " is not a whole number from 0 to ", kLargest));
  return value;
}

Tuning::Setting setting_in(const Json& value, const std::string& key) {
  if (!value.is_array() || !std::ranges::all_of(value, &Json::is_number_unsigned))
    throw InputError(concat(key, " is not a list of whole numbers"));
  return value;
}

Table parse(std::string_view text) {
  Table table;
  table.tuning.table = text;
  const Json root = parse_json_object(text, {.mebibytes = 4, .nesting = 4, .values = 1 << 18});
  for (const auto& [key, value] : root.items()) {
    if (key == "elsewhere") {
      table.tuning.elsewhere = variant_in(value, key);
    } else if (key == "variants" && value.is_object()) {
      for (const auto& [site, variant] : value.items())
        table.tuning.variants[site] = variant_in(variant, site);
    } else if (key == "settings" && value.is_object()) {
      for (const auto& [name, words] : value.items()) table.tuning.settings[name] = setting_in(words, name);
    } else if ((key == "device" || key == "cublas" || key == "commit") && value.is_string()) {
      table.made_for[key] = value;
    } else {
      throw InputError(concat("\"", key, "\" does not belong in a tuning table, or has the wrong type"));
    }
  }
  return table;
}

Table parse(const std::string& name, std::string_view text) {
  return read_at(name, [&] { return parse(text); });
}

// Empty if the table is for this device.
std::string misfit(const Table& table, const Device& device) {
  for (const auto& [key, value] : what_decides_timings(device)) {
    if (table.made_for.contains(key) && table.made_for.at(key) != value)
      return concat("its ", key, " is ", table.made_for.at(key), ", and this one is ", value);
  }
  return "";
}

}  // namespace

void apply_table(Device& device, const TableChoice& choice) {
  const bool is_users = !choice.path.empty() && !choice.is_runs_copy;
  std::vector<Table> tables;
  if (choice.path.empty()) {
    for (const auto& [name, text] : kBuiltIn) tables.push_back(parse(name, text));
  } else if (is_users || is_present(choice.path)) {
    tables.push_back(parse(choice.path, read_file(choice.path)));
  }
  for (const Table& table : tables) {
    const std::string reason =
        device.tuning ? misfit(table, device) : concat(device.identity(), " has no variants to choose from");
    if (reason.empty()) {
      *device.tuning = table.tuning;
    } else if (is_users && !device.shape_only()) {  // a plan may be made on another machine
      throw InputError(concat("--tuning ", choice.path, ": ", reason));
    }
  }
}

std::string table_text(const Device& device) {
  Json table = what_decides_timings(device);
  table["commit"] = build_facts()["build.commit"];
  table["variants"] = device.tuning->variants;
  table["settings"] = device.tuning->settings;
  return table.dump(1) + "\n";
}

bool is_table(std::string_view text) {
  try {
    return parse(text).made_for.contains("cublas");
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace dlm
