#include <unistd.h>

#include <utility>

#include "cli/animation.h"
#include "cli/terminal.h"
#include "cli/trained_run.h"
#include "data/readers/records.h"
#include "data/tokenizer/unicode.h"

namespace dlm {
namespace {

class SampleCommand : public Command {
 public:
  void declare(Flags& flags) override {
    run_.declare(flags);
    flags.add("--prompt", prompt_, "A conditional model's input, or the start of a text to continue");
    flags.add("--input", input_,
              "A prompt on each line or in a table's source column, or - for standard input; prints a line "
              "for each");
    flags.add("--source", column_,
              "The column of --input that holds the prompts (default: the one that the run was trained on)");
    flags.add_count("-n", repeats_, 1, INT32_MAX, "Samples for each prompt (default: 1)");
    flags.add("--json", json_, "Print a JSON object for each sample, with text and nfe");
    flags.add("--show", show_, "Animate each sample as it is denoised");
    flags.add_count("--pace", pace_, 0, 60000, "With --show: milliseconds for each call (default: 100)");
  }

  int run() override {
    return run_.job.run([this] {
      Ranks& ranks = run_.job.ranks();
      if (prompt_ && !input_.empty()) throw InputError("give --prompt or --input, not both");
      if (!show_) refuse({"--pace"}, "goes with --show");
      if (show_) refuse({"--batch"}, "has no effect with --show, which follows one text at a time");
      if (show_ && ranks.count() > 1)
        throw InputError("--show follows one text at a time, so it takes one rank");
      if (show_) run_.batch = 1;
      run_.open({.reads_data = !input_.empty(), .writes_texts = true});
      for (const char* key : {"data.files", "data.valid", "data.valid_limit", "data.pack", "data.drop_long",
                              "data.documents", "data.separator"}) {
        if (run_.recipe.given.contains(key))
          throw InputError(concat("--set ", key, " has no effect on prompts"));
      }
      const bool is_typed = isatty(STDIN_FILENO) != 0;
      if (run_.recipe.run.conditional && !prompt_ && input_.empty() && !is_typed) input_ = "-";
      if (input_.empty()) refuse({"--source"}, "goes with --input");
      if (prompt_ || (input_.empty() && !run_.recipe.run.conditional)) {
        write({prompt_.value_or("")});
      } else if (ranks.count() == 1 && input_.empty()) {
        converse();
      } else if (ranks.leads()) {  // only rank 0 has standard input
        answer_input();
      } else {
        for (std::vector<std::string> prompts; !(prompts = ranks.gather_texts({}).front()).empty();)
          write(prompts);
      }
      return status_;
    });
  }

 private:
  void converse() {
    print_notice("Type an input for the model. Ctrl-D ends.");
    while (const std::optional<std::string> prompt = ask("> ")) {
      if (prompt->find_first_not_of(" \t\r") == std::string::npos) continue;
      run_.start_again();
      number_ = 0;
      write({*prompt});
    }
  }

  // All the lines that have arrived are answered together, before any more are waited for.
  void answer_input() {
    if (input_.empty()) throw InputError("this model rewrites an input: give --prompt TEXT or --input FILE");
    constexpr int64_t kMostWaiting = 128;  // batches
    const std::string name = input_ == "-" ? "standard input" : input_;
    const ReadOptions& trained = run_.recipe.data.read;
    ReadOptions options{.targets = trained.targets, .header = trained.header, .quoting = trained.quoting};
    if (run_.recipe.given.contains("data.format")) options.format = trained.format;
    if (column_ || run_.recipe.run.conditional)
      options.targets = {column_.value_or(trained.source.empty() ? "source" : trained.source)};
    options.may_be_lines = !column_;
    int64_t place = 0;
    std::vector<std::string> prompts;
    const auto answer = [&] {
      if (!prompts.empty()) write(run_.job.ranks().gather_texts(std::exchange(prompts, {})).front());
    };
    read_aligned(
        input_, options, print_notice,
        [&](Record record, bool is_line) {
          ++place;
          if (const std::string& text = record.targets.front(); text != tokenizer::valid_utf8(text)) {
            answer();
            return fail_one(
                concat(name, ": ", is_line ? "line " : "row ", place, " is not UTF-8, as a pipe must be"));
          }
          prompts.push_back(std::move(record.targets.front()));
          if (input_ == "-" && std::ssize(prompts) >= kMostWaiting * run_.batch)
            answer();  // a pipe may never pause
        },
        answer);
    answer();
    if (place == 0) throw InputError(concat(name, ": holds no prompts; give --prompt TEXT or --input FILE"));
    run_.job.ranks().gather_texts({});
  }

  // The prompt keeps its lines of the output, and those after it are still answered.
  void fail_one(const std::string& cause) {
    print_notice("dlm: " + cause);
    for (int64_t i = 0; i < repeats_; ++i) print_result(json_ ? JsonLine().text("error", cause).str() : "");
    status_ = 2;
  }

  void write(const std::vector<std::string>& texts) {
    const std::vector<Prompt> prompts = run_.prompts_of(texts, number_ / repeats_);
    // Watching costs work, which is wasted if nothing is committed before the last call.
    const bool streams = !json_ && run_.job.ranks().count() == 1 && run_.recipe.method().sampling.streams;
    if (show_ || streams) {
      run_.watch = [&, first = number_](const Draft& draft) {
        if (first + draft.place == number_) follow(prompts[draft.place / repeats_], draft);
      };
    }
    try {
      run_.write(prompts, repeats_, [this](const auto&... parts) { finish(parts...); });
    } catch (...) {
      animation_.reset();  // hands the terminal back for the message
      throw;
    }
    run_.watch = nullptr;
  }

  // The earliest unfinished text is followed. Those beside it in the batch catch up when their turn comes.
  void follow(const Prompt& prompt, const Draft& draft) {
    if (!reader_) {
      reader_.emplace(run_.tokenizer);
      if (show_) {
        animation_.emplace(run_.recipe.run.conditional ? prompt.text + "\n" : prompt.lead(),
                           run_.recipe.sample.sampler, pace_.value_or(100) / 1000.0);
      }
    }
    if (show_) return animation_->show(reader_->whole(draft));
    std::string more;
    for (const std::string& piece : reader_->commits(draft).committed) more += piece;
    print_more(prompt, more);
  }

  void print_more(const Prompt& prompt, const std::string& more) {
    std::string part = more;
    if (!printed_) {
      const bool sets_apart = number_ > 0 && input_.empty();
      part = concat(sets_apart ? "\n" : "", run_.recipe.run.conditional ? "" : prompt.lead(), more);
    }
    printed_ = printed_.value_or(0) + more.size();
    print_part(input_.empty() ? part : one_line(part));
  }

  void finish(const Prompt& prompt, const std::string& text, const Sample& sample) {
    const std::string status = animation_ ? animation_->status() : "";
    animation_.reset();
    if (json_) {
      print_result(JsonLine()
                       .text("text", text.substr(prompt.holds_back_space && text.starts_with(' ') ? 1 : 0))
                       .integer("nfe", sample.calls)
                       .text("prompt", prompt.text)
                       .integer("tokens", std::ssize(sample.tokens))
                       .boolean("ended", sample.ended)
                       .integer("prompt_tokens_cut", prompt.tokens_cut)
                       .str());
    } else {
      print_more(prompt, text.substr(printed_.value_or(0)));
      print_result("");
    }
    if (show_) print_notice(status);
    reader_.reset();
    printed_.reset();
    ++number_;
  }

  TrainedRun run_;
  std::optional<std::string> prompt_, column_;
  std::string input_;
  int64_t repeats_ = 1;
  std::optional<int64_t> pace_;
  bool json_ = false, show_ = false;
  int status_ = 0;

  // Of the text that is being followed.
  int64_t number_ = 0;
  std::optional<FrameReader> reader_;
  std::optional<Animation> animation_;
  std::optional<size_t> printed_;  // bytes, once it has begun
};

const bool registered = add_command<SampleCommand>(
    {"sample", "Write texts with a trained model", "dlm sample run --prompt \"Once upon a time\" -n 3"});

}  // namespace
}  // namespace dlm
