#include "data/io/files.h"

#include <nlohmann/json.hpp>

#include "data/io/json.h"
#include "tests/catch.h"
#include "tests/scratch_folder.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;

constexpr FileKind kNotes{"notes", [](std::string_view bytes) { return bytes.starts_with("note"); }};

void write_notes(const std::string& path) { OutputFile("--out", path, kNotes).write("note 2"); }

TEST_CASE("an output replaces only its own kind, through a link too, and keeps its permissions") {
  const ScratchFolder folder;
  const std::string old = folder.write("old", "note 1"), other = folder.write("other", "data"),
                    beside = folder.write("old.partial", "mine");
  fs::permissions(old, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink("old", folder / "link");
  fs::create_symlink("other", folder / "other_link");
  fs::create_symlink("new", folder / "dangling");
  fs::create_symlink("loop", folder / "loop");
  for (const char* name : {"other", "other_link", "loop", ".", "absent/", "absent/new", "other/new"})
    CHECK_THROWS_AS(OutputFile("--out", folder / name, kNotes), InputError);
  for (const std::string& path : {folder / "link", folder / "dangling", folder.write("empty", "")}) {
    write_notes(path);
    CHECK(read_file(path) == "note 2");
  }
  CHECK((fs::is_symlink(folder / "link") && fs::is_symlink(folder / "dangling")));
  CHECK(fs::status(old).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  CHECK(read_file(other) + read_file(beside) == "datamine");
}

TEST_CASE("an output is no input and no other output, by any name and in either order") {
  const ScratchFolder folder;
  const std::string input = folder.write("input", "note 1");
  fs::create_hard_link(input, folder / "hard");
  fs::create_directory_symlink(".", folder / "here");
  {
    const OutputFile earlier("--out", folder / "hard", kNotes), fresh("--out", folder / "new", kNotes);
    CHECK_THROWS_AS(read_file(input), InputError);
    CHECK_THROWS_AS(OutputFile("--save", folder / "here/./new", kNotes), InputError);
  }
  CHECK(read_file(input) == "note 1");
  for (const char* name : {"input", "hard", "here/input"})
    CHECK_THROWS_AS(write_notes(folder / name), InputError);
}

TEST_CASE("a file that appears during the work is not replaced") {
  const ScratchFolder folder;
  const OutputFile output("--out", folder / "new", kNotes);
  folder.write("new", "data");
  CHECK_THROWS_AS(output.write("note"), InputError);
}

TEST_CASE("a line that is torn anywhere costs only itself") {
  const ScratchFolder folder;
  const std::string first = R"({"step":1})", torn = R"({"step":2,"text":"a{"})",
                    last = R"({"step":3,"b":"{"})";
  const auto steps_in = [](const std::string& path) {
    std::vector<int> steps;
    read_json_log(path, nullptr,
                  [&](const nlohmann::json& line, std::string_view) { steps.push_back(line.at("step")); });
    return steps;
  };
  for (size_t size = 1; size < torn.size(); ++size) {
    const std::string start = concat(first, "\n", torn.substr(0, size)), path = folder.write("log", start);
    CHECK(steps_in(path) == std::vector{1});
    append_lines(path, last);
    CHECK(read_file(path) == concat(start, "\n", last, "\n"));
    CHECK(steps_in(path) == std::vector{1, 3});
    CHECK(steps_in(folder.write("glued", concat(start, last, "\n"))) == std::vector{1, 3});
  }
}

}  // namespace
}  // namespace dlm
