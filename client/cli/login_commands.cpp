#include "client/cli/login_commands.h"

#include <termios.h>
#include <unistd.h>

#include <iostream>

#include "client/connection/handshake.h"
#include "client/connection/saved_servers.h"
#include "shared/base/table.h"

namespace teletensor::client {
namespace {

// A terminal doesn't show it.
std::string ask_for_link() {
  termios before{};
  const bool is_terminal = tcgetattr(STDIN_FILENO, &before) == 0;
  if (is_terminal) {
    termios hidden = before;
    hidden.c_lflag = (hidden.c_lflag & ~tcflag_t{ECHO}) | ECHONL;
    tcsetattr(STDIN_FILENO, TCSANOW, &hidden);
    std::cerr << "Paste the link: " << std::flush;
  }
  std::string text;
  std::getline(std::cin, text, is_terminal ? '\n' : '\0');
  if (is_terminal) tcsetattr(STDIN_FILENO, TCSANOW, &before);
  return text;
}

// A server that is only out of reach, as without the VPN, may well be the right one.
void try_link(const net::Link& link) {
  try {
    own_sessions(link, "");
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnreachable)
      throw Error(error.kind(), error.what(), ". Nothing was saved");
    std::cerr << "teletensor: the link is untried: " << error.what() << '\n';
  }
}

}  // namespace

void log_in(const std::string& name, const std::optional<std::string>& link, bool replaces) {
  const std::string checked = parse_server_name(name);
  const net::Link parsed = net::Link::parse(link ? *link : ask_for_link());
  if (!replaces && std::ranges::count(saved_names(), checked) > 0 &&
      saved_link(checked) != parsed) {
    throw Error(ErrorKind::kValue, checked, " already has another link, to ",
                saved_link(checked).endpoint, "; pick another name, or replace it with --force");
  }
  try_link(parsed);
  save_link(checked, parsed);
  std::cout << checked << " is " << parsed.endpoint << ", and its link is in "
            << printable(saved_path(checked).native()) << '\n';
}

void log_out(const std::string& name) {
  const std::string checked = parse_server_name(name);
  forget_link(checked);
  std::cout << "forgot " << checked << "; its link works until the operator revokes it\n";
}

void print_saved_servers() {
  Table rows = {{"NAME", "SERVER"}};
  for (const std::string& name : saved_names()) {
    try {
      rows.push_back({name, concat(saved_link(name).endpoint)});
    } catch (const Error& error) {
      rows.push_back({name, error.what()});
    }
  }
  std::cout << (rows.size() > 1 ? format_table(rows)
                                : "no server is saved; `teletensor login NAME LINK` saves one\n");
}

}  // namespace teletensor::client
