// These read a file from the front, and replace one whole. Errors name the file.
#pragma once

#include <filesystem>
#include <span>

#include "shared/base/descriptor.h"
#include "shared/base/error.h"

namespace teletensor::detail {

class InputFile {
 public:
  // `format` is what the file should be, as in "a safetensors file".
  InputFile(std::filesystem::path path, std::string_view format);

  std::uint64_t remaining_bytes() const { return remaining_bytes_; }
  std::uint64_t position() const { return size_bytes_ - remaining_bytes_; }
  // `what` names those bytes, in case the file ends first.
  void read(std::span<char> into, std::string_view what);
  std::string read(std::uint64_t count, std::string_view what);
  void skip(std::uint64_t count, std::string_view what);

  template <class... Parts>
  Error malformed(const Parts&... why) const {
    return Error(ErrorKind::kFormat, "can't load '", printable(path_.native()), "' as ", format_,
                 ": ", why...);
  }
  Error truncated(std::uint64_t needed_bytes, std::string_view what) const;

 private:
  Error unreadable(const std::string& why) const;

  std::filesystem::path path_;
  std::string_view format_;
  Descriptor file_;
  std::uint64_t size_bytes_ = 0;
  std::uint64_t remaining_bytes_ = 0;
};

// Writes beside the path, and takes its place only on `commit`.
class Replacement {
 public:
  // The new file gets the old one's permissions, except that only its owner may read a secret one.
  explicit Replacement(const std::filesystem::path& path, bool is_secret = false);
  ~Replacement();

  void write(std::string_view bytes);
  void commit();

 private:
  Error failure(int number) const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  Descriptor file_;
};

}  // namespace teletensor::detail
