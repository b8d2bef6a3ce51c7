// A MemoryBudget limits what a session's backend reserves on its devices: its tensors, its scratch,
// and the freed memory that it keeps for reuse. Quota counts only the tensors. This holds all of a
// user's sessions together to a little more than that limit, and takes freed memory from one for
// another that needs it. It is used by the executor's thread.
#pragma once

#include "server/worker/quota.h"
#include "shared/base/error.h"

namespace teletensor::server {

class MemoryBudget {
 public:
  // Waits for the supervisor to park an unused session that holds memory on the device, and says
  // whether it has. With `is_quota` only the user's own sessions would help.
  using AskForRoom = std::function<bool(DeviceId device, bool is_quota)>;

  MemoryBudget(Backend& backend, const Quota& quota, AskForRoom ask_for_room);

  // Claims that much from the quota, and runs an op or an allocation that takes it. If memory runs
  // out and another session can be parked, it tries again, unless the action has begun and can't
  // be repeated.
  template <class CanRepeat, class Action>
  void with_room(DeviceId device, std::uint64_t size_bytes, const CanRepeat& can_repeat,
                 const Action& action) {
    for (;;) {
      bool has_begun = false;
      try {
        quota_.claim(device, size_bytes);
        Account& account = accounts_[std::size_t(device)];
        account.unexamined_bytes += size_bytes;
        if (account.unexamined_bytes >= kExamineBytes) examine(device, size_bytes);
        has_begun = true;
        return action();
      } catch (const std::exception&) {
        if (current_error().kind() != ErrorKind::kOutOfMemory || (has_begun && !can_repeat()) ||
            !have_another_parked(device, size_bytes))
          throw;
      }
    }
  }
  // For when that much has not fitted. Says whether a session has gone.
  bool have_another_parked(DeviceId device, std::uint64_t size_bytes);

  // After each batch. It tells the user's other sessions what this one has, and heeds their wishes.
  void publish();
  // Gives the freed memory back to the devices.
  void trim();
  void reset_peak(DeviceId device);

  // The results of a `memory` wait.
  std::vector<Result> report(DeviceId device);

 private:
  // Asking the backend takes as long as a small op does, so it is asked this often, and at a
  // batch's first op.
  static constexpr std::uint64_t kExamineBytes = std::uint64_t{16} << 20;

  struct Account {
    std::uint64_t unexamined_bytes = kExamineBytes;
    std::optional<std::uint64_t> cap_bytes;
    // What the other sessions have kept of their freed memory, though they were asked for it.
    std::uint64_t unreleasable_bytes = 0;
  };

  MemoryUse measure(DeviceId device);
  void examine(DeviceId device, std::uint64_t size_bytes);
  void wait_for_others_to_trim(DeviceId device);

  Backend& backend_;
  const Quota& quota_;
  AskForRoom ask_for_room_;
  std::vector<Account> accounts_;
};

}  // namespace teletensor::server
