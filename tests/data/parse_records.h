#pragma once

#include "data/readers/reading.h"

namespace dlm {

// As read_files, for a file's uncompressed bytes. `name` gives the extension, and the place in messages.
inline void parse_records(std::string_view bytes, const std::string& name, const ReadOptions& options,
                          const std::function<void(Record)>& take) {
  Reading reading(options, nullptr, take);
  TextStream stream(name, reader_of(bytes));
  read_stream(stream, false, reading);
  reading.finish(name);
}

}  // namespace dlm
