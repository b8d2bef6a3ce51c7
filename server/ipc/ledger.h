// A Ledger counts what one user's sessions hold on each device, in memory that the supervisor and
// that user's workers share. Each worker writes its own row. Any thread may use it.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <span>

#include "shared/base/descriptor.h"

namespace teletensor::server {

inline constexpr std::size_t kMaxSessions = 64;
inline constexpr std::size_t kMaxDevices = 64;

class Ledger {
 public:
  // By the device's position in the server's list.
  struct Row {
    std::uint64_t total_bytes() const;
    std::uint64_t total_reserved_bytes() const;

    std::atomic<std::uint64_t> session;  // Its id, or 0 for a free row.
    std::array<std::atomic<std::uint64_t>, kMaxDevices> held_bytes;
    // What the session is about to allocate.
    std::array<std::atomic<std::uint64_t>, kMaxDevices> claimed_bytes;
    // What its backend has taken, with scratch and freed memory, or 0 if that keeps no account.
    std::array<std::atomic<std::uint64_t>, kMaxDevices> reserved_bytes;
    // Another of the user's sessions sets this when it needs that freed memory.
    std::atomic<std::uint64_t> owes_trim;
  };

  static Ledger create();
  explicit Ledger(Descriptor memory);

  int descriptor() const { return memory_.get(); }
  // All that have been in use.
  std::span<Row> rows() const;
  Row& row(std::size_t index) const { return page_->rows.at(index); }

  // For the supervisor.
  void open_row(std::size_t index, std::uint64_t session) const;
  void close_row(std::size_t index) const;

 private:
  struct Page {
    std::atomic<std::uint64_t> rows_used;
    std::array<Row, kMaxSessions> rows;
  };

  Descriptor memory_;
  std::shared_ptr<Page> page_;
};

// As users see it: 16 hexadecimal digits.
std::string format_session_id(std::uint64_t id);

}  // namespace teletensor::server
