// An entry of a store is one safetensors file, which any library for that format can open. This is
// format version 1:
//
//   front   the header's size as a u64, kOpening, and 16 hex digits for each block of the body
//   body    the rest of the header, which first closes that string, and then the tensors' bytes
//
// A block is 1 MiB, and the last may be shorter. Its checksum is the first 8 bytes of its
// AES-128-GMAC, which is as quick as a CRC and which OpenSSL has. The key is all zeros, since this
// guards against damage and not against forgery. The nonce is three u32: the block's number, and
// the low halves of `header_bytes` and `body_bytes`. Numbers are little-endian.
//
// So a server can write and check an entry without parsing anything that a client has sent.
#pragma once

#include <span>
#include <vector>

#include "shared/base/descriptor.h"
#include "shared/base/error.h"

namespace teletensor::store {

inline constexpr std::uint64_t kBlockBytes = std::uint64_t{1} << 20;
inline constexpr std::uint64_t kMaxBodyBytes = std::uint64_t{1} << 41;

// Its spaces make the front a whole number of words.
inline constexpr std::string_view kOpening =
    R"({"__metadata__":       {"teletensor.format":"1","teletensor.checksums":")";

struct Extent {
  bool operator==(const Extent&) const = default;

  // Throws unless an entry can have these sizes.
  void check() const;
  std::uint64_t blocks() const { return (body_bytes + kBlockBytes - 1) / kBlockBytes; }
  std::uint64_t block_bytes(std::uint64_t block) const {
    return std::min(kBlockBytes, body_bytes - (block * kBlockBytes));
  }
  std::uint64_t front_bytes() const { return 8 + kOpening.size() + (16 * blocks()); }
  std::uint64_t file_bytes() const { return front_bytes() + body_bytes; }
  std::uint64_t checksum(std::uint64_t block, std::string_view bytes) const;

  std::uint64_t header_bytes = 0;  // Of the body's.
  std::uint64_t body_bytes = 0;
};

struct Front {
  // Whether the file starts as an entry of any version does.
  static bool starts(const Descriptor& file);
  // Throws why the file is not an entry that this release can read.
  static Front read(const Descriptor& file);
  std::string encode() const;

  Extent extent;
  std::vector<std::uint64_t> checksums;
};

// These go from a safetensors header to the start of a body, and back.
std::string header_in_body(std::string_view header);
inline std::string header_from_body(std::string_view start) { return concat(kOpening, start); }

// All of the bytes, or an error that says only why not.
void read_at(const Descriptor& file, std::uint64_t offset, std::span<char> into);
void write_at(const Descriptor& file, std::uint64_t offset, std::string_view bytes);

// A name is any printable text, and never a path. As part of a file's name it has "/", "%" and a
// leading "." in percent-encoding. Encoding throws if an entry can't have that name.
std::string encode_name(std::string_view name);
std::string decode_name(std::string_view encoded);

inline std::string in_quotes(std::string_view name) { return "'" + printable(name) + "'"; }

}  // namespace teletensor::store
