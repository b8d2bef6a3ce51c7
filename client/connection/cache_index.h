// A CacheIndex remembers which chunks the server has said are in this user's cache. It may be out
// of date, which costs only time. Any thread may use it.
#pragma once

#include <mutex>
#include <optional>
#include <set>

#include "shared/net/chunk_name.h"

namespace teletensor::client {

class CacheIndex {
 public:
  void add(std::string_view index) {
    const std::scoped_lock lock(mutex_);
    for (net::ChunkName name; index.size() >= sizeof name && names_.size() < kMaxNames;
         index.remove_prefix(sizeof name)) {
      std::memcpy(&name, index.data(), sizeof name);
      names_.insert(name);
    }
  }

  // The chunk's digest, if the server has it. Only a chunk whose sample is known is read in full.
  std::optional<net::ChunkDigest> find(std::string_view chunk) const {
    if (chunk.size() < net::kMinCachedBytes) return std::nullopt;
    net::ChunkName name{net::sample_of(chunk)};
    if (!has_sample(name.sample)) return std::nullopt;
    name.digest = net::digest_of(chunk);
    const std::scoped_lock lock(mutex_);
    return names_.contains(name) ? std::optional(name.digest) : std::nullopt;
  }

 private:
  static constexpr std::size_t kMaxNames = std::size_t{1} << 20;

  bool has_sample(std::uint64_t sample) const {
    net::ChunkName lowest{sample};
    lowest.digest.fill(std::numeric_limits<char>::min());
    const std::scoped_lock lock(mutex_);
    const auto next = names_.lower_bound(lowest);
    return next != names_.end() && next->sample == sample;
  }

  mutable std::mutex mutex_;
  std::set<net::ChunkName> names_;
};

}  // namespace teletensor::client
