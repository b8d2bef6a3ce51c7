// A Team is the replicas in this process that all-reduce together. Nothing is sent for an
// all-reduce until every replica has given its part, and then it is started for all of them at
// once. So each server sees the same order, and never waits for a call that is stuck behind the
// wait.
#pragma once

#include <deque>

#include "client/cpp/collective/registration.h"
#include "teletensor/distributed.h"

namespace teletensor::detail {

class Team;

// One all-reduce, which starts once each replica has given its part. Its team's lock guards it.
struct SharedAllReduce {
  struct Part {
    Tensor from;
    Tensor to;
    collective::Reduction reduction{};
    std::optional<std::thread::id> giver;
    std::shared_ptr<client::OngoingCall> call;
    std::size_t divisor = 1;  // For a sum that is to become the mean of only some replicas.
    // What the call writes, if `to` has yet to be computed from that.
    Tensor reduced;
  };

  std::vector<Part> parts;  // By replica.
  std::size_t given = 0;
  bool started = false;
  std::shared_ptr<SharedAllReduce> reverse;  // For its gradient, while that is being gathered.
};

// What is behind a CollectiveTensor. Its team's lock guards all but the team.
struct Awaited {
  std::shared_ptr<Team> team;
  std::size_t replica = 0;
  std::shared_ptr<SharedAllReduce> all_reduce;  // For a gradient, null until its bucket is full.
  // Which replicas it waits for until then.
  std::function<std::vector<bool>()> late;
  Tensor value;
  std::optional<Error> failure;
  bool resolved = false;
};

class Team : public std::enable_shared_from_this<Team> {
 public:
  using Lock = std::unique_lock<std::mutex>;

  // Waits until the devices are linked.
  Team(std::vector<Device> devices, const distributed::DistributedConfig& config);

  const std::vector<Device>& devices() const { return devices_; }
  const distributed::DistributedConfig& config() const { return config_; }
  std::optional<std::size_t> replica_on(const Device& device) const;

  // Throws if the team is broken. All that follows needs the lock, except where it takes it.
  Lock lock();
  Lock lock_even_if_broken() { return Lock(mutex_); }
  bool is_broken() const { return failure_.has_value(); }

  std::shared_ptr<SharedAllReduce> new_all_reduce() const;
  // The one that the replica's next call of the tensor-level all-reduce takes part in.
  std::shared_ptr<SharedAllReduce> next_all_reduce(std::size_t replica);
  // The last part starts it.
  void give(SharedAllReduce& all_reduce, std::size_t replica, SharedAllReduce::Part part);
  static std::vector<bool> missing_from(const SharedAllReduce& all_reduce);

  // A result for the replica's next `sync`.
  std::shared_ptr<Awaited> new_result(std::size_t replica);
  // Waits for it, and throws its failure.
  void resolve(Lock& lock, Awaited& result);
  // Takes the lock, and resolves all of the replica's results.
  void sync(std::size_t replica);
  void notify() { changed_.notify_all(); }

  // Takes the lock.
  void close();

 private:
  void wait_for(Lock& lock, const Awaited& result);
  void fail(const Error& why);

  std::vector<Device> devices_;
  distributed::DistributedConfig config_;
  std::vector<collective::Peer> peers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Error> failure_;
  // The all-reduces that some replicas have called for, from the oldest, and how many each has.
  std::deque<std::shared_ptr<SharedAllReduce>> open_;
  std::vector<std::size_t> called_;
  std::vector<std::vector<std::weak_ptr<Awaited>>> unsynced_;
};

// How far one replica may be ahead of another, in calls or in backward passes.
inline constexpr std::size_t kMaxLead = 4096;

}  // namespace teletensor::detail
