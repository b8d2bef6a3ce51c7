// A GraphCache is the folder of one user's compiled graphs, which that user's compilers share. A
// file is a line with the format's version, the SHA-256 of the rest, and a product's message. One
// that is damaged, or of another version, counts as missing. The least recently used go first.
#pragma once

#include <filesystem>

#include "server/compiler/message_stream.h"

namespace teletensor::server {

class GraphCache {
 public:
  // It holds the lesser of `allowed_bytes` and 1 GiB.
  GraphCache(std::filesystem::path folder, std::uint64_t allowed_bytes);

  std::optional<Message> find(const std::string& key) const;
  // It never fails: without the file, the graph is only compiled again.
  void keep(const std::string& key, const Message& product) const;

  // A user compiles one graph at a time for each device, while holding this descriptor. There is
  // none if another process has the turn.
  Descriptor try_turn(std::uint64_t device) const;

 private:
  void make_room(std::uint64_t size_bytes) const;

  std::filesystem::path folder_;
  std::uint64_t capacity_bytes_;
};

}  // namespace teletensor::server
