#pragma once

#include "data/embeddings/table.h"
#include "data/records.h"

// Tables on disk: our own, a Hugging Face model's, and word vectors as text.
namespace dlm {

// The table's name in a run's folder, and in one that dlm embed wrote.
constexpr const char* kTableFile = "embeddings.safetensors";

// Replaces `path` atomically. The file holds a format version and a checksum.
void save_table(const std::string& path, const EmbeddingTable& table);
EmbeddingTable load_table(const std::string& path, const Tokenizer& tokenizer);

struct Embeddings {
  Tokenizer tokenizer;
  EmbeddingTable table;
};

// `name` is a folder that holds kTableFile, a model's folder or name, or a GloVe text file.
Embeddings read_embeddings(const std::string& name, const Notice& notice);

}  // namespace dlm
