#pragma once

#include "data/embeddings/prepare.h"

// A table that is made apart from any run, and the folder that holds it with its tokenizer.
namespace dlm {

constexpr int kLearnedWidth = 128;

// The table that `options` names, or else one that is learned from the data.
Embeddings make_embeddings(const DataOptions& data, const EmbeddingOptions& options, uint64_t seed,
                           const Notice& notice);

// Throws unless the folder is absent, empty, or holds only what a killed `write_table_folder` left.
void expect_room_for_table(const std::string& path);
void write_table_folder(const std::string& path, const Embeddings& embeddings);

}  // namespace dlm
