// This is a worker's end of its keeper; see keeper.h. It is used by the executor's thread.
#pragma once

#include <functional>

#include "schema/local.capnp.h"
#include "server/ipc/channel.h"

namespace teletensor::server {

class KeeperClient {
 public:
  // `start` has a keeper started, which is to serve on that socket.
  explicit KeeperClient(std::function<void(const Descriptor&)> start) : start_(std::move(start)) {}

  // Returns a `KeeperReply`, or throws its failure.
  Packet ask(const std::function<void(wire::KeeperRequest::Builder)>& fill);

 private:
  std::optional<Packet> exchange(const std::function<void(wire::KeeperRequest::Builder)>& fill);

  std::function<void(const Descriptor&)> start_;
  Descriptor socket_;
};

}  // namespace teletensor::server
