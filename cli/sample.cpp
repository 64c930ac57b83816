#include <unistd.h>

#include "cli/animation.h"
#include "cli/terminal.h"
#include "cli/trained_run.h"

namespace dlm {
namespace {

class SampleCommand : public Command {
 public:
  void declare(Flags& flags) override {
    run_.declare(flags);
    flags.add("--prompt", prompt_, "A conditional model's input, or the start of a text to continue");
    flags.add("--input", input_, "A prompt on each line, or - for standard input; prints a line for each");
    flags.add_count("-n", repeats_, 1, INT32_MAX, "Samples for each prompt (default: 1)");
    flags.add("--json", json_, "Print a JSON object for each sample, with text and nfe");
    flags.add("--show", show_, "Animate each sample as it is denoised");
    flags.add_count("--pace", pace_, 0, 60000, "With --show: milliseconds for each call (default: 100)");
  }

  int run() override {
    return run_.job.run([this] {
      Ranks& ranks = run_.job.ranks();
      if (prompt_ && !input_.empty()) throw InputError("give --prompt or --input, not both");
      if (pace_ && !show_) throw InputError("--pace goes with --show");
      if (show_ && ranks.count() > 1)
        throw InputError("--show follows one text at a time, so it takes one rank");
      if (show_) run_.batch = 1;
      run_.open();
      if (lacks_input() && isatty(STDIN_FILENO) != 0 && ranks.count() == 1) {
        converse();
      } else {  // only rank 0 has standard input
        write(ranks.gather_texts(ranks.leads() ? read_prompts() : std::vector<std::string>()).front());
      }
      return 0;
    });
  }

 private:
  bool lacks_input() const { return run_.recipe.run.conditional && !prompt_ && input_.empty(); }

  void converse() {
    print_notice("Type an input for the model. Ctrl-D ends.");
    while (const std::optional<std::string> prompt = ask("> ")) {
      if (prompt->find_first_not_of(" \t\r") != std::string::npos) write({*prompt});
    }
  }

  std::vector<std::string> read_prompts() {
    if (lacks_input()) {
      if (isatty(STDIN_FILENO) != 0)
        throw InputError("this model rewrites an input: give --prompt TEXT or --input FILE");
      input_ = "-";
    }
    std::vector<std::string> prompts =
        input_.empty() ? std::vector{prompt_.value_or("")} : read_lines(input_);
    if (prompts.empty())
      throw InputError(concat(input_ == "-" ? "standard input" : input_,
                              ": holds no prompts; give --prompt TEXT or --input FILE"));
    return prompts;
  }

  void write(const std::vector<std::string>& prompts) {
    // Smoothie commits nothing before its last step, and watching it costs work.
    const bool streams = !json_ && run_.job.ranks().count() == 1 && !run_.recipe.model.reads_embeddings();
    number_ = 0;
    if (show_ || streams) {
      run_.watch = [&](const Draft& draft) {
        if (draft.number == number_) follow(prompts[number_ / repeats_], draft);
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
  void follow(const std::string& prompt, const Draft& draft) {
    if (!reader_) {
      reader_.emplace(run_.tokenizer);
      if (show_) {
        animation_.emplace(run_.recipe.run.conditional ? prompt + "\n" : prompt, run_.recipe.sample.sampler,
                           pace_.value_or(100) / 1000.0);
      }
    }
    if (show_) return animation_->show(reader_->whole(draft));
    std::string more;
    for (const std::string& piece : reader_->commits(draft).committed) more += piece;
    print_more(prompt, more);
  }

  void print_more(const std::string& prompt, const std::string& more) {
    std::string part = more;
    if (!printed_) {
      const bool sets_apart = number_ > 0 && input_.empty();
      part = concat(sets_apart ? "\n" : "", run_.recipe.run.conditional ? "" : prompt, more);
    }
    printed_ = printed_.value_or(0) + more.size();
    print_part(input_.empty() ? part : one_line(part));
  }

  void finish(const std::string& prompt, const std::string& text, const Sample& sample) {
    const std::string status = animation_ ? animation_->status() : "";
    animation_.reset();
    if (json_) {
      print_result(JsonLine()
                       .text("text", text)
                       .integer("nfe", sample.calls)
                       .text("prompt", prompt)
                       .integer("tokens", std::ssize(sample.tokens))
                       .boolean("ended", sample.ended)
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
  std::optional<std::string> prompt_;
  std::string input_;
  int64_t repeats_ = 1;
  std::optional<int64_t> pace_;
  bool json_ = false, show_ = false;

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
