#include "train/tools/profile.h"

#include <fmt/format.h>

#include "cli/tables.h"
#include "cli/terminal.h"
#include "cli/workload_flags.h"
#include "data/io/files.h"
#include "data/io/json.h"
#include "train/recipe/recipe.h"

namespace dlm {
namespace {

constexpr size_t kMostEvents = 1 << 19;
constexpr std::string_view kTraceStart = R"({"traceEvents":[{"ph":"M","pid":1,"name":"process_name","args":)";
constexpr FileKind kProfile{"a saved profile", [](std::string_view bytes) {
                              return bytes.starts_with(R"({"kind":"summary","workload":)");
                            }};
constexpr FileKind kTrace{"a trace", [](std::string_view bytes) { return bytes.starts_with(kTraceStart); }};
const bool is_no_data = add_output_kind(kProfile) && add_output_kind(kTrace);

JsonLine line_of(const char* kind) { return JsonLine().text("kind", kind); }

std::string peaks_json(const Peaks& peaks, const std::string& device) {
  if (!peaks.known()) return "";
  JsonLine line = line_of("peaks").text("device", device).number("fp32_gflops", peaks.fp32 / 1e9);
  if (peaks.bf16 > 0) line.number("bf16_gflops", peaks.bf16 / 1e9);
  std::string lines = line.number("memory_gbps", peaks.bandwidths.back().bytes_per_second / 1e9).str() + "\n";
  for (const auto& [bytes, rate] : peaks.bandwidths)
    lines += line_of("bandwidth").integer("bytes", bytes).number("gbps", rate / 1e9).str() + "\n";
  return lines;
}

double profiled_seconds(const Profile& profile) {
  double seconds = profile.outside_seconds;
  for (const OpRow& row : profile.ops) seconds += row.seconds;
  return seconds;
}

std::string profile_json(const Profile& profile, bool with_shapes, const Baseline& baseline) {
  const double total = profiled_seconds(profile);
  std::string lines = line_of("summary")
                          .text("workload", profile.workload)
                          .text("device", profile.device)
                          .text("precision", profile.precision)
                          .integer("steps", profile.repeats)
                          .number("tokens", profile.tokens)
                          .number("seconds", profile.seconds)
                          .number("profiled_seconds", total)
                          .number("outside_seconds", profile.outside_seconds)
                          .integer("peak_bytes", profile.peak_bytes)
                          .str() +
                      "\n" + peaks_json(profile.peaks, profile.device);
  const auto add_rows = [&](const std::vector<OpRow>& rows, bool by_shape) {
    for (const OpRow& row : rows) {
      JsonLine line = line_of(by_shape ? "shape" : "op").text("op", row.op);
      if (by_shape) line.text("shapes", row.shapes);
      line.number("calls", row.calls).number("seconds", row.seconds).number("share", row.seconds / total);
      line.number("flops", row.flops).number("bytes", row.bytes);
      line.number("gflops", row.flops / row.seconds / 1e9).number("gbps", row.bytes / row.seconds / 1e9);
      if (row.roof_seconds > 0)
        line.number("roofline", row.roof_seconds / row.seconds).text("limit", row.limit());
      if (const auto before = baseline.find({row.op, row.shapes}); before != baseline.end())
        line.number("speedup", before->second / row.seconds);
      lines += line.str() + "\n";
    }
  };
  add_rows(profile.ops, false);
  if (with_shapes) add_rows(profile.shapes, true);
  for (const auto& [owner, bytes] : profile.memory)
    lines += line_of("memory").text("owner", owner).integer("bytes", bytes).str() + "\n";
  return lines;
}

std::string memory_table(const Profile& profile) {
  std::string table = fmt::format("{:40} {:>9} {:>6}", "memory at its peak", "MiB", "share");
  const auto add_line = [&](const std::string& owner, int64_t bytes) {
    table += fmt::format("\n{:40} {:9.2f} {:5.1f}%", owner, static_cast<double>(bytes) / (1 << 20),
                         100.0 * bytes / profile.peak_bytes);
  };
  int64_t rest = 0;
  for (const auto& [owner, bytes] : profile.memory) {
    if (bytes >= profile.peak_bytes / 200) {
      add_line(owner, bytes);
    } else {
      rest += bytes;
    }
  }
  if (rest > 0) add_line("the rest", rest);
  add_line("total", profile.peak_bytes);
  return table;
}

// Chrome's trace-event format, whose times are microseconds.
std::string trace_json(const Profile& profile) {
  double origin = INFINITY;
  for (const Profiler::Event& event : profile.events) origin = std::min(origin, event.start);
  std::string text = concat(kTraceStart, JsonLine().text("name", profile.device).str(), "}");
  for (const Profiler::Event& event : profile.events) {
    const double start = (event.start - origin) * 1e6;
    const JsonLine work =
        JsonLine().text("shapes", event.shapes).number("flops", event.flops).number("bytes", event.bytes);
    text += fmt::format(
        ",\n"
        R"({{"ph":"X","pid":1,"tid":1,"name":"{0}","ts":{1:.3f},"dur":{2:.3f},"args":{3}}},)"
        R"({{"ph":"C","pid":1,"name":"memory","ts":{1:.3f},"args":{{"bytes":{4}}}}})",
        event.op, start, event.seconds * 1e6, work.str(), event.bytes_in_use);
  }
  return text + "]}\n";
}

struct SavedProfile {
  std::string setting;
  double seconds = 0;
  Baseline ops;
};

std::string setting_of(const std::string& workload, const std::string& device, const std::string& precision) {
  return concat(workload, "; ", device, "; ", precision);
}

SavedProfile read_profile(const std::string& path) {
  SavedProfile saved;
  int64_t number = 0;
  for (const std::string& text : read_lines(path)) {
    ++number;
    try {
      const nlohmann::json line = parse_json_object(text, {1, 1, 100});
      const std::string kind = line.at("kind");
      if (kind == "op" || kind == "shape")
        saved.ops[{line.at("op"), line.value("shapes", "")}] = line.at("seconds");
      if (kind != "summary") continue;
      saved.setting = setting_of(line.at("workload"), line.at("device"), line.at("precision"));
      saved.seconds = line.at("seconds");
      saved.ops[{"total", ""}] = line.at("profiled_seconds");
    } catch (const std::exception&) {
      throw InputError(concat(path, ": line ", number, ": not a line that dlm profile --save wrote"));
    }
  }
  if (saved.setting.empty()) throw InputError(concat(path, ": holds no profile"));
  return saved;
}

class ProfileCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("what", what_, "A recipe, a run's folder, or an op of dlm check");
    workload_flags_.declare(flags,
                            "Sizes of an op or of a recipe's random rows, as the first line spells them");
    flags.add_choice("--precision", precision_, {"auto", "fp32", "bf16", "tf32", "int8"},
                     "int8 goes with --sample");
    flags.add_count("--repeats", options_.repeats, 1, 1 << 20, "Steps, or runs of each of an op's kernels");
    flags.add("--sample", sample_, "A recipe or run: profile sampling, not training");
    flags.add_count("--batch", batch_, 1, 65536, "With --sample: texts at a time (default: 1)");
    flags.add("--trace", trace_, "A recipe or run: write a trace that Perfetto opens");
    flags.add("--dry-run", dry_run_,
              "A recipe or run: count a GPU's work and estimate its time, with no GPU");
    flags.add_choice("--pass", pass_, {"forward", "backward"}, "An op: only this one");
    flags.add("--cold", cold_, "An op: empty the caches before each run");
    flags.add("--by-shape", by_shape_, "Give each shape of an op its own line");
    flags.add("--save", save_, "Write the result to this file too, as JSON lines");
    flags.add("--baseline", baseline_, "Show the speed-up over a result that --save wrote");
    flags.add("--peaks", only_peaks_, "Only measure the device's peaks");
    flags.add("--no-peaks", no_peaks_, "Measure no peaks, as under ncu or perf");
    flags.add("--json", json_, "Print one JSON object a line");
    device_flags_.declare(flags);
    porting_flags_.declare(flags);
  }

  int run() override {
    return porting_flags_.run([this] {
      dry_run_ ? print_dry_run() : only_peaks_ ? print_peaks() : print_profile();
      return 0;
    });
  }

 private:
  void print_peaks() const {
    if (!what_.empty() || no_peaks_)
      throw InputError("--peaks goes alone, with the flags that choose a device");
    const std::unique_ptr<Device> device = device_flags_.choice().open(precision());
    const Peaks peaks = measure_peaks(*device);
    if (!peaks.known()) throw InputError("--peaks: this device needs its matmul and copy kernels first");
    print_part(json_ ? peaks_json(peaks, device->description())
                     : concat("device    ", device->description(), "\n", peaks_text(peaks), "\n"));
  }

  void print_dry_run() const {
    if (what_.empty() || find_cases(what_) != nullptr) throw InputError("--dry-run takes a recipe or a run");
    if (options_.repeats > 0 || !trace_.empty() || !save_.empty() || !baseline_.empty() || by_shape_ ||
        only_peaks_ || no_peaks_) {
      throw InputError(
          "--dry-run times nothing, so it takes no --repeats, --trace, --save, --baseline, --by-shape, "
          "--peaks or --no-peaks");
    }
    refuse({"--tuning"}, "does not go with --dry-run, which counts the default variants");
    const std::string device = device_flags_.choice().name;
    const Workload workload = chosen_workload();
    const DryRun run = sample_ ? count_sampling(workload, static_cast<int>(batch_.value_or(1)), device)
                               : count_training(workload, device);
    print_result(json_ ? dry_run_json(run) : dry_run_table(run));
  }

  void print_profile() {
    if (what_.empty())
      throw InputError(concat("give a recipe, a run, --peaks, or one of the ops ", op_names()));
    const SavedProfile saved = baseline_.empty() ? SavedProfile() : read_profile(baseline_);
    std::optional<OutputFile> save, trace;
    if (!save_.empty()) save.emplace("--save", save_, kProfile);
    if (!trace_.empty()) trace.emplace("--trace", trace_, kTrace);
    options_.peaks = !no_peaks_;
    options_.most_events = trace ? kMostEvents : 0;
    const OpCases* op = find_cases(what_);
    const Profile profile = op != nullptr ? of_op(*op) : of_steps();

    if (trace) trace->write(trace_json(profile));
    if (trace && profile.events.size() >= kMostEvents)
      print_notice(concat("the trace ends after ", kMostEvents, " ops"));
    if (save) save->write(profile_json(profile, true, {}));
    if (!baseline_.empty() &&
        saved.setting != setting_of(profile.workload, profile.device, profile.precision))
      print_notice(one_line(concat(baseline_, " is of another setting: ", saved.setting)));
    if (json_) return print_part(profile_json(profile, by_shape_, saved.ops));
    print_result(concat("profile   ", one_line(profile.workload), "\ndevice    ", profile.device, "; ",
                        profile.precision, "\n", peaks_text(profile.peaks)));
    if (op == nullptr) {
      print_result(fmt::format(
          "step      {:.3f} ms with no profiler{}, {:.0f} tokens/s; the mean of {}", profile.seconds * 1e3,
          saved.seconds > 0 ? fmt::format(" (speed-up {:.2f}×)", saved.seconds / profile.seconds) : "",
          profile.tokens / profile.seconds, profile.repeats));
    }
    const bool by_shape = by_shape_ || op != nullptr;
    print_result("\n" +
                 op_table(by_shape ? profile.shapes : profile.ops, profile.outside_seconds, saved.ops));
    if (op == nullptr) print_result("\n" + memory_table(profile));
  }

  std::string precision() const { return precision_.empty() ? "auto" : precision_; }

  Profile of_op(const OpCases& op) const {
    if (sample_ || batch_ || workload_flags_.data.any() || !workload_flags_.assignments.empty() ||
        !trace_.empty())
      throw InputError(
          concat(op.op, " is an op; --sample, --batch, --data, --set and --trace are for a recipe"));
    return profile_op(
        op, {Sizes(workload_flags_.shape), precision(), {pass_ != "backward", pass_ != "forward"}, cold_},
        device_flags_.choice(), options_);
  }

  Profile of_steps() const {
    const DeviceChoice choice = device_flags_.choice();
    const Workload workload = chosen_workload();
    return sample_ ? profile_sampling(workload, static_cast<int>(batch_.value_or(1)), choice, options_)
                   : profile_training(workload, choice, options_);
  }

  Workload chosen_workload() const {
    if (!pass_.empty() || cold_) throw InputError(concat("--pass and --cold are for one op: ", op_names()));
    if (batch_ && !sample_) throw InputError("--batch goes with --sample; for training, --set train.batch=N");
    const bool is_run = is_folder(what_);
    const RunFolder run(what_);
    Recipe recipe = workload_flags_.applied_to(is_run ? run.recipe() : load_recipe());
    if (!precision_.empty()) recipe.train.precision = precision();
    return workload_flags_.rows_for(recipe, is_run ? &run : nullptr, !sample_);
  }

  Recipe load_recipe() const {
    try {
      return Recipe::load(what_);
    } catch (const InputError& error) {
      if (is_present(what_)) throw;
      throw InputError(concat(error.what(), "; nor is it one of the ops ", op_names()));
    }
  }

  std::string what_, precision_, pass_, trace_, save_, baseline_;
  std::optional<int64_t> batch_;
  bool sample_ = false, cold_ = false, by_shape_ = false, only_peaks_ = false, no_peaks_ = false,
       dry_run_ = false, json_ = false;
  ProfileOptions options_;
  WorkloadFlags workload_flags_;
  DeviceFlags device_flags_;
  PortingFlags porting_flags_;
};

const bool registered = add_command<ProfileCommand>(
    {"profile", "Time a step's ops, or one op, against the device's roofline", "dlm profile clock-tiny"});

}  // namespace
}  // namespace dlm
