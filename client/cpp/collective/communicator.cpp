#include "client/cpp/collective/communicator.h"

#include "client/cpp/devices/remote.h"
#include "shared/collective/local_members.h"

namespace teletensor::detail {
namespace {

using collective::Member;
using collective::Rank;

class RemoteCall final : public OngoingCall {
 public:
  explicit RemoteCall(std::shared_ptr<client::Connection> connection)
      : connection_(std::move(connection)) {}
  ~RemoteCall() override { discovered = nullptr; }  // While its session is still there.

  bool has_ended() override { return !report || connection_->stream().poll(*report); }
  client::Outcome wait() override {
    return report ? connection_->stream().await(*report) : client::Outcome();
  }

  std::shared_ptr<client::Report> report;

 private:
  std::shared_ptr<client::Connection> connection_;
};

class RemoteCommunicator final : public Communicator {
 public:
  RemoteCommunicator(const DevicePointer& device, const collective::Roster& roster, Rank rank)
      : device_(device), connection_(connection_of(*device)), peer_(connection_, roster, rank) {}

  void wait_until_joined() override { peer_.wait_until_joined(); }

  std::shared_ptr<OngoingCall> start(CallRequest call) override {
    connection_->stream().wait_for_credit();
    auto ongoing = std::make_shared<RemoteCall>(connection_);
    client::PeerCall remote{.declaration = std::move(call.declaration),
                            .in_stream = call.in_stream,
                            .reported = !call.in_stream};
    std::ranges::transform(call.operands.inputs, std::back_inserter(remote.inputs), place_of);
    std::ranges::transform(call.operands.outputs, std::back_inserter(remote.outputs), place_of);
    if (remote.declaration.discovers_outputs) {
      ongoing->discovered = device_->backend->allocate(device_->id, 0);
      remote.discovered = place_of({ongoing->discovered.get()}).storage;
    }
    ongoing->report = peer_.call(remote);
    connection_->stream().flush();
    return ongoing;
  }

  // A peer whose session has ended has nothing left to wait for.
  void leave() override {
    const std::shared_ptr<client::Report> report = peer_.leave();
    if (!connection_->stream().ended()) connection_->stream().await(*report);
  }

  void abort(const std::string& why) override { peer_.abort(why); }
  std::optional<Error> failure() override { return peer_.failure(); }

 private:
  DevicePointer device_;
  std::shared_ptr<client::Connection> connection_;
  client::Peer peer_;
};

// The members of a group in this process. Whichever thread calls one does the work that follows.
class LocalGroup {
 public:
  LocalGroup(const std::map<Rank, Backend*>& backends, const collective::Roster& roster)
      : members_(roster, backends, nullptr) {
    const std::scoped_lock lock(registry().mutex);
    registry().groups.insert(this);
  }

  ~LocalGroup() {
    const std::scoped_lock lock(registry().mutex);
    registry().groups.erase(this);
  }

  template <class Action>
  void act(Rank rank, const Action& action) {
    const std::scoped_lock lock(mutex_);
    action(members_.all().at(rank));
    move_on();
    changed_.notify_all();
  }

  // The condition is tested under the group's lock. The group's time passes only during waits, and
  // a long gap between two looks is taken for time that the process spent stopped.
  template <class Condition>
  void wait_until(const Condition& condition) {
    std::unique_lock lock(mutex_);
    while (!condition()) {
      changed_.wait_for(lock, needs_polling() ? kDevicePollInterval : client::kPollInterval);
      if (condition()) return;
      check_limits();
      const auto now = std::chrono::steady_clock::now();
      const auto gap = std::chrono::floor<std::chrono::milliseconds>(now - last_tick_);
      last_tick_ += gap;
      for (auto& [rank, member] : members_.all()) {
        if (gap.count() > 0) member.tick(std::min(gap, 5 * client::kPollInterval));
      }
      move_on();
      if (needs_polling()) move_others_on();
    }
  }

  // Notices what the devices have finished.
  void poll() {
    const std::scoped_lock lock(mutex_);
    move_on();
  }

  std::string name(Rank rank) const { return members_.roster().name(rank); }

 private:
  static constexpr std::chrono::microseconds kDevicePollInterval{20};

  struct Registry {
    std::mutex mutex;
    std::set<LocalGroup*> groups;
  };

  static Registry& registry() {
    static Registry& shared = *new Registry;  // A group may outlive any static object.
    return shared;
  }

  // This group's turn on a device may come after a call of another, which no thread is waiting for.
  void move_others_on() {
    const std::scoped_lock lock(registry().mutex);
    for (LocalGroup* const other : registry().groups) {
      if (other == this) continue;
      if (const std::unique_lock held(other->mutex_, std::try_to_lock); held) other->move_on();
    }
  }

  bool needs_polling() {
    return std::ranges::any_of(members_.all(),
                               [](const auto& entry) { return entry.second.needs_polling(); });
  }

  // It wakes no one: waiters would keep waking each other, and each looks again soon by itself.
  void move_on() {
    for (auto& [rank, member] : members_.all()) {
      if (member.needs_polling()) member.resume();
    }
    while (members_.deliver_some()) {
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  collective::LocalMembers members_;
  std::chrono::steady_clock::time_point last_tick_;
};

class LocalCall final : public OngoingCall {
 public:
  // What the group's request shares with it.
  struct Progress {
    std::unique_ptr<Buffer> discovered;
    client::Outcome outcome;
    std::atomic<bool> ended = false;
  };

  explicit LocalCall(std::shared_ptr<LocalGroup> group) : group_(std::move(group)) {}

  bool has_ended() override {
    if (!progress->ended) group_->poll();
    return progress->ended;
  }

  client::Outcome wait() override {
    group_->wait_until([this] {
      if (progress->ended && progress->discovered) discovered = std::move(progress->discovered);
      return progress->ended.load();
    });
    return progress->outcome;
  }

  const std::shared_ptr<Progress> progress = std::make_shared<Progress>();

 private:
  std::shared_ptr<LocalGroup> group_;
};

class LocalCommunicator final : public Communicator {
 public:
  LocalCommunicator(std::shared_ptr<LocalGroup> group, DevicePointer device, Rank rank)
      : group_(std::move(group)), device_(std::move(device)), rank_(rank) {}

  ~LocalCommunicator() override {
    group_->act(rank_, [](Member& member) { member.leave([] {}); });
  }

  void wait_until_joined() override {}

  std::shared_ptr<OngoingCall> start(CallRequest call) override {
    auto ongoing = std::make_shared<LocalCall>(group_);
    const auto progress = ongoing->progress;
    const auto allocate = [progress, device = device_](std::uint64_t size_bytes) {
      if (size_bytes > 0) progress->discovered = device->backend->allocate(device->id, size_bytes);
      return Region{progress->discovered.get(), 0, size_bytes};
    };
    const auto done = [progress, owners = std::move(call.owners)](collective::Completion end) {
      progress->outcome = {std::move(end.failure), end.call.dtype, std::move(end.call.shape),
                           std::move(end.call.outputs)};
      progress->ended = true;
    };
    group_->act(rank_, [&](Member& member) {
      member.start({std::move(call.declaration), std::move(call.operands), allocate, done});
    });
    return ongoing;
  }

  void leave() override {
    const auto left = std::make_shared<bool>(false);
    group_->act(rank_, [&](Member& member) { member.leave([left] { *left = true; }); });
    group_->wait_until([&] { return *left; });
  }

  void abort(const std::string& why) override {
    group_->act(rank_, [&](Member& member) {
      member.fail(Error(ErrorKind::kPeer, group_->name(rank_), " ", why));
    });
  }

  std::optional<Error> failure() override {
    std::optional<Error> why;
    group_->act(rank_, [&](const Member& member) { why = member.failure(); });
    return why;
  }

 private:
  std::shared_ptr<LocalGroup> group_;
  DevicePointer device_;
  Rank rank_;
};

}  // namespace

std::shared_ptr<Communicator> remote_communicator(const DevicePointer& device,
                                                  const collective::Roster& roster, Rank rank) {
  return std::make_shared<RemoteCommunicator>(device, roster, rank);
}

std::vector<std::shared_ptr<Communicator>> local_communicators(
    const std::vector<DevicePointer>& devices, const collective::Roster& roster) {
  std::map<Rank, Backend*> backends;
  for (Rank rank = 0; rank < devices.size(); ++rank) backends[rank] = devices[rank]->backend.get();
  const auto group = std::make_shared<LocalGroup>(backends, roster);
  std::vector<std::shared_ptr<Communicator>> communicators(devices.size());
  for (Rank rank = 0; rank < devices.size(); ++rank)
    communicators[rank] = std::make_shared<LocalCommunicator>(group, devices[rank], rank);
  return communicators;
}

}  // namespace teletensor::detail
