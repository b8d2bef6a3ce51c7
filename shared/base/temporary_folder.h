#pragma once

#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "shared/base/error.h"

namespace teletensor {

// A new folder that only this account can enter. It goes with the object.
class TemporaryFolder {
 public:
  // The purpose is one word, for the folder's name and for messages.
  TemporaryFolder(const std::filesystem::path& parent, std::string_view purpose,
                  std::string_view remedy) {
    std::string name = absolute(parent) / concat("teletensor-", purpose, "-XXXXXX");
    if (mkdtemp(name.data()) == nullptr) {
      throw Error(ErrorKind::kFile, "the ", purpose, " can't make a folder such as ",
                  printable(name), ": ", describe_errno(errno), "; ", remedy);
    }
    path_ = name;
  }

  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace teletensor
