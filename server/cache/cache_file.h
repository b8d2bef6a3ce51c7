// A CacheFile is one user's cache of uploaded chunks. It is one file, so that a confined worker
// needs just a descriptor. This is format version 1, in little-endian numbers:
//
//   0        "teletensor cache", and the version as a u32
//   4 KiB    a table of 524,288 entries: a ChunkName, the chunk's size as a u32 (0 if it is free),
//            4 unused bytes, and when it was last used, as a u64 of seconds since 1970
//   21 MiB   a slot of 1 MiB for each entry in use. What is never written is a hole.
//
// An entry is cleared before its slot is written, and set after. Every chunk is checked against its
// digest when it is read. So a crash, a damaged file or another process's write can cost a chunk,
// but never gives a wrong one. Writers take an flock for each chunk.
//
// Any thread may use it. No failure of the disk is an error.
#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "shared/base/descriptor.h"
#include "shared/net/chunk_name.h"

namespace teletensor::server {

class CacheFile {
 public:
  static constexpr std::uint64_t kSlotBytes = std::uint64_t{1} << 20;
  static constexpr std::uint64_t kMaxSlots = std::uint64_t{1} << 19;

  // Makes the file if need be. It throws if it can't, or if the file has a newer version.
  static Descriptor open(const std::filesystem::path& path);

  // It drops the chunks that lie beyond the capacity.
  CacheFile(Descriptor file, std::uint64_t capacity_bytes);

  // The names that it has learned since the last call, as the schema has an index.
  std::string take_index();

  // False if it lacks the chunk, whatever its index has said.
  bool load(const net::ChunkDigest& digest, std::span<char> into);

  enum class Stored : std::uint8_t { kNew, kKnown, kFull, kFailed };
  // It takes a free slot, or else the one that has been unused for longest. It never takes one that
  // has been used since this object was made.
  Stored store(std::string_view chunk);

  std::size_t chunks() const;
  std::uint64_t size_bytes() const;
  void clear();

 private:
  struct Entry {
    bool operator==(const Entry&) const = default;

    net::ChunkName name;
    std::uint32_t size_bytes = 0;
    std::uint32_t unused = 0;
    std::uint64_t used_at = 0;
  };

  struct Victim {
    std::uint64_t slot = 0;
    Entry entry;  // As it was when this object was made.
  };

  bool read_entry(std::uint64_t slot, Entry& entry) const;
  bool write_entry(std::uint64_t slot, const Entry& entry) const;
  void add_to_index(std::uint64_t slot, const Entry& entry);
  std::optional<std::uint64_t> slot_with(const net::ChunkDigest& digest, std::size_t size_bytes);

  Descriptor file_;
  mutable std::mutex mutex_;  // It is held while the disk is used.
  std::map<net::ChunkDigest, std::pair<std::uint64_t, std::uint32_t>> slots_;  // And the sizes.
  std::deque<Victim> victims_;
  std::mutex index_mutex_;
  std::string untold_;
};

}  // namespace teletensor::server
