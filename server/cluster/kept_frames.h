// KeptFrames holds copies of the frames that a link has sent, until the other worker says that it
// has them. They must be copies, since a reduction goes on to overwrite the chunks that it sends.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

namespace teletensor::server {

class KeptFrames {
 public:
  const std::deque<std::string>& all() const { return frames_; }
  std::size_t size_bytes() const { return size_bytes_; }
  // Whether the other worker can have received that many in all, and the rest are still here.
  bool can_follow(std::uint64_t count) const {
    return count >= dropped_ && count - dropped_ <= frames_.size();
  }

  void add(std::string_view prefix, std::string_view payload) {
    std::string& frame = frames_.emplace_back();
    if (!spare_.empty() && payload.size() >= kLargeBytes) {
      frame = std::move(spare_.back());
      spare_.pop_back();
    }
    frame.assign(prefix).append(payload);
    size_bytes_ += frame.size();
  }

  // The memory of a few is used again, while it is still in the processor's cache.
  void drop_up_to(std::uint64_t count) {
    for (; dropped_ < count && !frames_.empty(); ++dropped_, frames_.pop_front()) {
      size_bytes_ -= frames_.front().size();
      if (frames_.front().size() >= kLargeBytes && spare_.size() < kMaxSpare)
        spare_.push_back(std::move(frames_.front()));
    }
  }

 private:
  static constexpr std::size_t kLargeBytes = std::size_t{128} << 10;
  static constexpr std::size_t kMaxSpare = 8;

  std::deque<std::string> frames_;
  std::vector<std::string> spare_;
  std::uint64_t dropped_ = 0;
  std::size_t size_bytes_ = 0;
};

}  // namespace teletensor::server
