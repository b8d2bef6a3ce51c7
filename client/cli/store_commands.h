// These are the commands that a user runs on their store, from any machine. Ctrl-C ends one with an
// error, and `put` and `get` then go on where they were when they are run again.
#pragma once

#include <filesystem>

#include "client/store/store.h"
#include "shared/net/link.h"

namespace teletensor::client {

void print_store(const net::Link& link);
// An empty name or path is made from the other.
void put_in_store(const net::Link& link, const std::filesystem::path& path, std::string name);
void get_from_store(const net::Link& link, const std::string& name, std::filesystem::path path,
                    bool overwrites);
void remove_entries(const net::Link& link, const std::vector<std::string>& names);
// Prints the name of its entry.
void pull_model(const net::Link& link, const HubModel& model);

}  // namespace teletensor::client
