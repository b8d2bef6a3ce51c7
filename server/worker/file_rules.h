// These rules say which files a worker may open, and Landlock enforces them.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "shared/backends/plugin.h"

namespace teletensor::server {

struct SandboxPaths {
  std::vector<std::filesystem::path> secrets;  // Nothing under these can be read.
  std::filesystem::path own_folder;            // It may be under one of them, or be empty for none.
  // For a compiler, which may run the programs in these folders and the system's.
  std::vector<std::filesystem::path> programs;
};

// From now on this process may read only the system's libraries, the folders of those that it has
// loaded, and what the kernel says of the machine, less the secrets. It may write only to what
// its plugin needs, and to its own folder. Landlock also keeps it out of other processes' memory.
// Throws why it can't.
void restrict_files(const SandboxNeeds& needs, const SandboxPaths& paths);

// A folder that other accounts may not enter, with libraries of this process below it.
std::optional<std::filesystem::path> folder_that_hides_libraries();

}  // namespace teletensor::server
