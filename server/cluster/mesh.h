// A Mesh is one group as this worker sees it: its own members, and a link to each other worker.
// With a link between every two, each peer sees for itself which other one is late or lost. It
// lives on the cluster's thread.
#pragma once

#include "server/cluster/peer_link.h"
#include "shared/collective/local_members.h"

namespace teletensor::server {

using Done = std::function<void(collective::Completion)>;

class Mesh final : private collective::Fabric, private PeerLink::Listener {
 public:
  // The entries with `own_pin` are this worker's.
  Mesh(PeerNetwork& network, collective::Roster roster, const std::string& own_pin,
       Backend& backend);
  ~Mesh() noexcept override = default;

  // As in the schema's `GroupRequest`. These throw if the rank is not one that may make the call.
  void join(collective::Rank rank, Done joined, Done broken);
  void start(collective::Rank rank, collective::Request& request);
  void leave(collective::Rank rank, const Done& done);
  void abort(collective::Rank rank, const std::string& why);

  // The link that would take a connection from that key, if any.
  PeerLink* link_awaiting(const std::string& pin);

  void tick(std::chrono::milliseconds elapsed);
  // Whether every member has left, and its last words have had time to go out.
  bool is_over() const;
  bool is_in_use() const;

 private:
  struct JoinCallbacks {
    Done joined;
    Done broken;
  };

  void send(const collective::Header& header, std::string_view payload) override;
  bool has_room(collective::Rank to) override;
  void on_frame(PeerLink& link, const collective::Header& header,
                std::string_view payload) override;
  void on_change() override;
  void on_loss(PeerLink& link, std::string_view how) override;

  collective::Member& joined_member(collective::Rank rank);
  void settle_soon();
  void settle();
  void poll_backend();
  void report();

  PeerNetwork& network_;
  std::vector<PeerLink*> link_of_;  // By rank; null for this worker's own.
  std::vector<std::unique_ptr<PeerLink>> links_;
  std::unique_ptr<collective::LocalMembers> members_;
  std::map<collective::Rank, JoinCallbacks> callbacks_;  // Of the members that have joined.
  bool settling_ = false;
  bool polling_ = false;
  std::optional<std::chrono::steady_clock::time_point> polling_since_;
  bool changed_ = false;
  std::chrono::milliseconds since_failure_{};
  std::chrono::milliseconds since_left_{};
  net::Tasks tasks_;
};

}  // namespace teletensor::server
