// These buffers are where a session keeps what its client has read, until the client says that it
// has it. Replies refer to this memory while they are sent, so none is ever freed: a false
// acknowledgement can only garble that client's own results.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "schema/teletensor.capnp.h"

namespace teletensor::server {

class ReadBuffers {
 public:
  // No more than that is ever taken and not yet given back.
  explicit ReadBuffers(std::size_t most_bytes)
      : ring_bytes_(most_bytes + wire::CHUNK_BYTES),
        ring_(std::make_unique_for_overwrite<char[]>(ring_bytes_)) {}

  // Cap'n Proto sends external data in whole, aligned words, so the rest of the last one is zeroed.
  std::span<char> take(std::size_t size_bytes) {
    const std::size_t padded = (size_bytes + 7) / 8 * 8;
    char* const start = is_large(size_bytes) ? take_chunk() : take_from_ring(padded);
    std::fill(start + size_bytes, start + padded, 0);
    ++taken_;
    return {start, size_bytes};
  }

  // In the order of taking.
  void give_back(std::span<char> buffer) {
    if (is_large(buffer.size())) spare_.push_back(buffer.data());
    if (--taken_ == 0) ring_end_ = 0;
  }

 private:
  static bool is_large(std::size_t size_bytes) { return size_bytes > wire::CHUNK_BYTES / 2; }

  // The latest one first, since it is still in the processor's cache.
  char* take_chunk() {
    if (spare_.empty())
      return chunks_.emplace_back(std::make_unique_for_overwrite<char[]>(wire::CHUNK_BYTES)).get();
    char* const chunk = spare_.back();
    spare_.pop_back();
    return chunk;
  }

  char* take_from_ring(std::size_t size_bytes) {
    if (ring_end_ + size_bytes > ring_bytes_) ring_end_ = 0;
    return &ring_[std::exchange(ring_end_, ring_end_ + size_bytes)];
  }

  std::size_t ring_bytes_;
  std::unique_ptr<char[]> ring_;
  std::size_t ring_end_ = 0;
  std::vector<std::unique_ptr<char[]>> chunks_;
  std::vector<char*> spare_;
  std::size_t taken_ = 0;
};

}  // namespace teletensor::server
