// A RemoteGroup is a group whose peer is a device on a server. Its calls are the schema's
// `GroupRequest`s, and the session's worker exchanges the tensors with the other peers' workers. It
// does not keep the session alive.
#pragma once

#include "client/connection/connection.h"
#include "client/group/group.h"

namespace teletensor::client {

// How a device of that session appears in a roster.
collective::Entry entry_for(const Connection& connection, collective::PeerId id, DeviceId device);

std::string new_group_key();

class RemoteGroup final : public Group {
 public:
  // Starts to join, without waiting.
  RemoteGroup(const std::shared_ptr<Connection>& connection,
              std::shared_ptr<const collective::Roster> roster, collective::Rank rank);
  // Its session lingers a moment, so that it can leave.
  ~RemoteGroup() override;

  void wait_until_joined() override;
  std::shared_ptr<OngoingCall> start(GroupCall call) override;
  void leave() override;
  void abort(const std::string& why) override;
  std::optional<Error> failure() const override;

  // Puts the call in the stream, and never waits. The report is null unless the call asks for one.
  std::shared_ptr<Report> submit(const GroupCall& call);

 private:
  template <class Fill>
  std::shared_ptr<Report> request(bool reported, const Fill& fill);
  std::shared_ptr<Report> start_leaving();
  std::shared_ptr<Connection> live_connection() const;

  std::weak_ptr<Connection> connection_;
  std::shared_ptr<Report> broken_;
  std::shared_ptr<Report> joined_;
  std::atomic<bool> left_ = false;
};

}  // namespace teletensor::client
