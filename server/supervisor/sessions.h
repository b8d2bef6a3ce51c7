// Sessions keeps the server's workers: one spare that is loaded ahead of need, and one for each
// session that is not parked. parking.cpp has its rules for parking and waking.
#pragma once

#include <chrono>
#include <deque>
#include <list>
#include <map>

#include "server/cluster/dialler.h"
#include "server/ipc/ledger.h"
#include "server/settings/server_settings.h"
#include "server/supervisor/kernel_caches.h"
#include "server/supervisor/parked_sessions.h"
#include "server/supervisor/worker_process.h"

namespace teletensor::server {

struct SessionRecord {
  // Of a session, and not the spare.
  const Ledger::Row& memory() const { return ledger->row(row); }
  std::chrono::seconds age() const {
    return std::chrono::floor<std::chrono::seconds>(std::chrono::steady_clock::now() - started);
  }

  std::string id;  // Empty while the worker is the spare.
  std::string user;
  std::string token_hash;
  std::string secret_hash;
  std::string peer;
  std::chrono::steady_clock::time_point started;
  Limits limits;
  std::int64_t expires_at = 0;         // As in User.
  std::vector<std::uint32_t> devices;  // As they were offered to the worker.
  std::shared_ptr<const Ledger> ledger;
  std::size_t row = 0;
  std::unique_ptr<WorkerProcess> worker;
  std::filesystem::path folder;  // The worker's own.

  bool is_waking = false;     // Its parked file is still the one that counts.
  bool is_dismissed = false;  // Someone has ended it, so nothing of it is kept.
  std::string why_it_stays;   // Since it was last to be parked.
  std::chrono::steady_clock::time_point next_parking;
};

// A session as its user and the operator see it, with a worker or without.
struct SessionView {
  std::string id;
  std::string user;
  std::string peer;
  std::chrono::seconds age{};
  std::uint64_t memory_bytes = 0;  // On its devices.
  std::uint64_t disk_bytes = 0;
  std::string state;
  std::string progress;
  bool has_worker = false;
  WorkerProcess::Usage usage;
};

// What has become of a session, as in the schema's `Fate`.
struct Fate {
  enum class Kind : std::uint8_t { kEnded, kParked, kAwake } kind = Kind::kEnded;
  std::string reason;
};

struct Ticket {
  std::string server_name;
  std::string secret;
  std::string pin;
};

// What the sessions that have ended have added up to.
struct Totals {
  std::uint64_t sessions = 0;
  WorkerProcess::Usage usage;
};

class Sessions {
 public:
  Sessions(net::EventLoop& loop, const StateFolder& state,
           std::vector<std::string> worker_arguments, const ServerSettings& settings,
           Dialler& dialler);

  // Waits for the first worker. With GPUs, one tries them first. Throws if they can't be served.
  const WorkerProcess& warm_up();
  const std::vector<std::string>& devices() const { return devices_; }

  // The user is one of the records'. Fails with the reason if no session can start. A client from
  // before version 5 of the protocol can't wake a session.
  kj::Promise<Ticket> open(const Records& records, const User& user, const std::string& token_hash,
                           const std::string& peer, bool can_wake);

  // How busy each of the server's devices is. The supervisor loads no driver, so the spare measures
  // that. If it doesn't within 3 s, only the names are set.
  kj::Promise<std::vector<net::DeviceLoad>> measure(std::chrono::milliseconds waited = {});
  // Of those, the user's, with the user's share.
  std::vector<net::DeviceLoad> share_of(const User& user,
                                        const std::vector<net::DeviceLoad>& loads) const;
  Limits limits_of(const User& user) const {
    return limits_in_force(user.name, user.limits, defaults_);
  }

  // Passes a connection to the worker that its TLS server name leads to, if there is one.
  bool hand_over(std::string_view server_name, int socket, std::string_view already_read);
  // Why the session whose secret has that hash has ended.
  std::string end_reason(std::string_view secret_hash) const;
  Fate inquire(std::string_view secret_hash, wire::Gate::Wish wish);

  // Ends those whose ids start with that text, or with "all" each, among the user's if one is
  // named. Throws unless an id matches just one. Resolves when they are gone.
  kj::Promise<void> end(std::string_view id, const std::optional<std::string>& user,
                        const std::string& reason);
  // Ends those whose links are gone, and takes on new expiry times.
  void follow(const Records& records);
  // Refuses new sessions, and tells the clients. Resolves when they have all ended, or been
  // parked since they were unused.
  kj::Promise<void> drain(std::chrono::seconds deadline);
  bool is_draining() const { return draining_; }
  // Resolves when each session is parked, or can't be. No other starts.
  kj::Promise<void> park_all();
  // Resolves when every worker is gone.
  kj::Promise<void> end_all(const std::string& reason);

  // Without the spare.
  std::vector<const SessionRecord*> all() const;
  std::vector<SessionView> views() const;
  bool is_worker(int pid) const;
  const std::map<std::string, Totals>& ended_by_user() const { return ended_by_user_; }

 private:
  static constexpr const char* kRevoked = "the operator revoked this link";
  static constexpr const char* kExpired = "your invitation has expired";

  SessionRecord& spare();
  SessionRecord& add_spare(std::unique_ptr<WorkerProcess> worker, std::filesystem::path folder);
  std::unique_ptr<WorkerProcess> start_worker(const std::filesystem::path& folder);
  WorkerProcess::Services services_for(const SessionRecord& record);
  void wait_until_ready(WorkerProcess& worker);
  bool has_gpus() const { return !devices_.empty() && !devices_.front().starts_with("cpu"); }
  bool keeps_kernels(const SessionRecord& record) const {
    return has_gpus() && record.limits.cache_bytes.value_or(0) != 0;
  }
  void record_end(const SessionRecord& record, const std::string& reason);
  std::optional<std::string> refusal(const SessionRecord& wanted) const;
  std::vector<std::uint32_t> devices_for(const User& user) const;
  void open_row(SessionRecord& record) const;
  SessionRecord& give_to_spare(SessionRecord wanted);
  void start(const SessionRecord& record, std::size_t user_number, bool keep_order);
  SessionRecord* find(const std::string& id);
  kj::Promise<void> enforce_limits();
  kj::Promise<void> until_none();
  kj::Promise<Descriptor> dial(const std::string& address, const std::string& server_name);

  void note_end(const std::string& secret_hash, const std::string& reason);
  void follow_parked(const Records& records);
  void park_those_due();
  void park(SessionRecord& record, wire::Urgency urgency);
  bool is_unused(const SessionRecord& record) const;
  kj::Promise<void> until_parked(const std::string& id);
  kj::Promise<bool> make_room(const std::string& asker, std::uint32_t device, bool is_quota,
                              std::vector<std::string> tried);
  void write_record(const SessionRecord& record, std::optional<std::string> outcome);
  bool keep_on_disk(const SessionRecord& record, const std::string& reason);
  // Throws why it can't be woken now.
  void wake(const ParkedRecord& parked);
  kj::Promise<void> tend_parked();
  void drop_parked(const std::string& id, const std::string& reason);

  net::EventLoop& loop_;
  const StateFolder& state_;
  std::vector<std::string> worker_arguments_;
  Limits defaults_;
  std::chrono::seconds park_after_;
  Dialler& dialler_;
  KernelCaches kernels_{state_};
  ParkedSessions parked_{state_};
  std::vector<std::string> devices_;
  std::list<SessionRecord> records_;
  std::deque<std::pair<std::string, std::string>>
      end_reasons_;  // The latest, by the secret's hash.
  std::map<std::string, Totals> ended_by_user_;
  bool draining_ = false;
  bool owner_only_ = false;
  bool closing_ = false;
  net::AsyncSignal emptied_;
  net::Tasks tasks_;
};

}  // namespace teletensor::server
