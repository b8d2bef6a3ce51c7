// The build puts these in the server: the Python of its helpers, and what it was built with.
#pragma once

#include <string_view>
#include <vector>

namespace teletensor::server {

struct HelperFile {
  std::string_view name;
  std::string_view text;
};

// The package shared/compilation.
std::vector<HelperFile> helper_files();
// server/store/pulling.py.
std::string_view pulling_script();

// Either may be empty.
std::string_view built_for_torch();
std::string_view built_with_python();

}  // namespace teletensor::server
