#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <vector>

#include "data/io/files.h"
#include "engine/memory/transfer.h"

namespace dlm {

struct StoredTensor {
  std::string name;
  std::string dtype;  // the format's spelling: "F32", "BF16", "I32", ...
  std::vector<int64_t> shape;
  std::span<const std::byte> bytes;
};

using Metadata = std::map<std::string, std::string>;
// Replaces `path` atomically. Equal arguments give equal bytes. Tensors are stored in the order given, except
// that wider types come first, which aligns each to its element size.
void write_safetensors(const std::string& path, std::span<const StoredTensor> tensors,
                       const Metadata& metadata = {});
// What that file would hold.
std::string safetensors_bytes(std::span<const StoredTensor> tensors, const Metadata& metadata);
// A file with our format's version and a checksum in the metadata. With `values_of`, the tensors are F32
// and have no bytes: it hands over the values of the one at each place in the list.
void write_sealed_safetensors(const std::string& path, std::span<const StoredTensor> tensors,
                              Metadata metadata = {},
                              const std::function<void(size_t, const TakeValues&)>& values_of = {});

// A validated, memory-mapped file. Its tensors' bytes live as long as it does.
class Safetensors {
 public:
  explicit Safetensors(const std::string& path);
  // A file that is already in memory. `path` names it in error messages.
  Safetensors(std::string path, const MappedFile& file);

  // In the order of their bytes in the file.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }
  const Metadata& metadata() const { return metadata_; }
  const StoredTensor& at(const std::string& name) const;
  // Throws if the version is newer or the checksum is wrong. Another program's file has neither, and passes.
  void check_seal() const;
  // Stops counting a tensor's pages as this program's memory. They come back if it is read again.
  void release(const StoredTensor& tensor) const;

 private:
  std::string path_;
  std::shared_ptr<const void> mapping_;
  bool is_own_mapping_ = false;
  std::vector<StoredTensor> tensors_;
  Metadata metadata_;
};

// Numbers of an F32, F16 or BF16 tensor, from the `first` up to the `end`. Throws if one is not finite.
void read_numbers(const StoredTensor& tensor, int64_t first, int64_t end, const std::string& path,
                  const TakeValues& take);
inline TakeValues appending_to(std::vector<float>& values) {
  return [&values](std::span<const float> piece) { values.insert(values.end(), piece.begin(), piece.end()); };
}

// A JSON file of a model's folder.
nlohmann::json read_model_json(const std::string& path);

// The weights of a Hugging Face model, in one safetensors file or in shards. `model` is its folder or its
// name. A shard is fetched when it is first needed.
class ModelWeights {
 public:
  explicit ModelWeights(std::string model);

  const std::string& path() const { return path_; }  // of the one file, or of the shards' index
  // Without the "_orig_mod." that torch.compile puts into them.
  std::vector<std::string> names() const;
  bool has(const std::string& name) const { return places_.contains(name); }
  void rename(const std::string& name, const std::string& to);
  std::string path_of(const std::string& name) const;
  const StoredTensor& at(const std::string& name) const;

 private:
  void add(const std::string& file, const std::string& name);
  std::string find(const std::string& file) const;
  const Safetensors& open(const std::string& path) const;

  struct Place {
    std::string file, name;
  };

  std::string model_, path_;
  std::map<std::string, Place> places_;
  mutable std::map<std::string, Safetensors> files_;  // by path
};

}  // namespace dlm
