#include "data/readers/chats.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <utility>

#include "engine/error.h"

namespace dlm {
namespace {

// The start of a leaf's name up to its first number, such as "messages.2."; empty if it has none.
std::string_view place_of(std::string_view name) {
  for (size_t start = 0, dot = 0; (dot = name.find('.', start)) != std::string_view::npos; start = dot + 1) {
    if (dot > start && name.find_first_not_of("0123456789", start) == dot) return name.substr(0, dot + 1);
  }
  return {};
}

void add_line(std::string& text, const std::string& more) {
  if (!trimmed(more).empty()) text += concat(text.empty() ? "" : "\n", more);
}

// OpenAI's `role` and `content`, which may be a list of parts, or ShareGPT's `from` and `value`.
std::vector<StoredTurn> turns_of(const Flat& record) {
  std::vector<StoredTurn> turns;
  for (const auto& [name, text] : record.values) {
    const std::string_view place = place_of(name), field = std::string_view(name).substr(place.size());
    if (place.empty()) continue;
    if (turns.empty() || turns.back().place != place) {
      const size_t dot = name.rfind('.', place.size() - 2);
      turns.push_back({name.substr(0, dot == std::string::npos ? 0 : dot), std::string(place)});
    }
    StoredTurn& turn = turns.back();
    const std::string_view of_part =
        field.starts_with("content.") ? field.substr(place_of(field).size()) : "";
    const bool is_text = field == "content" || field == "value" || of_part == "text";
    const bool is_call = field.starts_with("tool_calls") || field.starts_with("function_call");
    if (field == "role" || field == "from") turn.role = trimmed(text);
    if (is_text) add_line(turn.text, text);
    turn.calls_tool |= (is_call && !text.empty()) || (of_part == "type" && text == "tool_use");
    turn.has_content |= is_text || turn.calls_tool;
    turn.has_no_weight |= field == "weight" && (text == "0" || text == "0.0");
  }
  std::erase_if(turns, [](const StoredTurn& turn) { return turn.role.empty() || !turn.has_content; });
  return turns;
}

// The role of a Turn that data sets mean by this name, if they have it.
std::string usual_role(const std::string& name) {
  static const std::map<std::string, std::string> roles = {
      {"system", "system"},       {"developer", "system"}, {"user", "user"},
      {"human", "user"},          {"gpt", "assistant"},    {"model", "assistant"},
      {"assistant", "assistant"}, {"tool", "tool"},        {"function", "tool"},
      {"ipython", "tool"},        {"observation", "tool"}, {"functioncall", "assistant"}};
  const auto found = roles.find(fold_name(name));
  return found == roles.end() ? "" : found->second;
}

// The source is a row's first value. Templates have no place for two answers in a row, so those are joined.
void add_to_source(Flat& row, const std::string& role, const std::string& text) {
  const bool goes_on = role == "assistant" && !row.turns.empty() && row.turns.back().role == role;
  add_line((goes_on ? row.turns.back() : row.turns.emplace_back(Turn{role, ""})).text, text);
  add_line(row.values.front().text, text);
}

std::string source_of(const Reading& reading) {
  const ReadOptions& options = reading.options();
  if (options.are_prompts) return options.targets.empty() ? "text" : options.targets.front();
  return options.source;
}

}  // namespace

std::vector<std::string> roles_in(const Flat& record) {
  std::set<std::string> names;
  for (const StoredTurn& turn : turns_of(record)) names.insert({turn.role, turn.list});
  names.erase("");
  return {names.begin(), names.end()};
}

Chats::Chats(const TextStream& stream, Reading& reading)
    : stream_(stream),
      reading_(reading),
      are_prompts_(reading.options().are_prompts),
      source_(source_of(reading)),
      sources_({.source = source_}),
      targets_(are_prompts_ ? ReadOptions() : ReadOptions{.targets = reading.options().targets}) {}

void Chats::divide(Flat record, const std::function<void(Flat)>& take) {
  const Chat turns = turns_of(record);
  if (turns.empty()) return take(std::move(record));
  if (!are_prompts_ && !std::exchange(introduced_, true)) {
    reading_.guess(stream_.name(),
                   fmt::format("these are chats, whose roles and lists are columns too: {:.200}",
                               fmt::to_string(fmt::join(roles_in(record), ", "))));
  }
  check_places(turns, record.line);
  bool has_source = false;
  Chat chat = chosen_chat(record, turns, has_source);
  if (chat.empty()) return take(std::move(record));

  Flat shared{{}, true, record.line};  // what every row starts from
  if (has_source) shared.values.push_back({source_, ""});
  std::ranges::copy_if(record.values, std::back_inserter(shared.values),
                       [&](const Flat::Value& value) { return targets_.has(value.name); });
  Flat row = shared;
  for (const StoredTurn& turn : chat) {
    if (is_learned(turn, record.line)) row.values.push_back({turn.column, turn.text});
    // Without a source, a row holds the chosen turns of one exchange.
    const std::string role = has_source ? role_of(turn) : usual_role(turn.role);
    if (row.values.size() > shared.values.size() &&
        ((role != "user" && role != "system") || &turn == &chat.back())) {
      take(row);
      row.values.resize(shared.values.size());
    }
    if (has_source) add_to_source(row, role, turn.text);
  }
  if (std::ranges::all_of(chat, &std::string::empty, &StoredTurn::column)) take(std::move(row));
}

// The one list that holds chosen turns, if any does.
std::optional<std::string> Chats::list_of(const Chat& turns, int64_t line,
                                          const std::function<bool(const StoredTurn&)>& is_chosen) const {
  std::optional<std::string> list;
  for (const StoredTurn& turn : turns) {
    if (!is_chosen(turn)) continue;
    if (list.value_or(turn.list) != turn.list)
      stream_.fail(line, concat("the record holds two chats; choose one, as with ", *list, ".", turn.role));
    list = turn.list;
  }
  return list;
}

// The keys that are chosen as the source, as turns; then the source's list; then the answers' list if that is
// another, as with trl's prompt and completion. Empty if no turn is chosen.
Chats::Chat Chats::chosen_chat(const Flat& record, Chat turns, bool& has_source) const {
  Chat chat;
  std::set<std::string> keys;  // each hides a role or a list of its name
  for (const auto& [name, text] : record.values) {
    if (sources_.has(name) || targets_.has(name)) keys.insert(fold_name(name));
    if (sources_.has(name) && !trimmed(text).empty()) chat.push_back({.role = name, .text = text});
  }
  const auto name_in = [&](const ChosenNames& names, const StoredTurn& turn, bool may_be_list) {
    for (const std::string& name :
         {turn.role, concat(turn.list, ".", turn.role), may_be_list ? turn.list : ""}) {
      if (!name.empty() && names.has(name) && !keys.contains(fold_name(name))) return name;
    }
    return std::string();
  };
  for (StoredTurn& turn : turns) turn.column = name_in(targets_, turn, usual_role(turn.role) == "assistant");
  auto asking = list_of(turns, record.line,
                        [&](const StoredTurn& turn) { return !name_in(sources_, turn, true).empty(); });
  if (!asking && are_prompts_ && chat.empty())
    asking =
        list_of(turns, record.line, [](const StoredTurn& turn) { return usual_role(turn.role) == "user"; });
  const auto answering = list_of(turns, record.line, [&](const StoredTurn& turn) {
    return !turn.column.empty() && turn.list != asking;
  });
  if (!asking && !answering) return {};
  has_source = asking || !chat.empty();
  for (const StoredTurn& turn : turns) {
    if (turn.list == asking) chat.push_back(turn);
    if (turn.list == asking && answering) chat.back().column.clear();
  }
  while ((are_prompts_ || answering) && chat.size() > 1 && role_of(chat.back()) == "assistant")
    chat.pop_back();
  bool has_begun = !has_source;  // a source stands for whatever comes before the first answer of another list
  for (const StoredTurn& turn : turns) {
    if (turn.list != answering) continue;
    has_begun |= !turn.column.empty();
    if (has_begun) chat.push_back(turn);
  }
  return chat;
}

// A call is not kept, and the words before it are no whole answer.
bool Chats::is_learned(const StoredTurn& turn, int64_t line) const {
  if (turn.column.empty()) return false;
  if (!turn.has_no_weight && !turn.calls_tool) return true;
  reading_.count(stream_.name(), line,
                 concat("turns not learned, since they ", turn.calls_tool ? "call a tool" : "have weight 0"));
  return false;
}

// The model plays whichever role is chosen as the target.
std::string Chats::role_of(const StoredTurn& turn) const {
  if (!turn.column.empty() || targets_.has(turn.role)) return "assistant";
  const std::string role = usual_role(turn.role);
  return role.empty() || (role == "assistant" && sources_.has(turn.role)) ? "user" : role;
}

void Chats::check_places(const Chat& turns, int64_t line) {
  for (const StoredTurn& turn : turns) {
    const std::string key = turn.place.substr(0, turn.place.size() - 1);
    if (!sources_.reaches(key) && !targets_.reaches(key)) continue;
    const std::string& before = role_at_.try_emplace(turn.place, turn.role).first->second;
    if (before == turn.role || usual_role(before).empty() || usual_role(turn.role).empty()) continue;
    stream_.fail(line, concat(turn.place, "role is \"", turn.role, "\" here and \"", before,
                              "\" above; choose turns by role, as with --source user --target assistant"));
  }
}

}  // namespace dlm
