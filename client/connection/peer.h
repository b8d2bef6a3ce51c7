// One peer of a group, as the client of its session sees it: the schema's `GroupRequest`s. It does
// not keep the session alive. Any thread may use it.
#pragma once

#include "client/connection/connection.h"
#include "shared/collective/declaration.h"

namespace teletensor::client {

struct Place {
  StorageId storage = StorageId::kEmpty;
  std::uint64_t offset_bytes = 0;
};

struct PeerCall {
  collective::Declaration declaration;
  std::vector<Place> inputs;
  std::vector<Place> outputs;
  StorageId discovered = StorageId::kEmpty;
  // Whether its failure is like an op's, and `synchronize` waits for it.
  bool in_stream = true;
  // Whether the caller wants to be able to wait for it alone.
  bool reported = false;
};

// How a device of that session appears in a roster.
collective::Entry entry_for(const Connection& connection, collective::PeerId id, DeviceId device);

std::string new_group_key();

class Peer {
 public:
  // Starts to join. Only `wait_until_joined` blocks.
  Peer(const std::shared_ptr<Connection>& connection, const collective::Roster& roster,
       collective::Rank rank);
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  // Leaves, without waiting. Its session lingers a moment for that.
  ~Peer();

  // Until its worker has links to all the others. Throws why it never will.
  void wait_until_joined();

  // The report is null unless the call asks for one.
  std::shared_ptr<Report> call(const PeerCall& call);
  // The report comes once its calls have ended, and the others have all that it has sent.
  std::shared_ptr<Report> leave();
  // `why` completes a sentence about this peer.
  void abort(const std::string& why);

  // Why the group is broken, if this client has heard that it is.
  std::optional<Error> failure() const;

 private:
  template <class Fill>
  std::shared_ptr<Report> request(bool reported, const Fill& fill);

  std::weak_ptr<Connection> connection_;
  std::string key_;
  collective::Rank rank_;
  std::shared_ptr<Report> broken_;
  std::shared_ptr<Report> joined_;
  std::atomic<bool> left_ = false;
};

}  // namespace teletensor::client
