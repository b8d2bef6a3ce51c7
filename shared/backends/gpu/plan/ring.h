// A Ring hands out pieces of a staging buffer, and takes them back in the same order.
#pragma once

#include <cstddef>
#include <deque>
#include <optional>

namespace teletensor::gpu {

class Ring {
 public:
  // Pieces start at multiples of this, which also bounds how many there can be.
  static constexpr std::size_t kUnitBytes = 4096;

  explicit Ring(std::size_t size_bytes) : size_bytes_(size_bytes) {}

  // The offset of a new piece, or none until older ones are released. It must have bytes.
  std::optional<std::size_t> take(std::size_t size_bytes) {
    const std::size_t rounded = (size_bytes + kUnitBytes - 1) / kUnitBytes * kUnitBytes;
    if (starts_.empty()) end_ = 0;
    const std::size_t oldest = starts_.empty() ? size_bytes_ : starts_.front();
    const bool wrapped = end_ <= oldest;
    const std::size_t start = wrapped || end_ + rounded <= size_bytes_ ? end_ : 0;
    if (start <= oldest && start + rounded > oldest) return std::nullopt;
    starts_.push_back(start);
    end_ = start + rounded;
    return start;
  }

  void release_oldest() { starts_.pop_front(); }

 private:
  std::size_t size_bytes_;
  std::deque<std::size_t> starts_;
  std::size_t end_ = 0;  // Of the newest piece.
};

}  // namespace teletensor::gpu
