// The build puts these in the server: the package shared/compilation, and what it was built with.
#pragma once

#include <string_view>
#include <vector>

namespace teletensor::server {

struct HelperFile {
  std::string_view name;
  std::string_view text;
};

std::vector<HelperFile> helper_files();

// Either may be empty.
std::string_view built_for_torch();
std::string_view built_with_python();

}  // namespace teletensor::server
