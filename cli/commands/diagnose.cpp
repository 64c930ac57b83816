#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "cli/trained_run.h"
#include "data/io/json_line.h"
#include "eval/denoising.h"
#include "eval/likelihood.h"

namespace dlm {
namespace {

class DiagnoseCommand : public Command {
 public:
  void declare(Flags& flags) override {
    run_.declare(flags);
    data_flags_.declare(flags, "Files to measure on (default: the rows kept out of training)");
    flags.add_count("-n", limit_, 1, INT32_MAX, "Use at most this many rows (default: 128)");
    flags.add_count("--times", times_, 2, 10001, "How many times, evenly from 0 to 1 (default: 11)");
    flags.add_count("--example", shown_, 1, INT32_MAX,
                    "Which of those rows is decoded at each time (default: 1)");
    flags.add("--json", json_, "Print a JSON object for each time");
  }

  int run() override {
    return run_.job.run([this] {
      run_.open();
      if (run_.recipe.method().probe == nullptr) {
        std::vector<std::string> able;
        for (const auto& [name, method] : methods()) {
          if (method.probe != nullptr) able.push_back(name);
        }
        throw InputError(fmt::format("dlm diagnose is for the methods {}, and this run's method is {}",
                                     fmt::join(able, ", "), run_.recipe.model.method));
      }
      const std::vector<NumberedExample> examples = load();
      run_.job.ranks().leave();
      if (run_.job.ranks().leads()) diagnose(*run_.model, examples);
      return 0;
    });
  }

 private:
  std::vector<NumberedExample> load() {
    const std::shared_ptr<const Corpus> rows = held_out(run_, data_flags_).rows;
    std::vector<NumberedExample> examples;
    for (const int64_t row : spaced_rows(*rows, limit_))
      examples.push_back({rows->at(row), static_cast<int32_t>(examples.size())});
    if (shown_ > std::ssize(examples))
      throw InputError(concat("--example ", shown_, ": there are only ", examples.size(), " rows"));
    return examples;
  }

  std::string text_of(std::span<const Token> tokens) const {
    return run_.tokenizer.decode({tokens.begin(), std::ranges::find(tokens, run_.model->text().end)});
  }

  void diagnose(const Model& model, Examples examples) const {
    const Example& example = examples[shown_ - 1];
    const std::span tokens(example.tokens);
    const std::string source = run_.tokenizer.decode(tokens.first(example.shape.prompt)),
                      target = text_of(tokens.subspan(example.shape.prompt));
    const bool conditional = model.text().conditional;
    std::string decoded = conditional ? fmt::format("\nsource          {}", one_line(source)) : "";
    decoded += fmt::format("\ntarget          {}", one_line(target));
    if (!json_) print_result("    t      loss  accuracy  noisy_accuracy");

    for (int64_t k = 0; k < times_; ++k) {
      const double t = static_cast<double>(k) / (times_ - 1);
      const auto [loss, accuracy, visible, probes] =
          denoise_at(t, run_.recipe.method(), model, examples, run_.batch, run_.seed);
      const std::string noisy = run_.tokenizer.decode(probes[shown_ - 1].noisy),
                        predicted = text_of(probes[shown_ - 1].predicted);
      JsonLine line;
      line.number("t", t).number("loss", loss).number("accuracy", accuracy).number("noisy_accuracy", visible);
      if (conditional) line.text("source", source);
      line.text("target", target).text("noisy", noisy).text("predicted", predicted);
      print_result(json_ ? line.str()
                         : fmt::format("{:5.3f}  {:8.4f}  {:8.2f}  {:14.2f}", t, loss, accuracy, visible));
      decoded +=
          fmt::format("\n{:5.3f} noisy     {}\n      predicted {}", t, one_line(noisy), one_line(predicted));
    }
    if (!json_) print_result(decoded);
  }

  TrainedRun run_;
  DataFlags data_flags_;
  int64_t limit_ = 128, times_ = 11, shown_ = 1;
  bool json_ = false;
};

const bool registered = add_command<DiagnoseCommand>(
    {"diagnose", "Show how well a model denoises at each time", "dlm diagnose run --times 21 --json"});

}  // namespace
}  // namespace dlm
