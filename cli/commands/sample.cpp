#include <unistd.h>

#include <algorithm>
#include <utility>

#include "cli/animation.h"
#include "cli/terminal.h"
#include "cli/trained_run.h"
#include "data/readers/records.h"
#include "data/readers/text_stream.h"
#include "data/tokenizer/unicode.h"

namespace dlm {
namespace {

class SampleCommand : public Command {
 public:
  void declare(Flags& flags) override {
    declare_shared(flags);
    flags.add("--prompt", prompt_,
              "A user's turn, a conditional model's input, or the start of a text to continue");
    flags.add("--raw", raw_,
              "A prompt is exactly its tokens: special ones are read, and no template is applied");
    flags.add("--gap", gap_,
              "A marker: each one in a prompt stands for a token to write, and the whole is printed");
    flags.add("--input", input_,
              "A prompt on each line or in a table's source column, or chats, or - for standard input; "
              "prints a line for each");
    flags.add("--source", column_,
              "The column of --input that holds the prompts (default: the one that the run was trained on)");
    flags.add_count("-n", repeats_, 1, INT32_MAX, "Samples for each prompt (default: 1)");
  }

  int run() override {
    return run_.job.run([this] {
      Ranks& ranks = run_.job.ranks();
      if (prompt_ && !input_.empty()) throw InputError("give --prompt or --input, not both");
      if (raw_) refuse({"--system"}, "has no place in a prompt of --raw");
      if (show_) refuse({"--batch"}, "has no effect with --show, which follows one text at a time");
      if (show_ && ranks.count() > 1)
        throw InputError("--show follows one text at a time, so it takes one rank");
      if (show_) run_.batch = 1;
      open();
      if (raw_ && run_.recipe.method().reads_table)
        refuse({"--raw"}, "needs a model that reads its prompt as the text's start");
      if (gap_) check_gaps();
      if (gap_) run_.recipe.sample.max_tokens = 0;  // the prompt decides the length
      for (const char* key : {"data.files", "data.valid", "data.valid_limit", "data.pack", "data.drop_long",
                              "data.documents", "data.separator"}) {
        if (run_.recipe.given.contains(key))
          throw InputError(concat("--set ", key, " has no effect on prompts"));
      }
      const bool is_typed = isatty(STDIN_FILENO) != 0;
      if (answers() && !prompt_ && input_.empty() && !is_typed) input_ = "-";
      if (input_.empty()) refuse({"--source"}, "goes with --input");
      if (prompt_ || (input_.empty() && !answers())) {
        write({Record{prompt_.value_or("")}});
      } else if (ranks.count() == 1 && input_.empty()) {
        converse(nullptr);
      } else if (ranks.leads()) {  // only rank 0 has standard input
        answer_input();
      } else {
        for (std::vector<Record> prompts; !(prompts = from_leader({})).empty();) write(prompts);
      }
      return status_;
    });
  }

 protected:
  void declare_shared(Flags& flags) {
    run_.declare(flags);
    flags.add("--system", system_, "The system's turn, which comes first in a chat");
    flags.add("--json", json_, "Print a JSON object for each sample, with text and nfe");
    flags.add("--show", show_, "Animate each sample as it is denoised");
    flags.add_count("--pace", pace_, 0, 60000, "With --show: milliseconds for each call (default: 100)");
  }

  void open() {
    if (!show_) refuse({"--pace"}, "goes with --show");
    run_.open({.reads_data = !input_.empty(), .writes_texts = true});
    if (run_.recipe.sample.best_of > 1) refuse({"--show"}, "follows one text, and --best-of draws several");
    if (!answers()) refuse({"--system"}, "has no place in a model of plain text");
  }

  // A prompt gets an answer, and is not continued.
  bool answers() const { return run_.recipe.run.conditional || (run_.tokenizer.has_template() && !raw_); }

  // With a `history`, each line is the next turn of one chat.
  void converse(std::vector<Turn>* history) {
    const bool is_typed = isatty(STDIN_FILENO) != 0;
    if (is_typed)
      print_notice(
          concat("Type ", history != nullptr ? "a message" : "an input", " for the model. Ctrl-D ends."));
    while (const std::optional<std::string> line = ask(is_typed ? "> " : "")) {
      Record asked{std::string(field_text(*line))};
      if (asked.source.empty()) continue;
      if (asked.source != tokenizer::valid_utf8(asked.source)) {
        fail_one("this line is not UTF-8");
        continue;
      }
      run_.start_again();
      number_ = 0;
      if (history != nullptr) {
        history->push_back({"user", asked.source});
        asked.turns = *history;
      }
      write({asked});
      if (history != nullptr) history->push_back({"assistant", last_text_});
    }
  }

  TrainedRun run_;
  int status_ = 0;

 private:
  void check_gaps() const {
    const Recipe& recipe = run_.recipe;
    refuse({"--raw"}, "does not go with --gap");
    if (gap_->empty()) throw InputError("--gap needs a marker, such as _");
    if (!recipe.method().sampling.fills_gaps(recipe.model, recipe.sample))
      throw InputError(
          "--gap needs a whole canvas to be denoised at once, and this model writes from the left");
    if (answers()) throw InputError("--gap needs a model of plain text, and this one answers its prompt");
  }

  std::vector<Record> from_leader(std::vector<Record> prompts) {
    if (run_.job.ranks().count() == 1) return prompts;
    std::vector<std::string> lines;
    lines.reserve(prompts.size());
    for (const Record& prompt : prompts) lines.push_back(json_line({prompt.source, {""}, prompt.turns}));
    lines = run_.job.ranks().gather_texts(lines).front();
    prompts.resize(lines.size());
    std::ranges::transform(lines, prompts.begin(), record_of_json_line);
    return prompts;
  }

  // --system takes the place of a chat's own.
  std::vector<Prompt> prompts_of(std::vector<Record> records) const {
    if (gap_) {
      std::vector<Prompt> prompts;
      prompts.reserve(records.size());
      for (const Record& asked : records)
        prompts.push_back(prompt_with_gaps(asked.source, *gap_, run_.tokenizer));
      return prompts;
    }
    for (Record& asked : records) {
      std::vector<Turn>& turns = asked.turns;
      if (raw_ && !turns.empty()) throw InputError("--raw takes texts, and not chats");
      if (turns.empty() && (system_ || run_.tokenizer.has_template()))
        turns.push_back({"user", asked.source});
      if (system_ && turns.front().role == "system") turns.erase(turns.begin());
      if (system_) turns.insert(turns.begin(), {"system", *system_});
    }
    return run_.prompts_of(records, number_ / repeats_, raw_);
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
    options.are_prompts = true;
    int64_t place = 0;
    std::vector<Record> prompts;
    const auto answer = [&] {
      if (!prompts.empty()) write(from_leader(std::exchange(prompts, {})));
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
          prompts.push_back({std::move(record.targets.front()), {}, std::move(record.turns)});
          if (input_ == "-" && std::ssize(prompts) >= kMostWaiting * run_.batch)
            answer();  // a pipe may never pause
        },
        answer);
    answer();
    if (place == 0) throw InputError(concat(name, ": holds no prompts; give --prompt TEXT or --input FILE"));
    from_leader({});
  }

  // The prompt keeps its lines of the output, and those after it are still answered.
  void fail_one(const std::string& cause) {
    print_notice("dlm: " + cause);
    for (int64_t i = 0; i < repeats_; ++i) print_result(json_ ? JsonLine().text("error", cause).str() : "");
    status_ = 2;
  }

  void write(std::vector<Record> records) {
    const std::vector<Prompt> prompts = prompts_of(std::move(records));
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
        animation_.emplace(prompt.is_answered ? prompt.text + "\n" : prompt.lead(),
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
      part = concat(sets_apart ? "\n" : "", prompt.is_answered ? "" : prompt.lead(), more);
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
    last_text_ = text;
    ++number_;
  }

  std::optional<std::string> prompt_, system_, column_, gap_;
  std::string input_, last_text_;
  int64_t repeats_ = 1;
  std::optional<int64_t> pace_;
  bool json_ = false, show_ = false, raw_ = false;

  // Of the text that is being followed.
  int64_t number_ = 0;
  std::optional<FrameReader> reader_;
  std::optional<Animation> animation_;
  std::optional<size_t> printed_;  // bytes, once it has begun
};

class ChatCommand : public SampleCommand {
 public:
  void declare(Flags& flags) override { declare_shared(flags); }

  int run() override {
    return run_.job.run([this] {
      refuse({"--batch"}, "has no effect on a conversation");
      if (run_.job.ranks().count() > 1) throw InputError("a conversation takes one rank");
      open();
      if (!answers()) throw InputError(run_.path() + ": a model of plain text cannot chat; use dlm sample");
      KeptCache cache;
      run_.kept = &cache;
      std::vector<Turn> history;
      converse(&history);
      return status_;
    });
  }
};

const bool registered_chat = add_command<ChatCommand>(
    {"chat", "Hold a conversation with a model, a turn on each line", "dlm chat run --system \"Be brief.\""});
const bool registered = add_command<SampleCommand>(
    {"sample", "Write texts with a trained model", "dlm sample run --prompt \"Once upon a time\" -n 3"});

}  // namespace
}  // namespace dlm
