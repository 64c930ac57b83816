#pragma once

#include <functional>
#include <initializer_list>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "data/records.h"

// Files of flat JSON objects, one a line, as dlm writes them.
namespace dlm {

// Hands over each whole line of a log that `append_lines` wrote, parsed and as text. An absent file has none.
// A torn line costs only itself. An InputError from `take` is given the line's place.
void read_json_log(const std::string& path, const Notice& notice,
                   const std::function<void(const nlohmann::json& line, std::string_view text)>& take);

// For a FileKind: whether every line is an object with all the keys `needed`, and no others but `optional`.
bool lines_have_keys(std::string_view bytes, std::initializer_list<std::string_view> needed,
                     std::initializer_list<std::string_view> optional = {});

}  // namespace dlm
