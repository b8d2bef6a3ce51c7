// `teletensor cache` fills, lists and empties the users' caches. It works whether or not a server
// is running.
#pragma once

#include "server/supervisor/state_folder.h"

namespace teletensor::server {

// Each path is a safetensors file, or a folder to search for them.
// What can't be added is named and skipped. Returns whether nothing was.
bool add_to_cache(const StateFolder& state, const std::string& user,
                  const std::vector<std::filesystem::path>& paths);
void list_caches(const StateFolder& state);
// With no user, everyone's.
void clear_caches(const StateFolder& state, const std::optional<std::string>& user);

}  // namespace teletensor::server
