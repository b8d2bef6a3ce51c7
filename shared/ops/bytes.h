// These are the primitives that instructions are made of: variable-length integers, 8-byte values
// and counted bytes. `Batch.code` in the schema specifies them.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <string_view>
#include <vector>

#include "shared/base/error.h"

namespace teletensor {

static_assert(std::endian::native == std::endian::little, "tensors cross the wire as they are");

// Holds a usual call without allocating.
// NOLINTBEGIN(*-member-init): zeroing the buffer would tax every op
class ByteWriter {
 public:
  ByteWriter() = default;
  // NOLINTEND(*-member-init)
  ByteWriter(const ByteWriter&) = delete;
  ByteWriter& operator=(const ByteWriter&) = delete;

  [[gnu::always_inline]] void put_uint(std::uint64_t value) {
    reserve(10);
    char* out = data_ + size_;
    for (; value >= 0x80; value >>= 7) *out++ = static_cast<char>(value | 0x80);
    *out++ = static_cast<char>(value);
    size_ = out - data_;
  }

  void put_int(std::int64_t value) {
    put_uint((static_cast<std::uint64_t>(value) << 1) ^ static_cast<std::uint64_t>(value >> 63));
  }

  template <class Enum>
  void put_enum(Enum value) {
    put_uint(static_cast<std::uint64_t>(value));
  }

  template <class EightBytes>
  void put_fixed(EightBytes value) {
    const auto bytes = std::bit_cast<std::array<char, 8>>(value);
    put_raw({bytes.data(), bytes.size()});
  }

  void put_bytes(std::string_view bytes) {
    put_uint(bytes.size());
    put_raw(bytes);
  }

  void put_raw(std::string_view bytes) {
    reserve(bytes.size());
    std::ranges::copy(bytes, data_ + size_);
    size_ += bytes.size();
  }

  std::string_view view() const { return {data_, size_}; }
  std::size_t size() const { return size_; }
  void clear() { size_ = 0; }

 private:
  void reserve(std::size_t more) {
    if (size_ + more > capacity_) grow(more);
  }

  // It is kept apart so that the writers above are small enough to be inlined.
  [[gnu::noinline]] void grow(std::size_t more) {
    capacity_ = 2 * (size_ + more);
    std::vector<char> larger(capacity_);
    std::copy_n(data_, size_, larger.data());
    spilled_ = std::move(larger);
    data_ = spilled_.data();
  }

  std::array<char, 256> small_;
  std::vector<char> spilled_;
  char* data_ = small_.data();
  std::size_t size_ = 0;
  std::size_t capacity_ = small_.size();
};

// Reads untrusted bytes. Throws a protocol error rather than pass their end.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  bool done() const { return rest_.empty(); }
  std::size_t remaining() const { return rest_.size(); }

  std::uint64_t get_uint() {
    std::uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<std::uint8_t>(get_raw(1).front());
      value |= static_cast<std::uint64_t>(byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
    throw Error(ErrorKind::kProtocol, "a number is longer than 64 bits");
  }

  // A uint that must be less than `limit`.
  std::uint64_t get_below(std::uint64_t limit, std::string_view what) {
    const std::uint64_t value = get_uint();
    if (value >= limit) throw Error(ErrorKind::kProtocol, what, " ", value, " is out of range");
    return value;
  }

  std::int64_t get_int() {
    const std::uint64_t value = get_uint();
    return static_cast<std::int64_t>((value >> 1) ^ (0 - (value & 1)));
  }

  template <class EightBytes>
  EightBytes get_fixed() {
    static_assert(sizeof(EightBytes) == 8);
    EightBytes value{};
    get_raw(8).copy(reinterpret_cast<char*>(&value), 8);
    return value;
  }

  std::string_view get_bytes() { return get_raw(get_uint()); }

  std::string_view get_raw(std::uint64_t count) {
    if (count > rest_.size()) throw Error(ErrorKind::kProtocol, "an instruction is cut short");
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return bytes;
  }

 private:
  std::string_view rest_;
};

}  // namespace teletensor
