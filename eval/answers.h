#pragma once

#include "data/corpus/dataset.h"

namespace dlm {

// The pairs of `options.files`, as a model of plain text meets them: each target continues its source, after
// a space if neither has one there. Only the target is scored, with no end token, since the text may go on.
// A chat model meets them in its template. Throws if one does not fit.
Split load_answers(const DataOptions& options, const Tokenizer& tokenizer, const Notice& notice);

}  // namespace dlm
