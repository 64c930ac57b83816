#pragma once

#include <map>

#include "data/readers/columns.h"
#include "data/readers/json.h"

namespace dlm {

// A turn as a record has it, such as {"role": "user", "content": "..."}.
struct StoredTurn {
  std::string list, place;  // "messages" and "messages.2."
  std::string role, text;
  bool has_content = false, calls_tool = false, has_no_weight = false;
  std::string column;  // the name by which it is chosen as a target, if it is
};

// Turns chats into rows. The options choose turns by their role, their list, or both, as in chosen.user.
class Chats {
 public:
  Chats(const TextStream& stream, Reading& reading);

  // Gives a row for each chosen answer, with the turns before it, or one row for a prompt. A record in which
  // no turn is chosen is given as it is.
  void divide(Flat record, const std::function<void(Flat)>& take);

 private:
  using Chat = std::vector<StoredTurn>;

  void check_places(const Chat& turns, int64_t line);
  std::optional<std::string> list_of(const Chat& turns, int64_t line,
                                     const std::function<bool(const StoredTurn&)>& is_chosen) const;
  Chat chosen_chat(const Flat& record, Chat turns, bool& has_source) const;
  bool is_learned(const StoredTurn& turn, int64_t line) const;
  std::string role_of(const StoredTurn& turn) const;

  const TextStream& stream_;
  Reading& reading_;
  bool are_prompts_, introduced_ = false;
  std::string source_;  // the column that holds the turns before an answer
  ChosenNames sources_, targets_;
  std::map<std::string, std::string> role_at_;  // of the turns that are chosen by their place
};

// The roles of a record's turns, and the names of their lists.
std::vector<std::string> roles_in(const Flat& record);

}  // namespace dlm
