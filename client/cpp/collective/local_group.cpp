#include "client/cpp/collective/local_group.h"

#include "shared/collective/local_members.h"

namespace teletensor::detail {
namespace {

using collective::Member;
using collective::Rank;

// The members of a group in this process. Whichever thread calls one does the work that follows.
class SharedMembers {
 public:
  SharedMembers(const std::map<Rank, Backend*>& backends, const collective::Roster& roster)
      : members_(roster, backends, nullptr) {
    const std::scoped_lock lock(registry().mutex);
    registry().groups.insert(this);
  }

  ~SharedMembers() {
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

 private:
  static constexpr std::chrono::microseconds kDevicePollInterval{20};

  struct Registry {
    std::mutex mutex;
    std::set<SharedMembers*> groups;
  };

  static Registry& registry() {
    static Registry& shared = *new Registry;  // A group may outlive any static object.
    return shared;
  }

  // This group's turn on a device may come after a call of another, which no thread is waiting for.
  void move_others_on() {
    const std::scoped_lock lock(registry().mutex);
    for (SharedMembers* const other : registry().groups) {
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

class LocalCall final : public client::OngoingCall {
 public:
  // The member's request shares this with it.
  struct Progress {
    client::Outcome outcome;
    std::atomic<bool> ended = false;
  };

  explicit LocalCall(std::shared_ptr<SharedMembers> members) : members_(std::move(members)) {}

  std::optional<client::Outcome> poll() override {
    if (!progress->ended) members_->poll();
    return progress->ended ? std::optional(progress->outcome) : std::nullopt;
  }

  std::optional<client::Outcome> wait_until(Clock::time_point deadline) override {
    members_->wait_until([&] { return progress->ended || Clock::now() >= deadline; });
    return poll();
  }

  const std::shared_ptr<Progress> progress = std::make_shared<Progress>();

 private:
  std::shared_ptr<SharedMembers> members_;
};

collective::Operands operands_of(const client::GroupCall& call) {
  const auto regions = [&](const std::vector<client::Place>& places, const Shape& counts) {
    std::vector<Region> all(places.size());
    for (std::size_t i = 0; i < all.size(); ++i)
      all[i] = {places[i].buffer, places[i].offset_bytes,
                counts[i] * call.declaration.item_bytes()};
    return all;
  };
  return {regions(call.inputs, call.declaration.inputs),
          regions(call.outputs, call.declaration.outputs)};
}

class LocalGroup final : public client::Group {
 public:
  LocalGroup(std::shared_ptr<const collective::Roster> roster, Rank rank,
             std::shared_ptr<SharedMembers> members, DevicePointer device)
      : Group(std::move(roster), rank), members_(std::move(members)), device_(std::move(device)) {}

  ~LocalGroup() override {
    members_->act(rank(), [](Member& member) { member.leave([] {}); });
  }

  void wait_until_joined() override {}

  std::shared_ptr<client::OngoingCall> start(client::GroupCall call) override {
    auto ongoing = std::make_shared<LocalCall>(members_);
    collective::Operands operands = operands_of(call);
    const auto done = [progress = ongoing->progress,
                       owner = std::move(call.owner)](collective::Completion end) {
      progress->outcome = {std::move(end.failure), end.call.dtype, std::move(end.call.shape),
                           std::move(end.call.outputs)};
      progress->ended = true;
    };
    members_->act(rank(), [&](Member& member) {
      member.start(
          {std::move(call.declaration), std::move(operands), std::move(call.allocate), done});
    });
    return ongoing;
  }

  void leave() override {
    const auto left = std::make_shared<bool>(false);
    members_->act(rank(), [&](Member& member) { member.leave([left] { *left = true; }); });
    members_->wait_until([&] { return *left; });
  }

  void abort(const std::string& why) override {
    members_->act(rank(), [&](Member& member) {
      member.fail(Error(ErrorKind::kPeer, roster().name(rank()), " ", why));
    });
  }

  std::optional<Error> failure() const override {
    std::optional<Error> why;
    members_->act(rank(), [&](const Member& member) { why = member.failure(); });
    return why;
  }

 private:
  std::shared_ptr<SharedMembers> members_;
  DevicePointer device_;  // Its member computes on that device's backend.
};

}  // namespace

std::vector<std::shared_ptr<client::Group>> form_local_group(
    const std::vector<DevicePointer>& devices,
    const std::shared_ptr<const collective::Roster>& roster) {
  std::map<Rank, Backend*> backends;
  for (Rank rank = 0; rank < devices.size(); ++rank) backends[rank] = devices[rank]->backend.get();
  const auto members = std::make_shared<SharedMembers>(backends, *roster);
  std::vector<std::shared_ptr<client::Group>> groups(devices.size());
  for (Rank rank = 0; rank < devices.size(); ++rank)
    groups[rank] = std::make_shared<LocalGroup>(roster, rank, members, devices[rank]);
  return groups;
}

}  // namespace teletensor::detail
