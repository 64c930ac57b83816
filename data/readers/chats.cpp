#include "data/readers/chats.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>
#include <utility>

#include "engine/error.h"

namespace dlm {
namespace {

struct Turn {
  std::string list, place;  // "messages." and "messages.2."
  std::string role, text;
};

// The start of a leaf's name up to its first number, such as "messages.2."; empty if it has none.
std::string_view place_of(std::string_view name) {
  for (size_t start = 0, dot = 0; (dot = name.find('.', start)) != std::string_view::npos; start = dot + 1) {
    if (dot > start && name.find_first_not_of("0123456789", start) == dot) return name.substr(0, dot + 1);
  }
  return {};
}

// OpenAI's `role` and `content`, which may be a list of parts, or ShareGPT's `from` and `value`.
std::vector<Turn> turns_of(const Flat& record) {
  std::vector<Turn> turns;
  for (const auto& [name, raw] : record.values) {
    const std::string_view place = place_of(name), field = std::string_view(name).substr(place.size());
    if (place.empty()) continue;
    if (turns.empty() || turns.back().place != place)
      turns.push_back({name.substr(0, name.rfind('.', place.size() - 2) + 1), std::string(place)});
    Turn& turn = turns.back();
    const std::string_view text = trimmed(raw);
    if (field == "role" || field == "from") turn.role = text;
    if (field == "content" || field == "value" || (field.starts_with("content.") && field.ends_with(".text")))
      turn.text += concat(turn.text.empty() || text.empty() ? "" : "\n", text);
  }
  std::erase_if(turns, [](const Turn& turn) { return turn.role.empty() || turn.text.empty(); });
  return turns;
}

bool is_usual_role(const std::string& role) {
  return std::set<std::string>{"system", "developer", "user", "assistant", "tool", "human", "gpt"}.contains(
      role);
}

}  // namespace

std::vector<std::string> roles_in(const Flat& record) {
  std::set<std::string> roles;
  for (const Turn& turn : turns_of(record)) roles.insert(turn.role);
  return {roles.begin(), roles.end()};
}

Chats::Chats(const TextStream& stream, Reading& reading)
    : stream_(stream),
      reading_(reading),
      chosen_(reading.options()),
      sources_({.source = reading.options().source}) {}

void Chats::divide(Flat record, const std::function<void(Flat)>& take) {
  const std::vector<Turn> turns = turns_of(record);
  if (turns.empty()) return take(std::move(record));
  if (!std::exchange(introduced_, true)) {
    const std::string roles = fmt::format("{}", fmt::join(roles_in(record), ", "));
    reading_.guess(stream_.name(),
                   concat("these are chats, whose roles are columns too: ", roles.substr(0, 200)));
  }
  Flat shared{{}, true, record.line};  // what every row holds: the system's turns, and other chosen keys
  std::set<std::string> keys;
  for (const Flat::Value& value : record.values) {
    if (!chosen_.has(value.name)) continue;
    shared.values.push_back(value);
    keys.insert(fold_name(value.name));
  }
  std::vector<std::map<std::string, std::string>> exchanges(1);
  const Turn* previous = nullptr;
  std::optional<std::string> list;
  bool answered = false;
  for (const Turn& turn : turns) {
    const bool continues = previous && previous->role == turn.role;
    previous = &turn;
    if (chosen_.reaches(turn.place.substr(0, turn.place.size() - 1)))
      check_place(turn.place, turn.role, record.line);
    const std::string column = chosen_.has(turn.role) ? turn.role : turn.list + turn.role;
    if (!chosen_.has(column) || keys.contains(fold_name(column))) continue;
    if (list.value_or(turn.list) != turn.list) {
      stream_.fail(record.line, concat("the record holds two chats; choose one, as with ", *list, turn.role));
    }
    list = turn.list;
    if (turn.role == "system" && sources_.has(column)) {  // it holds for the whole chat
      shared.values.push_back({column, turn.text});
      continue;
    }
    const bool is_source = sources_.has(column);
    if (!continues && (exchanges.back().contains(column) || (is_source && answered))) {
      exchanges.emplace_back();
      answered = false;
    }
    answered |= !is_source;
    std::string& text = exchanges.back()[column];
    text += concat(text.empty() ? "" : "\n", turn.text);
  }
  if (!list) return take(std::move(record));
  for (const auto& exchange : exchanges) {
    Flat row = shared;
    for (const auto& [column, text] : exchange) row.values.push_back({column, text});
    take(std::move(row));
  }
}

void Chats::check_place(const std::string& place, const std::string& role, int64_t line) {
  const std::string& before = role_at_.try_emplace(place, role).first->second;
  if (before == role || !is_usual_role(before) || !is_usual_role(role)) return;
  stream_.fail(line, concat(place, "role is \"", role, "\" here and \"", before,
                            "\" above; choose turns by role, as with --source user --target assistant"));
}

}  // namespace dlm
