#pragma once

#include "data/corpus/tokenised.h"

namespace dlm {

// What a run read, in its own folder: its training shards, its held-out shards and pairs, and rows.json,
// which is written last. So neither a user's file nor a reader has any say in what the run does later.
class KeptRows {
 public:
  explicit KeptRows(std::string folder);

  bool exist() const { return exist_; }
  bool have_training() const { return manifest_.has_training; }
  const Cuts& cuts() const { return manifest_.cuts; }  // of the training split

  HeldOut held_out() const;
  // `options` names the shard folder, if the run was given one. Throws unless the rows are the run's.
  Tokenised all(const DataOptions& options, const Tokenizer& tokenizer) const;

  // A shard folder's shards are not copied.
  void write(const Tokenised& data, const Dataset& rows, bool with_training);
  void drop_training();
  static int64_t bytes_for(const Tokenised& data);

 private:
  struct Manifest {
    bool has_training = false, names_shards = false;
    int64_t train_shards = 0, valid_shards = 0;
    std::string fingerprint;
    uint64_t valid_hash = 0, valid_seal = 0;  // of its text, and of its files
    Cuts cuts;
  };

  std::string path(const char* name) const { return folder_ + "/" + name; }
  std::string shard_path(const char* stem, int64_t number) const;
  std::vector<Shard> shards(const char* stem, int64_t count) const;
  uint64_t seal_of(std::span<const Shard> valid) const;
  void write_manifest() const;

  std::string folder_;
  bool exist_;
  Manifest manifest_;
};

}  // namespace dlm
