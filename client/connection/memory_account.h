// A MemoryAccount adds up what a session's tensors take on one device, beside the most that its
// server says they could. An allocation that may not fit waits for the server's verdict, so that
// running out of memory is raised by the call that allocates. Nothing else waits. Any thread may
// use it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace teletensor::client {

class MemoryAccount {
 public:
  std::int64_t allocated_bytes() const { return allocated_bytes_; }
  // Returns the new total.
  std::int64_t add(std::int64_t change_bytes) { return allocated_bytes_ += change_bytes; }

  // A GPU's allocator rounds up and its kernels need scratch, so there the last eighth is
  // uncertain.
  void set_ceiling(std::uint64_t size_bytes, bool is_gpu) {
    ceiling_bytes_ = std::int64_t(std::min<std::uint64_t>(size_bytes, INT64_MAX / 2));
    certain_bytes_ = ceiling_bytes_ - (is_gpu ? ceiling_bytes_ / 8 : 0);
  }

  // Whether that much more can be allocated without asking.
  bool has_room(std::int64_t size_bytes) const {
    const std::int64_t limit =
        std::max(certain_bytes_.load(), std::min(proven_bytes_.load(), ceiling_bytes_.load()));
    return size_bytes <= limit - allocated_bytes_;
  }

  // The server has had room for all that is allocated now. A little more is taken on trust, so that
  // a first step near the limit doesn't wait at every op.
  void note_fit() { proven_bytes_ = allocated_bytes_ + (ceiling_bytes_ / 256); }
  void note_out_of_memory() { proven_bytes_ = 0; }

 private:
  std::atomic<std::int64_t> allocated_bytes_ = 0;
  // A server of protocol 1 or 2 gives no ceiling.
  std::atomic<std::int64_t> ceiling_bytes_ = INT64_MAX / 2;
  std::atomic<std::int64_t> certain_bytes_ = INT64_MAX / 2;
  std::atomic<std::int64_t> proven_bytes_ = 0;
};

}  // namespace teletensor::client
