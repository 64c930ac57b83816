#include "cli/report/report.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <thread>

#include "cli/flags.h"
#include "cli/terminal.h"
#include "data/io/files.h"
#include "data/io/json.h"
#include "data/io/safetensors.h"
#include "data/io/stable_hash.h"
#include "train/recipe/recipe.h"
#include "version.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPage =
#include "report_page.h"
    ;

// A logged quantity, in a bounded number of points however long the run.
class Curve {
 public:
  void add(double step, double value) {
    const Bucket point{1, step, value, value, value};
    if (buckets_.size() == kMostPoints && buckets_.back().count == span_) {
      for (size_t i = 0; i < kMostPoints / 2; ++i) buckets_[i] = buckets_[2 * i] + buckets_[2 * i + 1];
      buckets_.resize(kMostPoints / 2);
      span_ *= 2;
    }
    if (buckets_.empty() || buckets_.back().count == span_) return buckets_.push_back(point);
    buckets_.back() = buckets_.back() + point;
  }

  // [step, value], or the means of several with their least and most.
  Json points() const {
    Json points = Json::array();
    for (const Bucket& bucket : buckets_) {
      Json& point = points.emplace_back(
          Json{std::llround(bucket.steps / bucket.count), rounded(bucket.values / bucket.count)});
      if (span_ > 1) point.insert(point.end(), {rounded(bucket.least), rounded(bucket.most)});
    }
    return points;
  }

 private:
  static constexpr size_t kMostPoints = 400;

  struct Bucket {
    int64_t count;
    double steps, values, least, most;

    Bucket operator+(const Bucket& other) const {
      return {count + other.count, steps + other.steps, values + other.values, std::min(least, other.least),
              std::max(most, other.most)};
    }
  };

  std::vector<Bucket> buckets_;
  int64_t span_ = 1;
};

Json training_log(const RunFolder& folder) {
  std::map<std::string, Curve> curves;
  std::map<std::string, double> latest;
  double step = 0;
  read_json_log(folder.path() + "/metrics.jsonl", print_notice, [&](const Json& line, std::string_view) {
    if (!line.contains("step") || !line["step"].is_number()) throw InputError("the line has no step");
    step = line["step"];
    for (const auto& [key, value] : line.get_ref<const Json::object_t&>()) {
      if (key == "step" || !value.is_number()) continue;
      latest[key] = value;
      if (!key.ends_with("_seen_in_training")) curves[key].add(step, value);
    }
  });
  Json log = {{"step", step}, {"latest", latest}, {"curves", Json::object()}};
  for (const auto& [key, curve] : curves) log["curves"][key] = curve.points();
  return log;
}

// Equal for two runs whose validation figures measure the same thing. A loss depends on its method and table.
std::string validation_basis(const RunFolder& folder, const Recipe& recipe) {
  const std::map<std::string, std::string> values = recipe.values();
  std::string text = concat(recipe.run.data_fingerprint, values.at("data.valid")), table;
  read_json_log(folder.history(), print_notice, [&](const Json& line, std::string_view) {
    if (line.contains("input.valid_hash")) text = line["input.valid_hash"].dump();
    if (line.contains("input.embeddings")) table = line["input.embeddings"].dump();
  });
  if (recipe.method().reads_table) text += recipe.model.method + table;
  return fmt::format("{:016x}",
                     stable_hash(concat(text, recipe.train.valid_rows, folder.tokenizer().json())));
}

// [key, value] in the recipe's own order, without the tables of other methods.
Json keys_that_apply(Recipe recipe) {
  const KeyNames tables = method_tables();
  const std::map<std::string, std::string> values = recipe.values();
  Json keys;
  for (const RecipeKey& key : keys_of(recipe)) {
    if (is_listed(tables, key.name) && is_another_methods(key.name, recipe)) continue;
    if (key.name.starts_with("embeddings.") && !recipe.method().reads_table) continue;
    keys.push_back(Json::array({key.name, values.at(key.name)}));
  }
  return keys;
}

std::string quoted_for_shell(const std::string& path) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || std::strchr("/._-+", c); };
  std::string word = path.starts_with('-') ? "./" : "";
  if (std::ranges::all_of(path, is_plain)) return word + path;
  for (const char c : path) word += c == '\'' ? "'\\''" : std::string(1, c);
  return concat("'", word, "'");
}

std::string evaluation_command(const RunFolder& folder, const Recipe& recipe) {
  const std::string& sweep = recipe.method().sampling.sweep;
  return concat("dlm eval ", quoted_for_shell(folder.path()), " -n 200 --save", sweep.empty() ? "" : " ",
                sweep);
}

// Folders go by their last names, unless two share one.
std::vector<std::string> names_of(const std::vector<std::string>& paths) {
  std::vector<std::string> names;
  names.reserve(paths.size());
  for (const std::string& path : paths)
    names.push_back((fs::absolute(path) / "").lexically_normal().parent_path().filename());
  const auto is_shared = [&](const std::string& name) { return std::ranges::count(names, name) > 1; };
  return std::ranges::any_of(names, is_shared) ? paths : names;
}

Json with_printable_text(const Json& value) {
  if (value.is_string()) return printable(value.get_ref<const std::string&>());
  if (value.is_primitive()) return value;
  Json copy(value.type());
  for (const auto& item : value.items())
    (value.is_array() ? copy.emplace_back() : copy[printable(item.key())]) =
        with_printable_text(item.value());
  return copy;
}

// Without a "<", the data cannot end its script element.
std::string page_with(const Json& data) {
  constexpr std::string_view kPlace = "@data";
  std::string page(kPage.substr(0, kPage.find(kPlace)));
  for (const char c : with_printable_text(data).dump(-1, ' ', true))
    page += c == '<' ? "\\u003c" : std::string(1, c);
  return concat(page, kPage.substr(kPage.find(kPlace) + kPlace.size()));
}

constexpr FileKind kReportFile{"a report", [](std::string_view bytes) {
                                 return bytes.substr(0, 512).find("content=\"dlm report\"") !=
                                        std::string_view::npos;
                               }};
const bool is_no_data = add_output_kind(kReportFile);

class ReportCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("runs", paths_, "Folders that dlm train wrote, finished or not", Flags::kRequired);
    flags.add("--out", out_, "The page to write, or - for standard output (default: report.html)");
    flags.add("--prompt", options_.prompt, "For the replayed sample (default: one from the run's data)");
    flags.add_count("--seed", options_.seed, 0, INT64_MAX, "Of the replayed sample (default: 0)");
    flags.add_repeated("--set", options_.assignments, "key=value, for a sample.* key of the replay");
    flags.add("--no-replay", options_.no_replay, "Do not sample");
    flags.add("--no-profile", options_.no_profile, "Do not time a training step");
    flags.add("--watch", watches_, "Keep the page current, with no replay or profile, until the runs finish");
    device_flags_.declare(flags);
  }

  int run() override {
    std::optional<OutputFile> file;
    if (out_ != "-") file.emplace("--out", out_, kReportFile);
    for (const std::string& assignment : options_.assignments) {
      if (!assignment.starts_with("sample."))
        throw InputError(concat("--set ", assignment, ": only sample.* keys can change in a report"));
    }
    if (watches_) {
      if (!file) throw InputError("--watch rewrites a file, so --out cannot be -");
      refuse({"--prompt", "--seed", "--set", "--device"}, "has no effect with --watch");
      options_.no_replay = options_.no_profile = true;
    }
    if (options_.no_replay) refuse({"--prompt", "--seed", "--set"}, "has no effect with --no-replay");
    std::vector<Recipe> replayed;
    for (const std::string& path : paths_)
      std::ranges::copy(replayed_recipes(RunFolder(path), options_), std::back_inserter(replayed));
    expect_effect(replayed, {.writes_texts = true});
    options_.device = device_flags_.choice();
    if (watches_) {
      options_.device.name = "cpu";  // the GPUs are busy
      watch(*file);
    }
    const std::string page = page_with({{"version", DLM_VERSION}, {"runs", all_about_runs()}});
    if (!file) {
      print_part(page);
    } else {
      file->write(page);
      print_notice(concat("wrote ", out_, " (", ceil_div(std::ssize(page), 1000), " kB)"));
    }
    return 0;
  }

 private:
  // Everything that is quick comes first, so that a mistake shows before the models run.
  Json all_about_runs() const {
    Json runs;
    for (const std::string& path : paths_) runs.push_back(records_of(RunFolder(path)));
    const std::vector<std::string> names = names_of(paths_);
    for (size_t i = 0; i < paths_.size(); ++i) {
      print_status(concat("run ", i + 1, " of ", paths_.size()));
      runs[i]["name"] = names[i];
      runs[i].update(model_figures(RunFolder(paths_[i]), options_));
    }
    return runs;
  }

  void watch(const OutputFile& file) const {
    constexpr std::chrono::seconds kPause(5);
    if (std::ranges::all_of(paths_, is_finished)) return;
    Json runs = all_about_runs();
    print_notice(
        concat("open ", out_, ", which refreshes itself until the training ends or you press Ctrl-C"));
    while (!std::ranges::all_of(paths_, is_finished)) {
      for (size_t i = 0; i < paths_.size(); ++i) runs[i].update(records_of(RunFolder(paths_[i])));
      file.write(page_with({{"version", DLM_VERSION}, {"runs", runs}, {"refresh_seconds", kPause.count()}}));
      std::this_thread::sleep_for(kPause);
    }
  }

  // The averaged weights are the last thing that training writes.
  static bool is_finished(const std::string& path) {
    const RunFolder folder(path);
    if (!fs::exists(folder.averaged_weights())) return false;
    Metadata saved = Safetensors(folder.averaged_weights()).metadata();
    return saved["step"] == concat(folder.recipe().train.steps);
  }

  static Json records_of(const RunFolder& folder) {
    const Recipe recipe = folder.recipe();
    Json run = {{"recipe", keys_that_apply(recipe)},
                {"steps", recipe.train.steps},
                {"validation_basis", validation_basis(folder, recipe)},
                {"evaluations", Json::array()},
                {"evaluate", evaluation_command(folder, recipe)}};
    run.update(training_log(folder));
    read_json_log(folder.path() + "/evaluations.jsonl", print_notice,
                  [&](const Json& line, std::string_view) { run["evaluations"].push_back(line); });
    return run;
  }

  std::vector<std::string> paths_;
  std::string out_ = "report.html";
  bool watches_ = false;
  ReportOptions options_;
  DeviceFlags device_flags_;
};

const bool registered = add_command<ReportCommand>(
    {"report", "Write one HTML page about one run or several", "dlm report run --out run.html"});

}  // namespace
}  // namespace dlm
