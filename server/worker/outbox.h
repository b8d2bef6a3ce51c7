// The Outbox holds calls to the client's `Listener` that must arrive. Each is made again on every
// new connection, until it has returned. It lives on the network thread.
#pragma once

#include <functional>
#include <map>

#include "schema/teletensor.capnp.h"
#include "shared/net/event_loop.h"

namespace teletensor::server {

class Outbox {
 public:
  using Call = std::function<kj::Promise<void>(wire::Listener::Client&)>;

  void send(Call call) {
    unanswered_.emplace(++last_number_, std::move(call));
    start(last_number_);
  }
  std::size_t size() const { return unanswered_.size(); }

  void connect(wire::Listener::Client listener) {
    listener_ = kj::mv(listener);
    tasks_ = kj::heap<net::Tasks>();
    for (const auto& [number, call] : unanswered_) start(number);
  }
  // Calls on it fail while there is no connection.
  wire::Listener::Client& listener() { return listener_; }

 private:
  void start(std::uint64_t number) {
    tasks_->add(
        unanswered_.at(number)(listener_).then([this, number] { unanswered_.erase(number); }));
  }

  wire::Listener::Client listener_ = nullptr;
  std::map<std::uint64_t, Call> unanswered_;
  std::uint64_t last_number_ = 0;
  kj::Own<net::Tasks> tasks_ = kj::heap<net::Tasks>();
};

}  // namespace teletensor::server
