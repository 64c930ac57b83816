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
#include <optional>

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

// A file on disk, or a pipe.
class OuterFile {
 public:
  explicit OuterFile(const std::string& path) : name(shown_name(path)) {
    note_input(path);
    const int descriptor = path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0 || fstat(descriptor, &status_) != 0)
      fail(concat("cannot read: ", std::strerror(errno)));
    file_.reset(fdopen(descriptor, "r"), std::fclose);
  }

  size_t read(char* into, size_t size) {
    const size_t got = std::fread(into, 1, size, file_.get());
    if (std::ferror(file_.get()) != 0) fail(concat("cannot read: ", std::strerror(errno)));
    if (!S_ISREG(status_.st_mode)) status_.st_size += static_cast<off_t>(got);
    return got;
  }

  void count_unpacked(int64_t bytes) {
    unpacked_ += bytes;
    if ((unpacked_ - kFreeBytes) / kMostGrowth > status_.st_size) {
      fail(concat("it unpacks to more than the limit of ", kFreeBytes >> 30, " GiB and ", kMostGrowth,
                  " times its size"));
    }
  }

  int descriptor() const { return S_ISREG(status_.st_mode) ? fileno(file_.get()) : -1; }
  [[noreturn]] void fail(const std::string& cause) const { throw InputError(concat(name, ": ", cause)); }

  const std::string name;

 private:
  struct stat status_ {};
  std::shared_ptr<std::FILE> file_;
  int64_t unpacked_ = 0;
};

// zlib, unlike libarchive, checks gzip's CRC.
class Gunzip {
 public:
  explicit Gunzip(Input& input) : input_(input) { inflateInit2(&stream_, 16 + MAX_WBITS); }
  Gunzip(const Gunzip&) = delete;
  Gunzip& operator=(const Gunzip&) = delete;
  ~Gunzip() { inflateEnd(&stream_); }

  size_t read(char* into, size_t size) {
    stream_.next_out = reinterpret_cast<Bytef*>(into);
    stream_.avail_out = size;
    while (stream_.avail_out > 0) {
      if (stream_.avail_in == 0) {
        stream_.next_in = reinterpret_cast<Bytef*>(block_.data());
        stream_.avail_in = input_.read(block_.data(), kBlock);
      }
      const bool is_between_parts = stream_.total_in == 0;
      if (is_between_parts && (stream_.avail_in == 0 || *stream_.next_in == 0)) break;
      const int status = inflate(&stream_, Z_NO_FLUSH);
      if (status == Z_STREAM_END) inflateReset(&stream_);
      if (status != Z_STREAM_END && status != Z_OK)
        throw InputError(
            concat(input_.name, ": the gzip data is ", status == Z_BUF_ERROR ? "cut short" : "damaged"));
    }
    return size - stream_.avail_out;
  }

  bool left_bytes() const { return stream_.avail_in > 0; }

 private:
  Input& input_;
  std::string block_ = std::string(kBlock, 0);
  z_stream stream_{};
};

// libarchive over an input. What is no archive has one member: its own bytes, decompressed.
class Archive {
 public:
  // A zip is read by the list at its end, since a reader of streams passes over a damaged member in silence.
  enum Kind { kStream, kZip };

  Archive(Input& input, Kind kind) : input_(input), is_zstd_(input.peek(4) == "\x28\xb5\x2f\xfd") {
    if (kind == kZip) {
      archive_read_support_format_zip_seekable(archive_.get());
      if (archive_read_open_fd(archive_.get(), input.on_disk(), kBlock) != ARCHIVE_OK)
        fail("the zip lacks the list at its end");
      return;
    }
    if (input.peek(2) == "\x1f\x8b") gunzip_.emplace(input);
    for (const auto support :
         {archive_read_support_filter_gzip, archive_read_support_filter_bzip2, archive_read_support_filter_xz,
          archive_read_support_filter_zstd, archive_read_support_filter_lz4, archive_read_support_format_tar,
          archive_read_support_format_raw, archive_read_support_format_empty}) {
      support(archive_.get());
    }
    archive_read_set_format_option(archive_.get(), "tar", "read_concatenated_archives", "1");
    check(archive_read_open(archive_.get(), this, nullptr, supply, nullptr));
  }

  // Moves to the next member, past what is unread of this one, which counts towards the limit.
  bool next() {
    if (entry_ != nullptr && !at_folder()) drain(reader());
    // libarchive gives names in the locale's encoding, and none at all where that cannot spell them.
    static const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
    const locale_t before = uselocale(utf8);
    const int status = archive_read_next_header(archive_.get(), &entry_);
    uselocale(before);
    if (status != ARCHIVE_WARN) check(status);
    input_.count_unpacked(kMemberBytes);
    if (status == ARCHIVE_EOF) expect_true_end();
    return status != ARCHIVE_EOF;
  }

  Input content(std::string name) { return {std::move(name), reader(), input_.count_unpacked}; }

  bool is_raw() const { return archive_format(archive_.get()) == ARCHIVE_FORMAT_RAW; }
  bool is_compressed() const { return gunzip_ || archive_filter_count(archive_.get()) > 1; }
  bool at_folder() const { return archive_entry_filetype(entry_) == AE_IFDIR; }
  bool at_file() const {
    return archive_entry_filetype(entry_) == AE_IFREG && !archive_entry_hardlink(entry_);
  }

  std::string member() const {
    const char* path = archive_entry_pathname(entry_);
    return path ? path : "?";
  }

 private:
  ReadBytes reader() {
    return [this](char* into, size_t size) {
      size_t filled = 0;
      for (la_ssize_t got = 1; got > 0 && filled < size; filled += got)
        check(got = archive_read_data(archive_.get(), into + filled, size - filled));
      input_.count_unpacked(static_cast<int64_t>(filled));
      return filled;
    };
  }

  // An exception may not pass through libarchive.
  static la_ssize_t supply(archive*, void* owner, const void** bytes) {
    Archive& self = *static_cast<Archive*>(owner);
    try {
      char* block = self.block_.data();
      const size_t got = self.gunzip_ ? self.gunzip_->read(block, kBlock) : self.input_.read(block, kBlock);
      if (got > 0) self.ends_in_zero_ = block[got - 1] == 0;
      self.supplied_ += static_cast<int64_t>(got);
      *bytes = block;
      return static_cast<la_ssize_t>(got);
    } catch (...) {
      self.failure_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
  }

  // The libraries stop at the first bytes that they do not know, such as the zeros of a download that broke
  // off. A tar marks its own end, with blocks of zeros that fill up its last record, and may be padded after
  // that.
  void expect_true_end() {
    archive* read = archive_.get();
    if ((archive_format(read) & ARCHIVE_FORMAT_BASE_MASK) == ARCHIVE_FORMAT_TAR) {
      constexpr int64_t kTarBlock = 512, kLongestEnd = 22 * kTarBlock;
      const int64_t zeros = archive_filter_bytes(read, 0) - archive_read_header_position(read);
      if (zeros < kTarBlock) fail("the tar lacks its end blocks");
      if (zeros > kLongestEnd || archive_file_count(read) == 0) fail("zero bytes stand in place of data");
      return;
    }
    const bool is_padded_xz = ends_in_zero_ && archive_filter_code(read, 0) == ARCHIVE_FILTER_XZ;
    if (archive_filter_bytes(read, -1) < supplied_ || is_padded_xz || (gunzip_ && gunzip_->left_bytes()))
      fail("other bytes follow the end of the compressed data");
  }

  void check(la_ssize_t status) const {
    if (failure_) std::rethrow_exception(failure_);
    if (status >= 0) return;
    const char* cause = archive_error_string(archive_.get());
    throw InputError(
        concat(input_.name, ": cannot unpack: ", trimmed(cause ? cause : "it is damaged or cut short"),
               is_zstd_ ? "; if it was packed with --long, unpack it with zstd -d --long=31" : ""));
  }

  [[noreturn]] void fail(const char* sign) const {
    throw InputError(
        concat(input_.name, ": cannot unpack: ", sign, ", so it is damaged or was not fetched whole"));
  }

  Input& input_;
  std::optional<Gunzip> gunzip_;
  std::string block_ = std::string(kBlock, 0);
  int64_t supplied_ = 0;
  bool is_zstd_, ends_in_zero_ = false;
  std::exception_ptr failure_;
  std::unique_ptr<archive, decltype(&archive_read_free)> archive_{archive_read_new(), archive_read_free};
  archive_entry* entry_ = nullptr;
};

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
  void start() {
    Input input(
        outer.name, [&](char* into, size_t size) { return outer.read(into, size); },
        [&](int64_t bytes) { outer.count_unpacked(bytes); });
    input.one_of_many = file.one_of_many;
    input.descriptor = outer.descriptor();
    enter(input, 0);
  }

  void enter(Input& input, int depth) {
    Archive archive(input, Archive::kStream);
    const bool has_content = archive.next();
    if (has_content && !archive.is_raw()) return enter_members(archive, input, depth);
    Input plain =
        has_content ? archive.content(input.name) : Input(input.name, nullptr, input.count_unpacked);
    plain.one_of_many = input.one_of_many;
    if (!archive.is_compressed()) plain.descriptor = input.descriptor;
    if (plain.peek(4) == "PK\3\4" || plain.peek(4) == "PK\5\6") {
      if (Archive zip(plain, Archive::kZip); zip.next()) enter_members(zip, plain, depth);
    } else if (visit) {
      refuse_stand_ins(plain);
      visit(plain);
    }
    if (visit && has_content && archive.is_compressed()) archive.next();  // to its true end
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
      Input member = archive.content(concat(input.name, "/", archive.member()));
      if (list && archive.at_file()) list(archive.member(), member);
      if (list || !is_data(archive, input.name, depth)) continue;
      member.one_of_many = ++members > 1 || input.one_of_many;
      release();
      waiting = std::make_unique<Input>(std::move(member));
      if (members > 1 || waiting->peek(kSampleBytes).size() == kSampleBytes) release();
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
    const char* why = describes_its_folder(member) ? "hidden, README and licence files skipped"
                      : !archive.at_file()         ? "links and special files in archives skipped"
                      : unwanted                   ? "metadata and other splits in nested archives skipped"
                                                   : nullptr;
    if (why && skip) skip(path, why);
    return !why;
  }

  const DataFile& file;
  VisitInput visit;
  SkipInput skip;
  VisitMember list;  // in place of `visit`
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

int Input::on_disk() {
  if (descriptor < 0) {
    std::string block(kBlock, 0);
    while (const size_t got = read(block.data(), kBlock)) copy_.write({block.data(), got});
    descriptor = copy_.descriptor();
  }
  lseek(descriptor, 0, SEEK_SET);
  return descriptor;
}

bool describes_its_folder(const std::filesystem::path& path) {
  for (const std::string part : path) {
    if ((part.starts_with('.') && part != "." && part != "..") || part == "__MACOSX") return true;
  }
  const std::string stem = fold_name(path.stem().string());
  return stem == "readme" || stem == "license" || stem == "licence";
}

void unpack(const DataFile& file, const VisitInput& visit, const SkipInput& skip) {
  Walk{file, visit, skip}.start();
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

void for_each_member(const std::string& path, const VisitMember& visit) {
  Walk{{path}, nullptr, nullptr, visit}.start();
}

}  // namespace dlm
