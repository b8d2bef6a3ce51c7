// The commands that an operator runs beside a server, or before its first start. Results go to
// standard output and remarks to standard error.
#pragma once

#include <optional>

#include "server/supervisor/state_folder.h"

namespace teletensor::server {

// `address` overrides the one that the server advertises; its port may be 0 to keep the server's.
void invite(const StateFolder& state, const std::string& name,
            std::optional<std::uint64_t> memory_limit_bytes,
            const std::optional<net::Endpoint>& address);

void revoke(const StateFolder& state, const std::string& name);

// Returns whether a server is running.
bool print_status(const StateFolder& state, bool as_json);

}  // namespace teletensor::server
