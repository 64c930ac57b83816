#pragma once

#include <string>

// As in the `tokenizers` package, whichever Unicode version the system has.
namespace dlm::tokenizer {

void decompose(std::u32string& text);  // NFD
void compose(std::u32string& text);    // NFC
void lower_case(std::u32string& text);

}  // namespace dlm::tokenizer
