// By a RoomRequest the executor has the supervisor park another session, and waits for the answer,
// which comes on the network thread.
#pragma once

#include <condition_variable>
#include <mutex>

#include "schema/local.capnp.h"
#include "server/ipc/channel.h"

namespace teletensor::server {

class RoomRequest {
 public:
  explicit RoomRequest(Channel& supervisor) : supervisor_(supervisor) {}

  // As `needsRoom` in the schema. Says whether a session has gone.
  bool ask(std::size_t device_position, bool is_quota) {
    constexpr std::chrono::minutes kAnswerTime(10);
    std::unique_lock lock(mutex_);
    answer_.reset();
    const bool is_sent = supervisor_.send<wire::FromWorker>([&](wire::FromWorker::Builder message) {
      auto need = message.initNeedsRoom();
      need.setDevice(device_position);
      need.setIsQuota(is_quota);
    });
    if (is_sent) answered_.wait_for(lock, kAnswerTime, [this] { return answer_.has_value(); });
    return answer_.value_or(false);
  }

  void answer(bool has_gone) {
    const std::scoped_lock lock(mutex_);
    answer_ = has_gone;
    answered_.notify_one();
  }

 private:
  Channel& supervisor_;
  std::mutex mutex_;
  std::condition_variable answered_;
  std::optional<bool> answer_;
};

}  // namespace teletensor::server
