// These read and write the body of an entry, in the format of shared/store/format.h. Their errors
// say only what is wrong, and the caller adds which entry it was. Each is for one thread at a time.
#pragma once

#include <array>
#include <functional>

#include "shared/store/format.h"

namespace teletensor::server {

// Sets the disk's space aside for an empty file. It leaves the machine some, or else throws.
void reserve_disk(const Descriptor& file, std::uint64_t size_bytes);

class EntryReader {
 public:
  explicit EntryReader(Descriptor file);

  const store::Front& front() const { return front_; }
  // No byte is given before its block has been checked. After a failure `into` holds rubbish.
  // Several threads share a large read.
  void read(std::uint64_t position, std::span<char> into);

 private:
  void read_in_block(std::uint64_t position, std::span<char> into, std::string& scratch);
  void read_block(std::uint64_t block, std::span<char> into);

  Descriptor file_;
  store::Front front_;
  // By block. Small reads, such as a dataset's rows, would otherwise each read a whole one.
  std::vector<std::uint8_t> is_checked_;
  std::array<std::string, 2> scratch_;  // For the first block of a read, and for the last.
};

class EntryWriter {
 public:
  // It starts with the whole blocks that the file already has.
  EntryWriter(Descriptor file, store::Extent extent);

  // With the checksums of the blocks that are complete.
  const store::Front& front() const { return front_; }
  std::uint64_t position() const { return (front_.checksums.size() * store::kBlockBytes) + held_; }
  // Goes back to the start of a block, unless it is at that position already.
  void rewind(std::uint64_t to);

  // `produce` fills each piece, given how many of these bytes come before it.
  using Produce = std::function<void(std::uint64_t done_bytes, std::span<char> piece)>;
  void append(std::uint64_t size_bytes, const Produce& produce);
  void append(std::string_view bytes);
  void read_back(std::uint64_t from, std::span<char> into) const;

  // Returns once the file is whole, and on the disk.
  void finish();

 private:
  void require_room(std::uint64_t size_bytes) const;
  void write_block(std::string_view bytes);

  Descriptor file_;
  store::Front front_;
  std::string block_ = std::string(store::kBlockBytes, '\0');
  std::size_t held_ = 0;  // The bytes of `block_` that are filled.
};

// It differs between any two bodies.
std::string fingerprint_of(const store::Front& front);

}  // namespace teletensor::server
