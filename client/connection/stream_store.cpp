// This is the part of a Stream that concerns the server's disk: the store, detaching and parking.

#include "client/connection/stream_waits.h"

namespace teletensor::client {

void Stream::refuse_captured_store() {
  Capture::refuse("using the store",
                  "open a DataLoader before the capture, and save after a replay");
}

void Stream::require_store() const {
  refuse_captured_store();
  const Lock lock(*this);
  if (encoder_.can_put<instruction::Open>()) return;
  throw Error(ErrorKind::kUnsupported, "this server is too old for that; upgrade teletensor there");
}

StorageId Stream::open_file(DeviceId device, std::string_view name) {
  require_store();
  StorageId id{};
  append([&] {
    encoder_.put(instruction::Open{id = encoder_.new_id(), device, name});
    note_fallible();
  });
  return id;
}

// A program that saves after long replays means them to be finished, and may want to queue more and
// detach. So those no longer hold it back.
StorageId Stream::create_file(instruction::Create instruction) {
  require_store();
  with_lock([this] {
    if (std::exchange(has_repeated_, false)) backlog_.excuse_all();
    return true;
  });
  append([&] {
    instruction.file = encoder_.new_id();
    encoder_.put(instruction);
    note_fallible();
  });
  return instruction.file;
}

std::string Stream::ask_store(std::string request) {
  require_store();
  Waiter waiter(*this);
  Lock lock = lock_with_credit();
  if (encoder_.size() > 0) seal();  // A server that is parked in a batch keeps no such request.
  open_->ask = std::move(request);
  waiter.send(Batch::Wait::kStore);
  waiter.finish(lock);
  return std::move(waiter.completion().reply);
}

bool Stream::has_unfinished_save() const {
  const Lock lock(*this);
  return !ended_ && last_save_ > last_answered_;
}

void Stream::detach() {
  refuse_captured_wait();
  require_store();
  Lock lock(*this);
  if (ended_) throw Error(*ended_);
  if (encoder_.size() > 0) seal();
  // The server may yet ask for the bytes of a chunk that it should have in its cache.
  block_until(lock, [this] {
    return std::ranges::none_of(window_.batches(),
                                [](const auto& batch) { return !!batch->cached; });
  });
  throw_unclaimed(window_.last_pushed());
  detaching_ = Detaching::kAsked;
  wake_due_ = true;
  block_until(lock, [this] { return detaching_ == Detaching::kDone; });
}

std::optional<std::uint64_t> Stream::due_detach() const {
  const Lock lock(*this);
  return detaching_ == Detaching::kAsked && !window_.has_untaken() ? std::optional(replays_)
                                                                   : std::nullopt;
}

void Stream::note_detached(const Error& why_ended) {
  with_lock([&] {
    detaching_ = Detaching::kDone;
    if (!ended_) ended_ = why_ended;
    return true;
  });
  end(why_ended);
}

bool Stream::needs_server() const {
  const Lock lock(*this);
  return last_fallible_ > last_answered_ || detaching_ == Detaching::kAsked ||
         !window_.has_room() || std::ranges::any_of(window_.batches(), [](const auto& batch) {
           return batch->wait != Batch::Wait::kNone;
         });
}

}  // namespace teletensor::client
