#include "data/readers/unpack.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <clocale>
#include <cstring>
#include <exception>
#include <filesystem>
#include <memory>

#include "data/io/files.h"
#include "data/readers/columns.h"
#include "engine/error.h"

namespace dlm {
namespace {

constexpr int kDeepest = 4;  // archives within archives
// A file may unpack to kFreeBytes, and kMostGrowth times its size on top. A member counts kMemberBytes more.
constexpr int64_t kFreeBytes = int64_t{1} << 30, kMostGrowth = 1000, kMemberBytes = 4096;
constexpr size_t kBlock = size_t{64} << 10;

void drain(const ReadBytes& read) {
  for (std::string block(kBlock, 0); read(block.data(), kBlock) == kBlock;) {
  }
}

// A file on disk, or a pipe. zlib passes on what is not gzipped, and unlike libarchive checks gzip's CRC.
class OuterFile {
 public:
  explicit OuterFile(const std::string& path) : name(shown_name(path)) {
    note_input(path);
    descriptor_ = path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor_ < 0 || fstat(descriptor_, &status_) != 0)
      fail(concat("cannot read: ", std::strerror(errno)));
    file_.reset(gzdopen(descriptor_, "rb"));
  }

  size_t read(char* into, size_t size) {
    const int got = gzread(file_.get(), into, size);
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) fail(concat("cannot read: ", std::strerror(errno)));
    if (status == Z_BUF_ERROR) fail("the gzip data is cut short");
    if (status != Z_OK || got < 0) fail("the gzip data is damaged");
    if (!S_ISREG(status_.st_mode)) status_.st_size += got;
    return got;
  }

  void count_unpacked(int64_t bytes) {
    unpacked_ += bytes;
    if ((unpacked_ - kFreeBytes) / kMostGrowth > status_.st_size) {
      fail(concat("it unpacks to more than the limit of ", kFreeBytes >> 30, " GiB and ", kMostGrowth,
                  " times its size"));
    }
  }

  int plain_descriptor() const {
    return S_ISREG(status_.st_mode) && gzdirect(file_.get()) ? descriptor_ : -1;
  }
  [[noreturn]] void fail(const std::string& cause) const { throw InputError(concat(name, ": ", cause)); }

  const std::string name;

 private:
  int descriptor_;
  struct stat status_ {};
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_{nullptr, gzclose};
  int64_t unpacked_ = 0;
};

// libarchive over a stream. What is no zip or tar archive has one member: its own bytes, decompressed.
class Archive {
 public:
  Archive(std::string name, ReadBytes source, OuterFile& outer)
      : name_(std::move(name)), source_(std::move(source)), outer_(outer) {
    for (const auto support :
         {archive_read_support_filter_gzip, archive_read_support_filter_bzip2, archive_read_support_filter_xz,
          archive_read_support_filter_zstd, archive_read_support_filter_lz4, archive_read_support_format_tar,
          archive_read_support_format_zip_streamable, archive_read_support_format_raw,
          archive_read_support_format_empty}) {
      support(archive_.get());
    }
    check(archive_read_open(archive_.get(), this, nullptr, supply, nullptr));
  }

  bool next() {
    // libarchive gives names in the locale's encoding, and none at all where that cannot spell them.
    static const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
    const locale_t before = uselocale(utf8);
    const int status = archive_read_next_header(archive_.get(), &entry_);
    uselocale(before);
    if (status != ARCHIVE_WARN) check(status);
    outer_.count_unpacked(kMemberBytes);
    if (status == ARCHIVE_EOF) drain(source_);  // a checksum may follow
    return status != ARCHIVE_EOF;
  }

  ReadBytes reader() {
    return [this](char* into, size_t size) {
      size_t filled = 0;
      for (la_ssize_t got = 1; got > 0 && filled < size; filled += got)
        check(got = archive_read_data(archive_.get(), into + filled, size - filled));
      outer_.count_unpacked(static_cast<int64_t>(filled));
      return filled;
    };
  }

  bool is_raw() const { return archive_format(archive_.get()) == ARCHIVE_FORMAT_RAW; }
  bool is_compressed() const { return archive_filter_count(archive_.get()) > 1; }
  bool at_folder() const { return archive_entry_filetype(entry_) == AE_IFDIR; }
  bool at_file() const {
    return archive_entry_filetype(entry_) == AE_IFREG && !archive_entry_hardlink(entry_);
  }

  std::string member() const {
    const char* path = archive_entry_pathname(entry_);
    return path ? path : "?";
  }

 private:
  // An exception may not pass through libarchive.
  static la_ssize_t supply(archive*, void* owner, const void** bytes) {
    Archive& self = *static_cast<Archive*>(owner);
    try {
      *bytes = self.block_.data();
      return static_cast<la_ssize_t>(self.source_(self.block_.data(), kBlock));
    } catch (...) {
      self.failure_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
  }

  void check(la_ssize_t status) const {
    if (failure_) std::rethrow_exception(failure_);
    if (status >= 0) return;
    const char* cause = archive_error_string(archive_.get());
    throw InputError(
        concat(name_, ": cannot unpack: ", trimmed(cause ? cause : "it is damaged or cut short")));
  }

  std::string name_, block_ = std::string(kBlock, 0);
  ReadBytes source_;
  OuterFile& outer_;
  std::exception_ptr failure_;
  std::unique_ptr<archive, decltype(&archive_read_free)> archive_{archive_read_new(), archive_read_free};
  archive_entry* entry_ = nullptr;
};

bool describes_its_archive(const std::filesystem::path& member) {
  for (const std::string part : member) {
    if ((part.starts_with('.') && part != "." && part != "..") || part == "__MACOSX") return true;
  }
  const std::string stem = fold_name(member.stem().string());
  return stem == "readme" || stem == "license" || stem == "licence";
}

bool is_part_of_office_file(std::string_view member) {
  return member == "[Content_Types].xml" || member == "mimetype" || member.starts_with("_rels/") ||
         member.starts_with("docProps/") || member.starts_with("xl/");
}

void refuse_stand_ins(Input& input) {
  const std::string_view start = input.peek(32);
  if (start.starts_with("version https://git-lfs"))
    throw InputError(input.name + ": this is a Git LFS pointer: fetch the file with git lfs pull");
  if (start.starts_with("DLMSHARD"))
    throw InputError(input.name + ": this is a shard: give the folder that holds it, and no other file");
}

struct Walk {
  void enter(Input& input, int depth) {
    Archive archive(
        input.name, [&](char* into, size_t size) { return input.read(into, size); }, outer);
    const bool has_content = archive.next();
    if (has_content && !archive.is_raw()) return enter_members(archive, input, depth);
    Input plain(
        input.name, has_content ? archive.reader() : [](char*, size_t) { return size_t{0}; });
    plain.one_of_many = input.one_of_many;
    if (depth == 0 && !archive.is_compressed()) plain.descriptor = outer.plain_descriptor();
    refuse_stand_ins(plain);
    visit(plain);
  }

  // A small first member waits in memory, until it is known whether it is the only one.
  void enter_members(Archive& archive, const Input& input, int depth) {
    if (depth == kDeepest) outer.fail(concat("archives are nested more than ", kDeepest, " deep"));
    std::unique_ptr<Input> waiting;
    int64_t members = 0;
    const auto release = [&] {
      if (!waiting) return;
      waiting->one_of_many |= members > 1;
      enter(*waiting, depth + 1);
      waiting.reset();
    };
    do {
      if (is_data(archive, input.name, depth)) {
        Input member(concat(input.name, "/", archive.member()), archive.reader());
        member.one_of_many = ++members > 1 || input.one_of_many;
        release();
        waiting = std::make_unique<Input>(std::move(member));
        if (members > 1 || waiting->peek(kSampleBytes).size() == kSampleBytes) release();
      }
      if (!archive.at_folder()) drain(archive.reader());  // so that skipped members count towards the limit
    } while (archive.next());
    release();
  }

  bool is_data(const Archive& archive, const std::string& name, int depth) const {
    const std::string member = archive.member();
    if (is_part_of_office_file(member))
      throw InputError(name + ": this is a workbook or an office document: save it as CSV or as text");
    const std::string path = concat(name, "/", member);
    const bool unwanted = file.skips && file.skips(path.substr(outer.name.size() + 1));
    if (archive.at_folder() || (unwanted && depth == 0)) return false;  // whoever chose has told of these
    const char* why = describes_its_archive(member) ? "hidden, README and licence files skipped"
                      : !archive.at_file()          ? "links and special files in archives skipped"
                      : unwanted                    ? "metadata and other splits in nested archives skipped"
                                                    : nullptr;
    if (why && skip) skip(path, why);
    return !why;
  }

  const DataFile& file;
  const VisitInput& visit;
  const SkipInput& skip;
  OuterFile outer{file.path};
};

}  // namespace

std::string shown_name(const std::string& path) { return path == "-" ? "standard input" : path; }

std::string_view Input::peek(size_t size) {
  if (const size_t held = head_.size(); source_ && held < size) {
    head_.resize(size);
    head_.resize(held + source_(head_.data() + held, size - held));
    if (head_.size() < size) source_ = nullptr;
  }
  return std::string_view(head_).substr(0, size);
}

size_t Input::read(char* into, size_t size) {
  const size_t held = head_.copy(into, size, used_);
  used_ += held;
  return held + (source_ && held < size ? source_(into + held, size - held) : 0);
}

void unpack(const DataFile& file, const VisitInput& visit, const SkipInput& skip) {
  Walk walk{file, visit, skip};
  Input input(walk.outer.name, [&](char* into, size_t size) { return walk.outer.read(into, size); });
  input.one_of_many = file.one_of_many;
  walk.enter(input, 0);
}

void unpack_one(const std::string& path, const VisitInput& visit) {
  int visits = 0;
  const auto visit_once = [&](Input& input) {
    if (input.one_of_many || ++visits > 1)
      throw InputError(shown_name(path) + ": this archive holds several files; unpack it and give one");
    visit(input);
  };
  unpack({path}, visit_once, nullptr);
  if (visits == 0) throw InputError(shown_name(path) + ": this archive holds no file to read");
}

void for_each_member(const std::string& path, const std::function<void(const std::string&)>& visit) {
  OuterFile outer(path);
  Archive archive(
      path, [&](char* into, size_t size) { return outer.read(into, size); }, outer);
  while (archive.next() && !archive.is_raw()) {
    if (archive.at_file()) visit(archive.member());
    if (!archive.at_folder()) drain(archive.reader());
  }
}

}  // namespace dlm
