#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "data/readers/records.h"
#include "data/readers/text_stream.h"
#include "data/readers/unpack.h"

namespace dlm {

constexpr size_t kSampleBytes = size_t{1} << 20;  // guesses about a file rest on this much of its start
constexpr size_t kMostColumns = 4096;

// One call of read_files. It says each thing once, however many files there are.
class Reading {
 public:
  Reading(const ReadOptions& options, Notice notice, std::function<void(Record)> take);

  const ReadOptions& options() const { return options_; }
  void take(Record record);
  void guess(const std::string& file, const std::string& what);
  // Adds one to the count of `what`. `line` is 0 for a whole file.
  void count(const std::string& file, int64_t line, const std::string& what);
  // Shows the counts, and refuses input that gave no record.
  void finish(const std::string& input);

  bool aligned = false;  // for read_aligned: rows without text are kept

 private:
  struct Count {
    int64_t times = 0;
    std::string first_place;
  };

  const ReadOptions& options_;
  Notice notice_;
  std::function<void(Record)> take_;
  int64_t records_ = 0;
  std::set<std::string> guesses_;
  std::map<std::string, Count> counts_;
};

// How messages name a field of ReadOptions, which recipes and `dlm data` spell differently.
std::string setting(const std::string& name);

// In whichever format it has. `one_of_many` says that the file may well be a single document.
void read_stream(TextStream& stream, bool one_of_many, Reading& reading);
void read_text(TextStream& stream, bool one_of_many, Reading& reading);
// `delimiter` is the one that the file's name suggests.
void read_table(TextStream& stream, char delimiter, Reading& reading);
enum class JsonLayout { kAny, kLines };
void read_json(TextStream& stream, JsonLayout layout, Reading& reading);
void read_arrow(Input& input, Reading& reading);

bool looks_like_json(std::string_view sample);
bool is_json_with_columns(std::string_view line, const ReadOptions& options);
bool is_header_with_columns(std::string_view line, const ReadOptions& options);

}  // namespace dlm
