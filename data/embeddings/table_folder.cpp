#include "data/embeddings/table_folder.h"

#include <filesystem>

#include "data/files.h"
#include "data/tokenised.h"
#include "engine/error.h"

namespace dlm {

namespace fs = std::filesystem;

Embeddings make_embeddings(const DataOptions& data, const EmbeddingOptions& options, uint64_t seed,
                           const Notice& notice) {
  std::optional<Embeddings> named = named_table(data, options, notice);
  const std::optional<Tokenizer> tokenizer = named ? std::optional(named->tokenizer) : std::nullopt;
  if (named && data.files.empty())
    return {named->tokenizer, prepare_table(*std::move(named), nullptr, options, seed)};
  const Dataset dataset = load_dataset(data, tokenizer, notice);
  expect_known(*dataset.train, dataset.tokenizer, nullptr, data.files[0]);
  return {dataset.tokenizer, table_for(dataset, std::move(named), options, kLearnedWidth, seed)};
}

// The table is written last, so a folder that was left half done holds at most a tokenizer beside a partial
// table.
void expect_room_for_table(const std::string& path) {
  const fs::path folder(path);
  if (!is_present(folder)) return;
  const bool is_half_done = is_present(folder / concat(kTableFile, ".partial"));
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (!is_half_done || !(name.starts_with("tokenizer.json") || name == concat(kTableFile, ".partial")))
      throw InputError(path + ": not empty; a table needs a new or empty folder");
  }
  if (error) throw InputError(concat(path, ": cannot hold a table: ", error.message()));
}

void write_table_folder(const std::string& path, const Embeddings& embeddings) {
  const fs::path folder(path);
  make_folder(path);
  expect_room_for_table(path);
  const AtomicFile claim(folder / kTableFile);
  write_file(folder / "tokenizer.json", embeddings.tokenizer.json());
  save_table(folder / kTableFile, embeddings.table);
}

}  // namespace dlm
