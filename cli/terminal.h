#pragma once

#include <optional>
#include <string>
#include <string_view>

// Results go to stdout and everything else to stderr. Text from users and models stays text: control
// characters are shown as escapes, so they cannot drive the terminal.
namespace dlm {

// Spells out control characters, bidi controls and bytes that are not UTF-8. Tabs and line feeds stay.
std::string printable(std::string_view text);
// The same on one line: line feeds become "\n".
std::string one_line(std::string_view text);

void print_result(std::string_view text);
// Whole characters of a result that is still being written, with no line feed added.
void print_part(std::string_view text);
void print_notice(const std::string& line);
// A line that the next output replaces. Shown only on a terminal.
void print_status(const std::string& line);
bool status_is_shown();
// Reads a line from standard input, or nothing at its end.
std::optional<std::string> ask(const std::string& question);

struct TerminalSize {
  int columns, rows;
};
TerminalSize terminal_size();  // of stderr's

// From now on nothing is printed.
void mute_terminal();

}  // namespace dlm
