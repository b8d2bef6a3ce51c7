// These are the commands that a user runs on a link, from any machine. Results go to standard
// output.
#pragma once

#include <optional>

#include "shared/net/link.h"

namespace teletensor::client {

// Checks each step from the name to the bandwidth, up to the first that fails. Returns whether all
// have passed. The server is as for `find_link`.
bool check_link(std::optional<std::string_view> server);

void bench_link(const net::Link& link);

// `end` is a session's id or its start, or "all", or empty.
void print_sessions(const net::Link& link, const std::string& end);

}  // namespace teletensor::client
