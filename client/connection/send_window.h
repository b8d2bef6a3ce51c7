// The send window holds the batches that have been sealed and not yet acknowledged. It numbers
// them, lets only as many go as the server's credit allows, and keeps each until its receipt has
// come, so that it can be sent again on a new connection. The stream's lock guards it.
#pragma once

#include <deque>

#include "client/connection/batch.h"

namespace teletensor::client {

class SendWindow {
 public:
  // Gives the batch its number and its cost.
  void push(std::unique_ptr<Batch> batch);
  // Whether a program may queue more. Beyond this it must wait for receipts.
  bool has_room() const;

  // Those that credit now allows and that have not been taken. Each stays valid until it is popped.
  std::vector<const Batch*> take();
  bool has_untaken() const { return taken_count_ < batches_.size(); }
  // For a new connection, on which they will all be taken again.
  void rewind();

  // The batch that a receipt with that number is for. It throws unless that is the oldest.
  Batch& answered_by(std::uint64_t number);
  std::unique_ptr<Batch> pop();
  // For a session that has ended. None of them counts as acknowledged.
  void drop_all();

  const std::deque<std::unique_ptr<Batch>>& batches() const { return batches_; }
  // Null unless it holds that batch.
  const Batch* find(std::uint64_t number) const;
  std::uint64_t last_pushed() const { return last_pushed_; }
  std::uint64_t last_acknowledged() const { return last_acknowledged_; }

 private:
  std::deque<std::unique_ptr<Batch>> batches_;
  std::size_t taken_count_ = 0;  // The first so many of those.
  std::uint64_t taken_bytes_ = 0;
  std::uint64_t queued_bytes_ = 0;
  std::size_t queued_ops_ = 0;
  std::uint64_t last_pushed_ = 0;
  std::uint64_t last_acknowledged_ = 0;
};

}  // namespace teletensor::client
