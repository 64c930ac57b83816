#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace dlm {

// Receives one line for the user: a count of what was skipped or cut, or a guess that was made.
using Notice = std::function<void(const std::string&)>;

struct Turn {
  std::string role, text;  // the role is system, user, assistant or tool
};

// One row of a file. Plain text has no source and one target; several targets are alternatives.
struct Record {
  std::string source;
  std::vector<std::string> targets;
  std::vector<Turn> turns;  // of a source that is more than one user's turn; `source` has their lines
};

// A column is a name in any letter case or a number from 1; "a+b" joins columns into one text.
struct ReadOptions {
  std::string source;                // a column; empty for plain text
  std::vector<std::string> targets;  // columns; empty to take the text as it comes
  std::string format = "auto";       // text, csv, tsv, jsonl
  std::string documents = "auto";    // how a text file divides: line, paragraph, file, separator
  std::string header = "auto";       // yes, no
  std::string quoting = "auto";      // csv, backslash, none
  std::string separator;             // the line between documents; empty: <|endoftext|>
  // For read_aligned.
  std::string label;          // a column that is the source where a file has it
  bool may_be_lines = false;  // the columns are only a default, which plain text lacks
  bool are_prompts = false;   // a chat gives one record, whose target and turns are its last question's
};

struct DataFile {
  std::string path;          // a file, which may be compressed or an archive; a pipe; or "-"
  bool one_of_many = false;  // it may well be a single document
  // Whether to pass over a member of an archive. One in a nested archive is named outer.zip/inner.txt.
  std::function<bool(const std::string& member)> skips;
};

// Streams the records of files in order. Texts are UTF-8 and never blank.
void read_files(const std::vector<DataFile>& files, const ReadOptions& options, const Notice& notice,
                const std::function<void(Record)>& take);

// A record for every line of plain text or row of a table, even an empty one, so that files stay aligned.
// A line is the one target, untrimmed; a row has at least one target, which may be empty. Unless columns are
// needed, a file whose name tells no format is plain text, or else starts with a header or an object that has
// them. From a pipe, plain lines are taken as they arrive, even if they are not UTF-8, and `before_waiting`
// is called when none is left.
void read_aligned(const std::string& path, const ReadOptions& options, const Notice& notice,
                  const std::function<void(Record, bool is_line)>& take,
                  const std::function<void()>& before_waiting = {});

// {"text": ...} for a lone text, else {"source": ..., "targets": [...]} less an empty source, and any
// "turns": [[role, text], ...].
std::string json_line(const Record& record);
// The record of such a line, exactly as it was, and those of a file of them.
Record record_of_json_line(std::string_view line);
std::vector<Record> read_json_lines(const std::string& path);

// Every line of a text file, blank ones included, so that files stay aligned. "-" is standard input.
std::vector<std::string> read_lines(const std::string& path);

// Which files the user's paths stand for. Folders are walked, what is not data is left out, and files,
// folders and members of archives that are named as splits are splits.

enum class SplitName { kNone, kTrain, kValid, kTest };

struct TrainingFiles {
  std::vector<DataFile> train, valid;
};

// Test files are in neither list.
TrainingFiles training_files(const std::vector<std::string>& paths, const Notice& notice);
// The split that is `preferred`, else the other held-out one, else everything.
std::vector<DataFile> held_out_files(const std::vector<std::string>& paths, SplitName preferred,
                                     const Notice& notice);

}  // namespace dlm
