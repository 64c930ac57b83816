#include "data/io/safetensors.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "tests/catch.h"
#include "tests/scratch_folder.h"

namespace dlm {
namespace {

std::string file_of(const std::string& header, const std::string& body) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + body;
}

std::string entry(const char* name, const char* dtype, const char* shape, const char* offsets) {
  return concat("\"", name, R"(":{"data_offsets":[)", offsets, R"(],"dtype":")", dtype, R"(","shape":[)",
                shape, "]}");
}

std::span<const std::byte> bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

TEST_CASE("safetensors are written byte for byte as the format says, with wide types first") {
  const ScratchFolder folder;
  const std::vector<StoredTensor> tensors = {{"a", "U8", {3}, bytes_of("xyz")},
                                             {"none", "BF16", {2, 0}, {}},
                                             {"scalar", "F32", {}, bytes_of("1234")}};
  write_safetensors(folder / "t", tensors, {{"step", "7"}});
  std::string header =
      concat(R"({"__metadata__":{"step":"7"},)", entry("a", "U8", "3", "4,7"), ",",
             entry("none", "BF16", "2,0", "4,4"), ",", entry("scalar", "F32", "", "0,4"), "}");
  while (header.size() % 8 != 0) header += ' ';
  CHECK(read_file(folder / "t") == file_of(header, "1234xyz"));

  const Safetensors file(folder / "t");
  CHECK(file.tensors().size() == 3);
  CHECK(file.metadata().at("step") == "7");
  CHECK(file.at("none").shape == std::vector<int64_t>{2, 0});
  CHECK(std::memcmp(file.at("a").bytes.data(), "xyz", 3) == 0);
  CHECK_THROWS_WITH(file.at("b"), Mentions("has no tensor b"));
}

TEST_CASE("a tensor that is sealed in pieces is the one that is sealed whole, and is read in pieces") {
  const ScratchFolder folder;
  std::vector<float> values(3 * kPieceValues), back;
  std::iota(values.begin(), values.end(), 0.f);
  StoredTensor tensor{"x", "F32", {3, kPieceValues}};
  write_sealed_safetensors(folder / "pieces", {&tensor, 1}, {}, [&](size_t, const TakeValues& take) {
    take(std::span(values).first(5));
    take(std::span(values).subspan(5));
  });
  tensor.bytes = std::as_bytes(std::span(values));
  write_sealed_safetensors(folder / "whole", {&tensor, 1});
  CHECK((read_file(folder / "pieces") == read_file(folder / "whole")));
  Safetensors(folder / "pieces").check_seal();

  read_numbers(tensor, 7, std::ssize(values) - 1, "", appending_to(back));
  CHECK(std::ranges::equal(back, std::span(values).subspan(7, values.size() - 8)));
  values[2 * kPieceValues + 1] = NAN;
  CHECK_THROWS_WITH(read_numbers(tensor, 7, std::ssize(values), "", [](auto) {}), Mentions("row 2 holds"));
}

TEST_CASE("every finite F16 number is read exactly") {
  std::vector<uint16_t> halves;
  std::vector<float> expected, values;
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const int exponent = bits >> 10 & 31, digits = (bits & 1023) + (exponent > 0 ? 1024 : 0);
    if (exponent == 31) continue;
    halves.push_back(bits);
    expected.push_back(std::ldexp(bits >> 15 ? -digits : digits, std::max(exponent, 1) - 25));
  }
  const int64_t count = std::ssize(halves);
  read_numbers({"x", "F16", {count}, std::as_bytes(std::span(halves))}, 0, count, "", appending_to(values));
  CHECK((values == expected));
}

TEST_CASE("tensors that could not be read back are not written") {
  const ScratchFolder folder;
  const StoredTensor good{"a", "U8", {1}, bytes_of("x")}, short_of_bytes{"a", "F32", {1}, bytes_of("x")};
  CHECK_THROWS_WITH(write_safetensors(folder / "t", std::vector{good, good}), Mentions("the name is taken"));
  CHECK_THROWS_WITH(write_safetensors(folder / "t", {&short_of_bytes, 1}), Mentions("needs 4 bytes"));
  CHECK(!std::filesystem::exists(folder / "t"));
}

TEST_CASE("tensors of types that dlm never reads do not hide the others") {
  const std::string bytes =
      file_of(concat("{", entry("w", "F32", "1", "0,4"), ",", entry("scale", "F8_E8M0", "2", "4,6"), ",",
                     entry("packed", "F4", "2", "6,7"), "}"),
              "1234567");
  const Safetensors file("t", {nullptr, bytes});
  CHECK(file.at("w").bytes.size() == 4);
  CHECK(file.at("scale").dtype == "F8_E8M0");
}

TEST_CASE("a damaged safetensors file is refused with its cause") {
  const auto with = [](const std::string& entries) { return file_of("{" + entries + "}", "1234"); };
  const std::string whole = entry("a", "F32", "1", "0,4");
  const std::pair<std::string, std::string> cases[] = {
      {"", "too short"},
      {"version https://git-lfs", "a Git LFS pointer: fetch the file with git lfs pull"},
      {"<html>Sign in first</html>", "not a safetensors file"},
      {with(whole).substr(0, 20), "ends before its header"},
      {with(whole + ","), "not valid JSON"},
      {with(whole + "," + whole), "the same key twice"},
      {with(R"("a":[[[0]]])"), "nested more than 3 deep"},
      {with(R"("a":1)"), "tensor a: dtype must be a string"},
      {with(R"("__metadata__":{"step":7})"), "must map strings to strings"},
      {with(entry("a", "F32", "-1", "0,4")), "shape must be a list of sizes"},
      {with(entry("a", "F32", "1.0", "0,4")), "shape must be a list of sizes"},
      {with(entry("a", "F32", "4611686018427387905", "0,4")), "impossible shape"},
      {with(entry("a", "F32", "2", "0,4")), "needs 8 bytes, but it has 4"},
      {with(entry("a", "F32", "2", "0,8")), "the file ends before it does"},
      {with(entry("a", "F32", "1", "4,0")), "a start and an end"},
      {with(entry("a", "U8", "3", "1,4")), "follows a gap"},
      {with(entry("a", "U8", "2", "0,2")), "2 bytes follow the last tensor"},
      {with(whole + "," + entry("b", "U8", "1", "3,4")), "tensor b: overlaps another"},
  };
  for (const auto& [bytes, cause] : cases) {
    const MappedFile file{nullptr, bytes};
    CHECK_THROWS_AS(Safetensors("t", file), InputError);
    CHECK_THROWS_WITH(Safetensors("t", file), Mentions("t: ") && Mentions(cause));
  }
}

}  // namespace
}  // namespace dlm
