#include "client/connection/send_window.h"

#include "schema/teletensor.capnp.h"

namespace teletensor::client {
namespace {

// How many small ops a program may run ahead of its server, which is enough to hide any link's
// delay. For large ones the Backlog is the limit.
constexpr std::size_t kMaxQueuedOps = 32768;

}  // namespace

void SendWindow::push(std::unique_ptr<Batch> batch) {
  batch->number = ++last_pushed_;
  batch->cost_bytes = wire::BATCH_OVERHEAD_BYTES + batch->code.size() + batch->payload().size() +
                      batch->ask.size() + batch->read_into.size() +
                      (batch->wait == Batch::Wait::kStore ? wire::MAX_REPLY_BYTES : 0);
  queued_bytes_ += batch->cost_bytes;
  queued_ops_ += batch->ops;
  batches_.push_back(std::move(batch));
}

bool SendWindow::has_room() const {
  return queued_bytes_ < wire::CREDIT_BYTES && queued_ops_ < kMaxQueuedOps;
}

std::vector<const Batch*> SendWindow::take() {
  std::vector<const Batch*> taken;
  while (has_untaken() && taken_bytes_ < wire::CREDIT_BYTES) {
    taken.push_back(batches_[taken_count_++].get());
    taken_bytes_ += taken.back()->cost_bytes;
  }
  return taken;
}

void SendWindow::rewind() {
  taken_count_ = 0;
  taken_bytes_ = 0;
}

Batch& SendWindow::answered_by(std::uint64_t number) {
  if (taken_count_ == 0 || number != batches_.front()->number)
    throw Error(ErrorKind::kProtocol, "the server answered out of order");
  return *batches_.front();
}

std::unique_ptr<Batch> SendWindow::pop() {
  std::unique_ptr<Batch> batch = std::move(batches_.front());
  batches_.pop_front();
  --taken_count_;
  taken_bytes_ -= batch->cost_bytes;
  queued_bytes_ -= batch->cost_bytes;
  queued_ops_ -= batch->ops;
  last_acknowledged_ = batch->number;
  return batch;
}

void SendWindow::drop_all() {
  batches_.clear();
  rewind();
}

const Batch* SendWindow::find(std::uint64_t number) const {
  if (batches_.empty()) return nullptr;
  const std::uint64_t place = number - batches_.front()->number;
  return place < batches_.size() ? batches_[place].get() : nullptr;
}

}  // namespace teletensor::client
