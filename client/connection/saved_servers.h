// A user keeps links under names, each in a file of its own in the user's config folder:
//
//   ~/.config/teletensor/servers/NAME.toml      version = 1
//                                               link = "teletensor://…"
//
// No error from here quotes what it was given, which may be a part of a link.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "shared/net/link.h"

namespace teletensor::client {

// What a user means by a link or by a saved server's name. With neither it is the one in
// $TELETENSOR_SERVER, or else the only one that is saved.
net::Link find_link(std::optional<std::string_view> given);
// $TELETENSOR_SERVER, unless that is empty.
std::optional<std::string> server_variable();

// In lower case. Throws if the text can't be a name.
std::string parse_server_name(std::string_view text);
// In order.
std::vector<std::string> saved_names();
std::filesystem::path saved_path(const std::string& name);
// Throws, with the names that there are, if there is no such server.
net::Link saved_link(const std::string& name);
// Only the user can read the file.
void save_link(const std::string& name, const net::Link& link);
void forget_link(const std::string& name);

}  // namespace teletensor::client
