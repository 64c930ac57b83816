#include "data/spool.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "engine/error.h"

namespace dlm {
namespace {

std::string temporary_folder() {
  const char* chosen = std::getenv("TMPDIR");
  return chosen != nullptr && *chosen != 0 ? chosen : "/tmp";
}

[[noreturn]] void cannot_write() {
  const char* cause = std::strerror(errno);
  throw Error(concat(temporary_folder(), ": cannot write a temporary file: ", cause,
                     "; set TMPDIR to a folder with room"));
}

}  // namespace

void Spool::write(std::string_view bytes) {
  if (!file_ && memory_.size() + bytes.size() <= room_) {
    memory_ += bytes;
    return;
  }
  if (!file_) {
    std::string path = temporary_folder() + "/dlm-XXXXXX";
    std::FILE* file = fdopen(mkstemp(path.data()), "w+");
    if (file == nullptr) cannot_write();
    file_.reset(file, std::fclose);
    unlink(path.c_str());
    write(std::exchange(memory_, {}));
  }
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) cannot_write();
}

MappedFile Spool::finish() {
  if (!file_) {
    const auto memory = std::make_shared<std::string>(std::move(memory_));
    return {memory, *memory};
  }
  if (std::fflush(file_.get()) != 0) cannot_write();
  return map_file(concat("/dev/fd/", fileno(file_.get())));
}

}  // namespace dlm
