#include "server/supervisor/sessions.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "server/cache/cache_file.h"
#include "shared/base/error.h"
#include "shared/net/rpc_connection.h"
#include "shared/ops/bytes.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMaxEndReasons = 1024;
constexpr auto kCheckInterval = 250ms;
// The ranks of one job connect within this time, and must agree on which device is which.
constexpr auto kTogetherTime = 10s;

std::string server_name_of(const std::string& id) { return id + ".teletensor.invalid"; }
std::string peer_name_of(const std::string& id) { return id + ".peers.teletensor.invalid"; }

}  // namespace

Sessions::Sessions(net::EventLoop& loop, const StateFolder& state,
                   std::vector<std::string> worker_arguments, const ServerSettings& settings,
                   Dialler& dialler)
    : loop_(loop),
      state_(state),
      worker_arguments_(std::move(worker_arguments)),
      defaults_(settings.limits),
      park_after_(settings.park_after),
      dialler_(dialler) {
  tasks_.add(enforce_limits());
  follow_parked(state_.read());
  tasks_.add(tend_parked());
}

std::vector<const SessionRecord*> Sessions::all() const {
  std::vector<const SessionRecord*> sessions;
  for (const SessionRecord& record : records_) {
    if (!record.id.empty()) sessions.push_back(&record);
  }
  return sessions;
}

SessionRecord* Sessions::find(const std::string& id) {
  const auto found = std::ranges::find(records_, id, &SessionRecord::id);
  return found != records_.end() && !id.empty() ? &*found : nullptr;
}

bool Sessions::is_worker(int pid) const {
  return std::ranges::any_of(
      records_, [pid](const SessionRecord& record) { return record.worker->has_process(pid); });
}

SessionRecord& Sessions::spare() {
  if (!records_.empty() && records_.back().id.empty()) return records_.back();
  std::filesystem::path folder = kernels_.new_worker_folder();
  auto worker = start_worker(folder);
  return add_spare(std::move(worker), std::move(folder));
}

std::unique_ptr<WorkerProcess> Sessions::start_worker(const std::filesystem::path& folder) {
  std::vector<std::string> arguments = worker_arguments_;
  arguments.push_back("--own-folder=" + folder.native());
  return std::make_unique<WorkerProcess>(loop_, std::move(arguments));
}

WorkerProcess::Services Sessions::services_for(const SessionRecord& record) {
  const auto helper = [this](const char* command, const std::vector<std::string>& more) {
    std::vector<std::string> arguments = worker_arguments_;
    arguments.front() = command;
    arguments.insert(arguments.end(), more.begin(), more.end());
    return arguments;
  };
  const std::string& id = record.id;
  return {std::bind_front(&Sessions::dial, this),
          [this, id](std::uint32_t device, bool is_quota) {
            return make_room(id, device, is_quota, {});
          },
          [this, id] {
            SessionRecord* const woken = find(id);
            if (woken != nullptr && std::exchange(woken->is_waking, false)) parked_.remove(id);
          },
          helper("compiler", {"--kind=" + devices_.front().substr(0, devices_.front().find(':')),
                              "--graphs=" + state_.graphs_path(record.user).native(),
                              concat("--keep=", record.limits.cache_bytes.value_or(0))}),
          helper("keeper", {"--folder=" + state_.store_path(record.user).native(),
                            concat("--keep=", record.limits.store_bytes.value_or(0))})};
}

SessionRecord& Sessions::add_spare(std::unique_ptr<WorkerProcess> worker,
                                   std::filesystem::path folder) {
  const auto record =
      records_.insert(records_.end(), {.worker = std::move(worker), .folder = std::move(folder)});
  // A spare that dies is replaced only when one is needed, so a broken backend can't cause a loop.
  tasks_.add(record->worker->exited()
                 .then([this, record](const std::string& reason) {
                   kernels_.take_back(keeps_kernels(*record) ? record->user : "", record->row,
                                      record->folder);
                   if (!record->id.empty()) {
                     record_end(*record, reason);
                   } else if (!closing_ && !record->worker->pin().empty()) {
                     spdlog::warn("lost the spare worker: {}", reason);
                   }
                   return kj::evalLast([] {});  // Those who await its readiness hear first.
                 })
                 .then([this, record] {
                   records_.erase(record);
                   if (closing_ && records_.empty()) emptied_.raise();
                 }));
  return *record;
}

void Sessions::record_end(const SessionRecord& record, const std::string& reason) {
  if (!keep_on_disk(record, reason)) {
    spdlog::info("session {} of {} ended: {}", record.id, record.user, reason);
    note_end(record.secret_hash, reason);
  }
  record.ledger->close_row(record.row);
  Totals& totals = ended_by_user_[record.user];
  ++totals.sessions;
  totals.usage += record.worker->usage();
}

void Sessions::note_end(const std::string& secret_hash, const std::string& reason) {
  if (end_reasons_.size() == kMaxEndReasons) end_reasons_.pop_front();
  end_reasons_.emplace_back(secret_hash, reason);
}

std::string Sessions::end_reason(std::string_view secret_hash) const {
  for (const auto& [hash, reason] : end_reasons_) {
    if (net::secrets_equal(hash, secret_hash)) return reason;
  }
  return "session expired, or the server has restarted";
}

void Sessions::wait_until_ready(WorkerProcess& worker) {
  try {
    loop_.run(worker.ready());
  } catch (const kj::Exception& error) {
    throw Error(ErrorKind::kRuntime, error.getDescription().cStr());
  }
}

const WorkerProcess& Sessions::warm_up() {
  std::filesystem::path folder = kernels_.new_worker_folder();
  auto first = start_worker(folder);
  wait_until_ready(*first);
  devices_ = first->devices();
  owner_only_ = first->can_read_key();
  if (!has_gpus()) return *add_spare(std::move(first), std::move(folder)).worker;
  // The test leaves a context on each GPU, so that worker can't be a session's.
  for (const auto& [grade, subject, text] : loop_.run(first->self_test())) {
    if (grade == Finding::kFailed) throw Error(ErrorKind::kRuntime, subject, ": ", text);
    if (grade == Finding::kWarning) spdlog::warn("{}: {}", subject, text);
  }
  kernels_.take_back("", 0, folder);
  WorkerProcess& worker = *spare().worker;
  wait_until_ready(worker);
  return worker;
}

std::optional<std::string> Sessions::refusal(const SessionRecord& wanted) const {
  if (closing_) return "it is shutting down";
  if (draining_) return "it is draining, and will then stop";
  if (owner_only_ && wanted.user != "owner") {
    return "its workers could read its key, so it admits only its owner. `teletensor doctor` there "
           "says how to confine them, and `--isolation off` admits everyone as it is";
  }
  if (wanted.devices.empty()) return "it serves none of the devices that your invitation names";
  const std::vector<const SessionRecord*> open = all();
  if (open.size() >= kMaxSessions) return concat("it already has ", kMaxSessions, " sessions");
  const auto own = std::ranges::count_if(open, [&](const SessionRecord* record) {
    return record->user == wanted.user && !record->worker->is_ending();
  });
  const std::uint64_t limit = wanted.limits.sessions.value_or(0);
  if (limit == 0 || std::cmp_less(own, limit)) return std::nullopt;
  return concat("you have ", own, " of your ", limit,
                " sessions, which `teletensor sessions` lists and ends");
}

std::vector<std::uint32_t> Sessions::devices_for(const User& user) const {
  std::vector<std::uint32_t> positions;
  for (const std::string& name : user.devices.empty() ? devices_ : user.devices) {
    const auto found = std::ranges::find(devices_, name);
    if (found != devices_.end()) positions.push_back(found - devices_.begin());
  }
  return positions;
}

void Sessions::open_row(SessionRecord& record) const {
  std::array<bool, kMaxSessions> taken{};
  for (const SessionRecord* const other : all()) {
    if (other->user != record.user) continue;
    record.ledger = other->ledger;
    taken.at(other->row) = true;
  }
  if (!record.ledger) record.ledger = std::make_shared<Ledger>(Ledger::create());
  record.row = std::ranges::find(taken, false) - taken.begin();
  record.ledger->open_row(record.row, std::strtoull(record.id.c_str(), nullptr, 16));
}

kj::Promise<Ticket> Sessions::open(const Records& records, const User& user,
                                   const std::string& token_hash, const std::string& peer,
                                   bool can_wake) {
  const std::string secret = net::random_bytes(32);
  const auto number = ByteReader(net::random_bytes(8)).get_fixed<std::uint64_t>();
  SessionRecord wanted{.id = format_session_id(number),
                       .user = user.name,
                       .token_hash = token_hash,
                       .secret_hash = net::sha256(secret),
                       .peer = peer,
                       .started = std::chrono::steady_clock::now(),
                       .limits = limits_of(user),
                       .expires_at = user.expires_at,
                       .devices = devices_for(user)};
  if (!can_wake) wanted.limits.park_seconds = 0;
  if (const std::optional<std::string> why = refusal(wanted)) {
    spdlog::warn("refused {} of {}: {}", peer, user.name, *why);
    return net::disconnected(*why);
  }
  bool keep_order = !user.devices.empty();
  for (const SessionRecord* const other : all()) {
    const std::vector<std::uint32_t>& order = other->worker->device_order();
    if (keep_order || other->user != user.name || other->age() > kTogetherTime ||
        !std::ranges::is_permutation(order, wanted.devices))
      continue;
    wanted.devices = order;
    keep_order = true;
  }
  const SessionRecord& record = give_to_spare(std::move(wanted));
  spdlog::info("session {} of {} started from {} in process {}", record.id, record.user,
               record.peer, record.worker->pid());
  start(record, &user - records.users.data(), keep_order);
  return record.worker->ready().then(
      [&worker = *record.worker, ticket = Ticket{server_name_of(record.id), secret}]() mutable {
        ticket.pin = worker.pin();
        return ticket;
      });
}

SessionRecord& Sessions::give_to_spare(SessionRecord wanted) {
  SessionRecord& record = spare();
  open_row(wanted);
  wanted.worker = std::move(record.worker);
  wanted.folder = std::move(record.folder);
  // Loading the next spare takes a core for a while, so the new session's handshake goes first.
  tasks_.add(loop_.after(100ms).then([this] {
    if (!closing_ && !draining_) spare();
  }));
  return record = std::move(wanted);
}

// The worker reads this once it has loaded, and from then on gives up by itself if nobody comes.
void Sessions::start(const SessionRecord& record, std::size_t user_number, bool keep_order) {
  const Limits& limits = record.limits;
  try {
    if (const std::uint64_t size_bytes = limits.cache_bytes.value_or(0))
      record.worker->give_cache(CacheFile::open(state_.cache_path(record.user)), size_bytes);
  } catch (const Error& error) {
    spdlog::warn("session {} has no cache: {}", record.id, error.what());
  }
  if (keeps_kernels(record)) kernels_.lend(record.user, record.row, record.folder);
  const auto fill = [&](wire::SessionStart::Builder start) {
    start.setSecretHash(net::as_data(record.secret_hash));
    start.setPeerAddress(concat(dialler_.own_address()));
    start.setPeerName(peer_name_of(record.id));
    start.setLedgerRow(record.row);
    start.setDevices(kj::arrayPtr(record.devices.data(), record.devices.size()));
    auto loads = start.initLoads(record.devices.size());
    for (const SessionRecord* const other : all()) {
      for (unsigned i = 0; i < loads.size(); ++i)
        loads.set(i, loads[i] + other->memory().held_bytes.at(record.devices[i]));
    }
    start.setKeepOrder(keep_order);
    auto amounts = start.initLimits(kLimitFields.size());
    for (unsigned i = 0; i < amounts.size(); ++i)
      amounts.set(i, (limits.*kLimitFields.at(i).member).value_or(0));
    start.setFirstCore(user_number * limits.threads.value_or(0));
  };
  record.worker->start(fill, record.ledger->descriptor(), services_for(record));
}

kj::Promise<void> Sessions::enforce_limits() {
  struct Use {
    std::uint64_t total_bytes = 0;
    std::uint64_t most_bytes = 0;
    const SessionRecord* largest = nullptr;
  };
  std::map<std::string, Use> by_user;
  for (const SessionRecord* const record : all()) {
    if (has_passed(record->expires_at)) record->worker->end(kExpired);
    if (record->limits.host_memory_bytes == 0 || record->worker->is_ending()) continue;
    Use& use = by_user[record->user];
    const std::uint64_t bytes = record->worker->host_memory_bytes();
    use = bytes >= use.most_bytes ? Use{use.total_bytes + bytes, bytes, record}
                                  : Use{use.total_bytes + bytes, use.most_bytes, use.largest};
  }
  for (const auto& [user, use] : by_user) {
    const std::uint64_t limit = use.largest->limits.host_memory_bytes.value_or(0);
    if (use.total_bytes <= limit) continue;
    use.largest->worker->end(
        concat("your sessions took ", format_bytes(use.total_bytes),
               " of host memory, over your limit of ", format_bytes(limit),
               ", and this one took the most; ask for a larger --host-memory"));
  }
  park_those_due();
  return loop_.after(kCheckInterval).then([this] { return enforce_limits(); });
}

kj::Promise<std::vector<net::DeviceLoad>> Sessions::measure(std::chrono::milliseconds waited) {
  constexpr auto kStep = 20ms;
  if (!closing_ && waited < 3s) {
    if (auto loads = spare().worker->fresh_loads(); loads && loads->size() == devices_.size())
      return *std::move(loads);
    return loop_.after(kStep).then([this, next = waited + kStep] { return measure(next); });
  }
  std::vector<net::DeviceLoad> unknown(devices_.size());
  for (std::size_t i = 0; i < unknown.size(); ++i) unknown[i].name = devices_[i];
  return unknown;
}

std::vector<net::DeviceLoad> Sessions::share_of(const User& user,
                                                const std::vector<net::DeviceLoad>& loads) const {
  std::vector<net::DeviceLoad> own;
  for (const std::uint32_t position : devices_for(user)) {
    net::DeviceLoad& load = own.emplace_back(loads.at(position));
    for (const SessionRecord* const record : all()) {
      if (record->user != user.name) continue;
      load.own_bytes += std::max<std::uint64_t>(record->memory().held_bytes.at(position),
                                                record->memory().reserved_bytes.at(position));
    }
  }
  return own;
}

bool Sessions::hand_over(std::string_view server_name, int socket, std::string_view already_read) {
  for (const SessionRecord* const record : all()) {
    const bool from_peer = peer_name_of(record->id) == server_name;
    if (!from_peer && server_name_of(record->id) != server_name) continue;
    record->worker->hand_over(socket, already_read, from_peer);
    return true;
  }
  // A peer's connection is dropped. It dials again, and by then the session's client has woken it.
  const std::string id(server_name.substr(0, server_name.find('.')));
  const ParkedRecord* const parked = parked_.find(id);
  return server_name == peer_name_of(id) && parked != nullptr && !parked->outcome;
}

// Two workers of this server need no network, and no leave from its operator.
kj::Promise<Descriptor> Sessions::dial(const std::string& address, const std::string& server_name) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    return net::disconnected("can't be reached: " + describe_errno(errno));
  Descriptor ours(ends[0]);
  const Descriptor theirs(ends[1]);
  if (hand_over(server_name, theirs.get(), "")) return ours;
  return dialler_.dial(address);
}

kj::Promise<void> Sessions::end(std::string_view id, const std::optional<std::string>& user,
                                const std::string& reason) {
  const std::string start = lowercase(id);
  std::vector<SessionView> chosen = views();
  std::erase_if(chosen, [&](const SessionView& view) {
    return (user && view.user != *user) || start.empty() ||
           (start != "all" && !view.id.starts_with(start));
  });
  if (start != "all" && chosen.size() != 1) {
    throw Error(ErrorKind::kValue,
                chosen.empty() ? "no session's id starts" : "several sessions' ids start",
                " with '", printable(start.substr(0, 16)), "'; `teletensor ",
                user ? "sessions" : "status", "` lists them");
  }
  kj::Vector<kj::Promise<void>> gone;
  for (const SessionView& view : chosen) {
    SessionRecord* const record = find(view.id);
    // Its worker may have exited a moment ago, and left it parked.
    if (record == nullptr || !record->worker->is_running()) drop_parked(view.id, reason);
    if (record == nullptr) continue;
    record->is_dismissed = true;
    record->worker->end(reason);
    gone.add(record->worker->exited().ignoreResult());
  }
  // By a later turn their records are gone too.
  return kj::joinPromises(gone.releaseAsArray()).then([this] { return loop_.after(1ms); });
}

void Sessions::follow(const Records& records) {
  for (SessionRecord& record : records_) {
    if (record.id.empty()) continue;
    if (const User* const user = records.user_with(record.token_hash)) {
      record.expires_at = user->expires_at;
    } else {
      record.is_dismissed = true;
      record.worker->end(kRevoked);
    }
  }
  follow_parked(records);
}

kj::Promise<void> Sessions::drain(std::chrono::seconds deadline) {
  draining_ = true;
  spdlog::info("draining, for up to {}", format_duration(deadline));
  for (const SessionRecord* const record : all())
    record->worker->tell(concat("it will stop within ", format_duration(deadline),
                                record->limits.park_seconds > 0
                                    ? "; your session goes on when it is started again, but if "
                                      "that may never be, save your work"
                                    : "; save your work"));
  return until_none().exclusiveJoin(loop_.after(deadline));
}

kj::Promise<void> Sessions::until_none() {
  if (all().empty()) return kj::READY_NOW;
  return loop_.after(kCheckInterval).then([this] { return until_none(); });
}

kj::Promise<void> Sessions::end_all(const std::string& reason) {
  closing_ = true;
  if (records_.empty()) return kj::READY_NOW;
  for (const SessionRecord& record : records_) record.worker->end(reason);
  return emptied_.next();
}

}  // namespace teletensor::server
