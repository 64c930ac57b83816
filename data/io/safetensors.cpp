#include "data/io/safetensors.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <future>
#include <numeric>

#include "data/io/json.h"
#include "data/tokenizer/model_folder.h"
#include "engine/error.h"
#include "engine/view.h"

namespace dlm {

// The format: the header's length in 8 bytes, the header as JSON, then the tensors' bytes with no gaps.

namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

using Json = nlohmann::json;
constexpr JsonLimits kHeaderLimits{.mebibytes = 64, .nesting = 3, .values = 4'000'000};
constexpr size_t kMostDimensions = 32;
constexpr const char* kMetadataKey = "__metadata__";
constexpr const char* kFormat = "1";

// 0 for the format's many other types. No caller reads those, so any length passes for them.
int64_t element_size(const std::string& dtype) {
  static const std::map<std::string, int64_t> sizes = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"U16", 2}, {"I16", 2}, {"F16", 2}, {"BF16", 2},
      {"U32", 4},  {"I32", 4}, {"F32", 4}, {"U64", 8}, {"I64", 8}, {"F64", 8}};
  const auto found = sizes.find(dtype);
  return found == sizes.end() ? 0 : found->second;
}

int64_t byte_count(const StoredTensor& tensor) {
  if (!tensor.bytes.empty()) return std::ssize(tensor.bytes);
  return std::accumulate(tensor.shape.begin(), tensor.shape.end(), element_size(tensor.dtype),
                         std::multiplies());
}

// What is wrong with a tensor's description, or nothing.
std::string fault_of(const StoredTensor& tensor) {
  int64_t bytes = element_size(tensor.dtype);
  if (tensor.shape.size() > kMostDimensions) return concat("more than ", kMostDimensions, " dimensions");
  for (const int64_t extent : tensor.shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) return "impossible shape";
  }
  if (element_size(tensor.dtype) == 0 || static_cast<size_t>(bytes) == tensor.bytes.size()) return "";
  return concat("its shape needs ", bytes, " bytes, but it has ", tensor.bytes.size());
}

std::vector<int64_t> read_sizes(const Json& entry, const char* key) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= uint64_t{INT64_MAX};
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_size)) {
    throw InputError(concat(key, " must be a list of sizes"));
  }
  return list->get<std::vector<int64_t>>();
}

StoredTensor read_tensor(const std::string& name, const Json& entry, std::span<const std::byte> body) {
  return read_at("tensor " + name.substr(0, 200), [&] {
    const auto dtype = entry.find("dtype");
    if (dtype == entry.end() || !dtype->is_string()) throw InputError("dtype must be a string");
    const std::vector<int64_t> range = read_sizes(entry, "data_offsets");
    if (range.size() != 2 || range[0] > range[1]) throw InputError("data_offsets must be a start and an end");
    if (static_cast<size_t>(range[1]) > body.size()) throw InputError("the file ends before it does");
    StoredTensor tensor{name, dtype->get<std::string>(), read_sizes(entry, "shape"),
                        body.subspan(range[0], range[1] - range[0])};
    if (const std::string fault = fault_of(tensor); !fault.empty()) throw InputError(fault);
    return tensor;
  });
}

Metadata read_metadata(const Json& entry) {
  if (entry.is_null()) return {};
  const auto is_string = [](const Json& value) { return value.is_string(); };
  if (!entry.is_object() || !std::all_of(entry.begin(), entry.end(), is_string)) {
    throw InputError(concat(kMetadataKey, " must map strings to strings"));
  }
  return entry.get<Metadata>();
}

std::string_view header_of(std::string_view file) {
  uint64_t length = 0;
  if (file.starts_with("version https://git-lfs"))
    throw InputError("this is a Git LFS pointer: fetch the file with git lfs pull");
  if (file.size() < sizeof length) throw InputError("too short to be a safetensors file");
  std::memcpy(&length, file.data(), sizeof length);
  file.remove_prefix(sizeof length);
  if (!file.starts_with('{')) throw InputError("not a safetensors file");
  if (length > file.size()) throw InputError("the file ends before its header does");
  return file.substr(0, length);
}

void sort_and_check_coverage(std::vector<StoredTensor>& tensors, std::span<const std::byte> body) {
  std::stable_sort(tensors.begin(), tensors.end(), [](const StoredTensor& a, const StoredTensor& b) {
    return std::pair(a.bytes.data(), a.bytes.size()) < std::pair(b.bytes.data(), b.bytes.size());
  });
  for (const StoredTensor& tensor : tensors) {
    if (tensor.bytes.data() != body.data()) {
      throw InputError(concat("tensor ", tensor.name.substr(0, 200), ": ",
                              tensor.bytes.data() < body.data() ? "overlaps another" : "follows a gap"));
    }
    body = body.subspan(tensor.bytes.size());
  }
  if (!body.empty()) throw InputError(concat(body.size(), " bytes follow the last tensor"));
}

uLong crc_of(const auto& bytes, uLong before = 0) {
  return crc32_z(before, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

// CRC-32 of the other metadata, then of each tensor's name and bytes in the order of their names. `own` has
// the CRC of each one's bytes.
std::string checksum(std::span<const StoredTensor> tensors, const std::vector<uLong>& own,
                     const Metadata& metadata) {
  uLong crc = 0;
  for (const auto& [key, value] : metadata) {
    if (key != "crc32") crc = crc_of(key + value, crc);
  }
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) -> const std::string& { return tensors[i].name; });
  for (const size_t i : order)
    crc = crc32_combine(crc_of(tensors[i].name, crc), own[i], byte_count(tensors[i]));
  return fmt::format("{:08x}", crc);
}

std::vector<StoredTensor> in_file_order(std::span<const StoredTensor> tensors) {
  std::vector<StoredTensor> ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const auto& tensor) { return element_size(tensor.dtype); });
  return ordered;
}

// All that comes before the tensors' bytes.
std::string start_of_file(std::span<const StoredTensor> ordered, const Metadata& metadata) {
  Json entries = Json::object();
  if (!metadata.empty()) entries[kMetadataKey] = metadata;
  int64_t offset = 0;
  for (const StoredTensor& tensor : ordered) {
    expect(tensor.name != kMetadataKey && !entries.contains(tensor.name), "safetensors: tensor ", tensor.name,
           ": the name is taken");
    Json& entry = entries[tensor.name];
    entry["dtype"] = tensor.dtype;
    entry["shape"] = tensor.shape;
    entry["data_offsets"] = {offset, offset + byte_count(tensor)};
    offset += byte_count(tensor);
  }
  std::string header = entries.dump(-1, ' ', false, Json::error_handler_t::replace);
  header.resize((header.size() + 7) / 8 * 8, ' ');
  parse_json_object(header, kHeaderLimits);  // never write what cannot be read back
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

std::span<const std::byte> whole_bytes(const StoredTensor& tensor) {
  expect(fault_of(tensor).empty(), "safetensors: tensor ", tensor.name, ": ", fault_of(tensor));
  return tensor.bytes;
}

}  // namespace

void write_safetensors(const std::string& path, std::span<const StoredTensor> tensors,
                       const Metadata& metadata) {
  const std::vector<StoredTensor> ordered = in_file_order(tensors);
  AtomicFile file(path);
  file.write(start_of_file(ordered, metadata));
  for (const StoredTensor& tensor : ordered) file.write(whole_bytes(tensor));
  file.commit();
}

std::string safetensors_bytes(std::span<const StoredTensor> tensors, const Metadata& metadata) {
  const std::vector<StoredTensor> ordered = in_file_order(tensors);
  std::string bytes = start_of_file(ordered, metadata);
  for (const StoredTensor& tensor : ordered)
    bytes.append(reinterpret_cast<const char*>(whole_bytes(tensor).data()), tensor.bytes.size());
  return bytes;
}

// A piece is summed while it is written. The header is written again at the end, with the sum in it.
void write_sealed_safetensors(const std::string& path, std::span<const StoredTensor> tensors,
                              Metadata metadata,
                              const std::function<void(size_t, const TakeValues&)>& values_of) {
  const std::vector<StoredTensor> ordered = in_file_order(tensors);
  metadata.emplace("dlm_format", kFormat);
  metadata["crc32"] = checksum({}, {}, {});
  AtomicFile file(path);
  file.write(start_of_file(ordered, metadata));
  std::vector<uLong> own(ordered.size());
  for (size_t i = 0; i < ordered.size(); ++i) {
    int64_t missing = byte_count(ordered[i]);
    const auto write = [&](std::span<const std::byte> piece) {
      constexpr size_t kWorthAThread = 1 << 19;  // bytes
      const auto when = piece.size() < kWorthAThread ? std::launch::deferred : std::launch::async;
      std::future<uLong> sum = std::async(when, [&] { return crc_of(piece, own[i]); });
      file.write(piece);
      own[i] = sum.get();
      missing -= std::ssize(piece);
    };
    if (values_of) {
      values_of(i, [&](std::span<const float> piece) { write(std::as_bytes(piece)); });
    } else {
      write(whole_bytes(ordered[i]));
    }
    expect(missing == 0, "safetensors: tensor ", ordered[i].name, " does not have the size of its shape");
  }
  metadata["crc32"] = checksum(ordered, own, metadata);
  file.rewind();
  file.write(start_of_file(ordered, metadata));
  file.commit();
}

Safetensors::Safetensors(const std::string& path) : Safetensors(path, map_file(path)) {
  is_own_mapping_ = true;
}

Safetensors::Safetensors(std::string path, const MappedFile& file)
    : path_(std::move(path)), mapping_(file.owner) {
  read_at(path_, [&] {
    const std::string_view header = header_of(file.bytes);
    const auto body = std::as_bytes(std::span(file.bytes)).subspan(sizeof(uint64_t) + header.size());
    const Json entries = read_at("header", [&] { return parse_json_object(header, kHeaderLimits); });
    for (const auto& [name, entry] : entries.get_ref<const Json::object_t&>()) {
      if (name == kMetadataKey) {
        metadata_ = read_metadata(entry);
      } else {
        tensors_.push_back(read_tensor(name, entry, body));
      }
    }
    sort_and_check_coverage(tensors_, body);
  });
}

void Safetensors::check_seal() const {
  if (const auto format = metadata_.find("dlm_format");
      format != metadata_.end() && format->second != kFormat)
    throw InputError(concat(path_, ": written in format ", format->second, ", which needs a newer dlm"));
  if (!metadata_.contains("crc32")) return;
  std::vector<uLong> own(tensors_.size());
#pragma omp parallel for schedule(dynamic)
  for (size_t i = 0; i < own.size(); ++i) {
    own[i] = crc_of(tensors_[i].bytes);
    release(tensors_[i]);
  }
  if (metadata_.at("crc32") != checksum(tensors_, own, metadata_))
    throw InputError(path_ + ": damaged: its checksum does not match its contents");
}

void Safetensors::release(const StoredTensor& tensor) const {
  if (!is_own_mapping_) return;
  const size_t before = reinterpret_cast<uintptr_t>(tensor.bytes.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<std::byte*>(tensor.bytes.data() - before), before + tensor.bytes.size(), MADV_DONTNEED);
}

const StoredTensor& Safetensors::at(const std::string& name) const {
  for (const StoredTensor& tensor : tensors_) {
    if (tensor.name == name) return tensor;
  }
  throw InputError(concat(path_, ": has no tensor ", name));
}

namespace {

constexpr const char* kWholeFile = "model.safetensors";

// The factor makes up for the exponents' biases, and turns a subnormal into a normal number.
float from_f16(uint32_t half) {
  const float size =
      (half & 0x7c00) == 0x7c00 ? INFINITY : std::bit_cast<float>((half & 0x7fff) << 13) * 0x1p112f;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(size) | half >> 15 << 31);
}

template <auto kWiden>
void widen(const std::byte* halves, std::span<float> values) {
#pragma omp simd
  for (size_t i = 0; i < values.size(); ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, halves + i * sizeof bits, sizeof bits);
    values[i] = kWiden(bits);
  }
}

}  // namespace

void read_numbers(const StoredTensor& tensor, int64_t first, int64_t end, const std::string& path,
                  const TakeValues& take) {
  const auto is_sound = [](float x) { return std::abs(x) <= 1e9f; };  // so that sums of squares stay finite
  const auto refuse = [&](const std::string& cause) {
    return InputError(concat(path, ": tensor ", tensor.name.substr(0, 200), ": ", cause));
  };
  const std::string& type = tensor.dtype;
  if (type != "F32" && type != "BF16" && type != "F16") throw refuse(type + " is not F32, F16 or BF16");
  std::vector<float> piece;
  for (; first < end; first += kPieceValues) {
    piece.resize(std::min(kPieceValues, end - first));
    const std::byte* stored = &tensor.bytes[first * element_size(type)];
    if (type == "F32") std::memcpy(piece.data(), stored, piece.size() * sizeof(float));
    if (type != "F32") (type == "BF16" ? widen<from_bf16> : widen<from_f16>)(stored, piece);
    int faults = 0;
#pragma omp simd reduction(+ : faults)
    for (size_t i = 0; i < piece.size(); ++i) faults += is_sound(piece[i]) ? 0 : 1;
    if (faults > 0) {
      throw refuse(concat(
          "row ", (first + (std::ranges::find_if_not(piece, is_sound) - piece.begin())) / tensor.shape.back(),
          " holds a number that is too large or not finite"));
    }
    take(piece);
  }
}

nlohmann::json read_model_json(const std::string& path) {
  return read_json_object(path, {.mebibytes = 64, .nesting = 8, .values = 4'000'000});
}

ModelWeights::ModelWeights(std::string model) : model_(std::move(model)) {
  constexpr const char* kIndex = "model.safetensors.index.json";
  const bool has_index = tokenizer::is_at_hand(model_, kIndex) && !tokenizer::is_at_hand(model_, kWholeFile);
  try {
    path_ = find(has_index ? kIndex : kWholeFile);
  } catch (const InputError& unsharded) {
    try {
      path_ = find(kIndex);
    } catch (const InputError&) {
      throw InputError(concat(unsharded.what(),
                              "; a pytorch_model.bin is not read, since it can run code: load it "
                              "with transformers and call save_pretrained"));
    }
  }
  if (!path_.ends_with(kIndex)) {
    for (const StoredTensor& tensor : open(path_).tensors()) add(kWholeFile, tensor.name);
    return;
  }
  const nlohmann::json parts = read_model_json(path_)["weight_map"];
  for (const auto& part : parts.items())
    add(part.value().is_string() ? part.value().get<std::string>() : "", part.key());
}

void ModelWeights::add(const std::string& file, const std::string& name) {
  constexpr std::string_view kCompiled = "_orig_mod.";
  std::string plain = name;
  if (const size_t place = name.find(kCompiled); place != std::string::npos)
    plain.erase(place, kCompiled.size());
  places_[plain] = {file, name};
}

void ModelWeights::rename(const std::string& name, const std::string& to) {
  places_[to] = places_.extract(name).mapped();
}

std::vector<std::string> ModelWeights::names() const {
  std::vector<std::string> names;
  names.reserve(places_.size());
  for (const auto& [name, place] : places_) names.push_back(name);
  return names;
}

std::string ModelWeights::path_of(const std::string& name) const {
  if (!has(name)) throw InputError(concat(path_, ": has no tensor ", name));
  if (!tokenizer::is_name_part(places_.at(name).file))
    throw InputError(concat(path_, ": ", name.substr(0, 200), " must map to a file beside it"));
  return find(places_.at(name).file);
}

const StoredTensor& ModelWeights::at(const std::string& name) const {
  const Safetensors& file = open(path_of(name));
  return file.at(places_.at(name).name);
}

std::string ModelWeights::find(const std::string& file) const {
  const std::string path = tokenizer::locate(model_, file);
  if (!is_file(path)) throw InputError(concat(model_, ": has no ", file));
  return path;
}

const Safetensors& ModelWeights::open(const std::string& path) const {
  return files_.try_emplace(path, path).first->second;
}

}  // namespace dlm
