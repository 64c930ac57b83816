#include "data/split_reader.h"

#include <algorithm>
#include <filesystem>

namespace dlm {
namespace {

bool is_pipe(const DataFile& file) {
  std::error_code unreadable;
  return file.path == "-" || std::filesystem::is_other(file.path, unreadable);
}

// Each text is stored after its size: the source, the targets, and then an empty one.
void store(const Record& record, Spool& spool) {
  const auto put = [&](std::string_view text) {
    const size_t size = text.size();
    spool.write({reinterpret_cast<const char*>(&size), sizeof size});
    spool.write(text);
  };
  put(record.source);
  std::ranges::for_each(record.targets, put);
  put("");
}

void replay(Spool& spool, const Survey::Take& take) {
  const ReadBytes read = spool.reader();
  int64_t left = spool.size();
  const auto next = [&] {
    size_t size = 0;
    read(reinterpret_cast<char*>(&size), sizeof size);
    std::string text(size, 0);
    left -= static_cast<int64_t>(sizeof size + read(text.data(), size));
    return text;
  };
  while (left > 0) {
    Record record{next(), {}};
    for (std::string target = next(); !target.empty(); target = next())
      record.targets.push_back(std::move(target));
    take(std::move(record));
  }
}

}  // namespace

SplitReader::SplitReader(const DataOptions& options, const std::optional<Tokenizer>& tokenizer,
                         const TrainedTexts& inherited, const Notice& notice,
                         const std::function<void()>& on_record)
    : options_(options.read),
      notice_(notice),
      files_(training_files(options.files, options.read, notice)),
      survey_(options, options.valid.empty() && files_.valid.empty(), tokenizer, inherited) {
  if (!options.valid.empty()) files_.valid.clear();
  if (survey_.has_work()) {
    const bool has_pipe = std::ranges::any_of(files_.train, is_pipe);
    read_files(files_.train, options_, notice, [&](const Record& record) {
      survey_.add(record);
      if (has_pipe) store(record, piped_);
      on_record();
    });
  }
  tokenizer_ = survey_.finish();
}

void SplitReader::read(const Survey::Take& train, const Survey::Take& valid) {
  if (has_valid_files()) read_files(files_.valid, options_, notice_, valid);
  const auto divide = [&](Record record) { survey_.divide(std::move(record), train, valid); };
  if (piped_.size() > 0) return replay(piped_, divide);
  read_files(files_.train, options_, survey_.has_work() ? Notice() : notice_, divide);
}

}  // namespace dlm
