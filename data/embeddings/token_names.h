#pragma once

#include "data/embeddings/files.h"

// Between a table's rows and the words that a reader knows them by.
namespace dlm {

// Its text, or a name in angle brackets if it has none.
std::string token_name(Token token, const Tokenizer& tokenizer);

// The row that spells `word`, preferably after a space, as a byte-level tokenizer has it within a sentence.
int64_t row_of(const std::string& word, const Embeddings& embeddings);

}  // namespace dlm
