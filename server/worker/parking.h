// Parking is a worker's part in putting its session on disk, and in bringing one back. The
// supervisor decides when; see server/supervisor/parking.cpp. It lives on the network thread.
#pragma once

#include "server/ipc/channel.h"
#include "server/worker/attachment.h"
#include "server/worker/parked_state.h"

namespace teletensor::server {

class Parking {
 public:
  struct Hooks {
    // The session is on the disk, so the worker must go.
    std::function<void(bool is_stopping)> leave;
    // Has the client's user told. It is called on the executor's thread.
    std::function<void(const std::string&)> tell;
  };

  // `identity` fills in the parts of a parked session that only the worker knows.
  Parking(net::EventLoop& loop, Channel& supervisor, Session& session, Attachment& attachment,
          std::function<void(wire::ParkedSession::Builder)> identity, Hooks hooks);

  // Comes before any batch. The client may resume at once, and its batches wait for the memory.
  void wake(std::shared_ptr<ParkedState> state);
  void park(wire::Urgency urgency, Descriptor file, std::uint64_t most_bytes);
  // Whether the session is wholly in memory, and is not being written.
  bool is_awake() const { return !is_waking_ && !is_parking_; }

  // Tells the supervisor why, so that it keeps the file, and exits.
  [[noreturn]] static void fail_to_wake(Channel& supervisor);

 private:
  bool restore(ParkedState& state);
  kj::Promise<std::string> attempt(std::function<void()> work);
  kj::Promise<std::string> write(Descriptor file, std::uint64_t most_bytes);
  void stay(const std::string& why);

  net::EventLoop& loop_;
  Channel& supervisor_;
  Session& session_;
  Attachment& attachment_;
  std::function<void(wire::ParkedSession::Builder)> identity_;
  Hooks hooks_;
  bool is_waking_ = false;
  bool is_parking_ = false;
  net::Tasks tasks_;
};

}  // namespace teletensor::server
