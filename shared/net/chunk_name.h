// This is how a client and a server's cache name a chunk of an upload; see `Batch.cached` in the
// schema.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "shared/net/crypto.h"

namespace teletensor::net {

// A smaller one costs less to send than to keep.
inline constexpr std::size_t kMinCachedBytes = std::size_t{64} << 10;

using ChunkDigest = std::array<char, 16>;

inline ChunkDigest digest_of(std::string_view chunk) {
  ChunkDigest digest{};
  sha256(chunk).copy(digest.data(), digest.size());
  return digest;
}

// It tells nearly all chunks apart, from a few hundred of their bytes.
inline std::uint64_t sample_of(std::string_view chunk) {
  constexpr std::size_t kWords = 64;
  std::uint64_t sample = chunk.size();
  for (std::size_t i = 0; i < kWords; ++i) {
    std::uint64_t word = 0;
    std::memcpy(&word, chunk.data() + (i * ((chunk.size() - sizeof word) / (kWords - 1))),
                sizeof word);
    sample = std::rotl((sample ^ word) * 0x9e3779b97f4a7c15, 29);
  }
  return sample;
}

// As it is in an index.
struct ChunkName {
  std::uint64_t sample = 0;
  ChunkDigest digest{};

  auto operator<=>(const ChunkName&) const = default;
};
static_assert(sizeof(ChunkName) == 24 && std::endian::native == std::endian::little);

}  // namespace teletensor::net
