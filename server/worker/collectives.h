// This is the executor's side of a session's groups. A call borrows bytes of some storages and runs
// on the cluster's thread, while the stream goes on. Only what touches those bytes waits for it. It
// is used by the executor's thread.
#pragma once

#include <condition_variable>

#include "schema/teletensor.capnp.h"
#include "server/cluster/cluster.h"
#include "server/worker/storage_access.h"

namespace teletensor::server {

// A request that the cluster has, or whose result is not applied yet.
struct GroupCall {
  std::uint64_t thread = 0;
  bool in_stream = false;
  bool reduces = false;
  // It may be unable to end until a later call of this stream has started, as a receive may be
  // whose send is yet to come. The executor must not wait for such a call just to free memory.
  bool may_need_stream = false;
  // Each once. One that the client has freed is in `orphans` too.
  std::vector<Storage*> storages;
  std::vector<std::shared_ptr<Storage>> orphans;
  Storage* discovered = nullptr;

  // The cluster's thread sets these.
  std::unique_ptr<Buffer> discovered_memory;
  std::uint64_t discovered_bytes = 0;
  collective::Completion completion;
};

class Collectives {
 public:
  // Called on any thread. The report is 0 for a completion that has only its notice to give.
  using Settle = std::function<void(std::uint64_t report, const collective::Completion&)>;

  Collectives(Cluster& cluster, Backend& backend, StorageTable& storages, Failures& failures,
              PendingChecks& checks, StorageAccess& access, Settle settle);

  // The `start` instruction. It throws only protocol errors.
  void start(std::uint64_t report, std::string_view message);

  // These two are for StorageAccess. The first returns once no call stands in the way of that use.
  void wait_for(const StorageUse& use);
  void free_after_calls(Storage& storage);

  // For the current thread's calls that are part of the stream, or only for the reductions among
  // them.
  void wait_for_thread(bool only_reductions = false);

  // Waits for freed memory that calls are still using, if the device's limit leaves no room without
  // it.
  void make_room(DeviceId device, std::uint64_t size_bytes) {
    if (!calls_.empty()) wait_for_orphans(device, size_bytes);
  }

  // Applies the results of the calls that have ended.
  void retire_ended();

  // Whether the session is in a group. Any thread may ask.
  bool has_peers() const { return peers_ > 0; }
  bool has_calls() const { return !calls_.empty(); }

 private:
  using Places = capnp::List<wire::GroupRequest::Place>::Reader;

  void dispatch(std::uint64_t report, wire::GroupRequest::Reader request);
  void call(std::uint64_t report, Cluster::Peer peer, wire::GroupRequest::Call::Reader asked);
  std::vector<StorageUse> find_uses(const collective::Declaration& call,
                                    wire::GroupRequest::Call::Reader asked);
  void lend(const std::vector<StorageUse>& uses, GroupCall& call, collective::Request& request);
  GroupCall& new_call();
  Done ending(std::uint64_t report, GroupCall& call);

  template <class Condition>
  void wait_until(const Condition& condition);
  void wait_for_orphans(DeviceId device, std::uint64_t size_bytes);
  void retire(GroupCall& call);

  Cluster& cluster_;
  Backend& backend_;
  StorageTable& storages_;
  Failures& failures_;
  PendingChecks& checks_;
  StorageAccess& access_;
  Settle settle_;
  std::map<GroupCall*, std::unique_ptr<GroupCall>> calls_;

  std::atomic<std::size_t> peers_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<GroupCall*> ended_;
};

}  // namespace teletensor::server
