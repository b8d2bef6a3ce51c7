// The Cluster runs a worker's groups on a thread of their own. So exchanges overlap the executor's
// ops, and neither holds up the client's connection. Any thread may call it. Callbacks run on the
// cluster's thread, each exactly once. It lasts as long as the process.
#pragma once

#include "server/cluster/mesh.h"
#include "shared/net/mailbox.h"

namespace teletensor::server {

class Cluster {
 public:
  // Asks the supervisor for a connection. `dialled` brings the answer.
  using Dial = std::function<void(std::uint64_t number, const collective::Entry& peer)>;

  Cluster(const net::PrivateKey& key, Dial dial);

  void dialled(std::uint64_t number, Descriptor socket, std::string refusal);
  void accept(Descriptor socket, std::string already_read);

  // As in the schema's `GroupRequest`.
  struct Peer {
    std::string key;
    collective::Rank rank;
  };
  void join(collective::Roster roster, collective::Rank rank, Backend& backend, Done joined,
            Done broken);
  void start(Peer peer, collective::Request request);
  void leave(Peer peer, Done done);
  void abort(Peer peer, std::string why, Done done);

 private:
  class Groups;

  Groups* groups_;
};

}  // namespace teletensor::server
