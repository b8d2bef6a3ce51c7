#include "shared/backends/gpu/runtime/launch_order.h"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <map>
#include <mutex>

namespace teletensor::gpu {
namespace {

// A launch can wait for a peer in another process, which may in turn need the thread that is held
// up here. So after this long the thread goes on.
constexpr std::chrono::seconds kLongestLaunch(10);

struct GroupLaunch {
  int present = 0;
  bool holds_up_calls = false;
};

struct Process {
  std::mutex mutex;
  std::map<int, std::list<const void*>> groups_by_gpu;  // One for each turn, the oldest first.
  std::map<std::string, int> ends_by_id;
  std::map<std::pair<std::string, std::uint64_t>, GroupLaunch> launches;
  int launches_under_way = 0;
  int blocking_calls = 0;
  std::condition_variable launched;
};

Process& process() {
  static Process& shared = *new Process;  // NCCL's threads may outlive any static object.
  return shared;
}

thread_local int locks_held = 0;

class Turn final : public Fence {
 public:
  Turn(int gpu, const void* group) {
    const std::scoped_lock lock(process().mutex);
    queue_ = &process().groups_by_gpu[gpu];
    place_ = queue_->insert(queue_->end(), group);
  }

  ~Turn() override {
    const std::scoped_lock lock(process().mutex);
    queue_->erase(place_);
  }

  bool passed() override {
    const std::scoped_lock lock(process().mutex);
    return std::all_of(queue_->begin(), place_,
                       [this](const void* group) { return group == *place_; });
  }

 private:
  std::list<const void*>* queue_;
  std::list<const void*>::iterator place_;
};

}  // namespace

std::unique_ptr<Fence> take_turn_on(int gpu, const void* group) {
  return std::make_unique<Turn>(gpu, group);
}

void BlockingCalls::lock_shared() {
  if (locks_held++ > 0) return;
  std::unique_lock lock(process().mutex);
  const auto is_clear = [] { return process().launches_under_way == 0; };
  if (!is_clear()) process().launched.wait_for(lock, kLongestLaunch, is_clear);
  ++process().blocking_calls;
}

void BlockingCalls::unlock_shared() {
  if (--locks_held > 0) return;
  const std::scoped_lock lock(process().mutex);
  --process().blocking_calls;
}

LocalEnd::LocalEnd(std::string id) : id_(std::move(id)) {
  const std::scoped_lock lock(process().mutex);
  ++process().ends_by_id[id_];
}

LocalEnd::~LocalEnd() {
  const std::scoped_lock lock(process().mutex);
  if (--process().ends_by_id[id_] == 0) process().ends_by_id.erase(id_);
}

LocalEnd::Launch::Launch(LocalEnd& end) : key_(end.id_, end.launches_++) {
  const std::scoped_lock lock(process().mutex);
  ++process().launches[key_].present;
}

LocalEnd::Launch::~Launch() {
  const std::scoped_lock lock(process().mutex);
  GroupLaunch& launch = process().launches[key_];
  if (--launch.present > 0) return;
  if (launch.holds_up_calls && --process().launches_under_way == 0) process().launched.notify_all();
  process().launches.erase(key_);
}

bool LocalEnd::Launch::may_begin() {
  const std::scoped_lock lock(process().mutex);
  GroupLaunch& launch = process().launches[key_];
  if (!launch.holds_up_calls) {
    const int ends = process().ends_by_id[key_.first];
    // A lone end's peers are in other processes, where no call of this one can hold them up.
    if (ends == 1) return true;
    if (launch.present < ends) return false;
    launch.holds_up_calls = true;
    ++process().launches_under_way;
  }
  return process().blocking_calls == 0;
}

}  // namespace teletensor::gpu
