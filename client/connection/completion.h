// A Completion collects the outcome of a wait, which takes one batch or, for a large read, several.
// A caller may block until it is done, or leave a callback and go on. The stream's lock guards it.
#pragma once

#include <exception>
#include <functional>

#include "client/connection/batch.h"

namespace teletensor::client {

class Completion {
 public:
  explicit Completion(std::uint64_t caller) : thread(caller) {}

  void expect_receipt() { ++missing_receipts_; }
  // Copies the receipt's data to `into`, unless the wait has failed. It throws if the server has
  // sent the wrong amount.
  void deliver(Receipt receipt, std::span<char> into);
  bool is_done() const { return missing_receipts_ == 0; }

  // From now on no read touches the caller's memory.
  void stop_writing() { is_writing_ = false; }

  // The bytes that reads replace from now on are kept, so that `take_back` can restore them.
  void keep_overwritten() { keeps_overwritten_ = true; }
  using Overwritten = std::vector<std::pair<char*, std::string>>;
  // Gives up that way back. The bytes are returned so that they can be freed without the lock.
  Overwritten drop_overwritten();
  // Stops writing and restores the bytes, or returns false if they have not been kept.
  bool take_back();

  const std::uint64_t thread;      // The one that a failure belongs to.
  std::optional<Failure> failure;  // The first, until someone takes it.
  std::vector<Result> results;
  std::string reply;
  // If set, it is called at the last receipt.
  std::function<void(Completion&)> on_done;
  // If set, the stream calls it in place of that when the server is silent or gone.
  std::function<void(std::exception_ptr)> on_loss;

 private:
  std::size_t missing_receipts_ = 0;
  bool is_writing_ = true;
  bool keeps_overwritten_ = false;
  Overwritten overwritten_;
};

}  // namespace teletensor::client
