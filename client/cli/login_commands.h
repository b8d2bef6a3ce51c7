// These are the commands that keep links under names. None prints a token.
#pragma once

#include <optional>
#include <string>

namespace teletensor::client {

// With no link it reads one from standard input, which keeps it out of the shell's history. A name
// that has another link already keeps that, unless it is to be replaced.
void log_in(const std::string& name, const std::optional<std::string>& link, bool replaces);
void log_out(const std::string& name);
void print_saved_servers();

}  // namespace teletensor::client
