#pragma once

#include <map>

#include "data/readers/columns.h"
#include "data/readers/json.h"

namespace dlm {

// Makes columns of the roles in a list of turns, such as [{"role": "user", "content": "..."}, ...].
class Chats {
 public:
  Chats(const TextStream& stream, Reading& reading);

  // Gives a row for each exchange if a role is chosen, and otherwise the record as it is.
  void divide(Flat record, const std::function<void(Flat)>& take);

 private:
  void check_place(const std::string& place, const std::string& role, int64_t line);

  const TextStream& stream_;
  Reading& reading_;
  ChosenNames chosen_, sources_;
  bool introduced_ = false;
  std::map<std::string, std::string> role_at_;  // of the turns that are chosen by their place
};

std::vector<std::string> roles_in(const Flat& record);

}  // namespace dlm
