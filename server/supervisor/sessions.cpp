#include "server/supervisor/sessions.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "shared/base/error.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

std::string server_name_of(const SessionRecord& record) {
  return record.id + ".teletensor.invalid";
}

std::string peer_name_of(const SessionRecord& record) {
  return record.id + ".peers.teletensor.invalid";
}

}  // namespace

Sessions::Sessions(net::EventLoop& loop, std::vector<std::string> worker_arguments,
                   Dialler& dialler)
    : loop_(loop), worker_arguments_(std::move(worker_arguments)), dialler_(dialler) {}

SessionRecord& Sessions::spare() {
  if (!records_.empty() && records_.back().id.empty()) return records_.back();
  auto worker = std::make_unique<WorkerProcess>(loop_, worker_arguments_);
  const auto record = records_.insert(records_.end(), {.worker = std::move(worker)});
  // A spare that dies is replaced only when one is needed, so a broken backend can't cause a loop.
  tasks_.add(record->worker->exited()
                 .then([this, record](const std::string& reason) {
                   if (!record->id.empty()) {
                     spdlog::info("session {} of {} ended: {}", record->id, record->user, reason);
                   } else if (!closing_ && !record->worker->pin().empty()) {
                     spdlog::warn("lost the spare worker: {}", reason);
                   }
                   return kj::evalLast([] {});  // Those who await its readiness hear first.
                 })
                 .then([this, record] {
                   records_.erase(record);
                   if (closing_ && records_.empty()) emptied_.ring();
                 }));
  return *record;
}

std::vector<std::string> Sessions::warm_up() {
  WorkerProcess& worker = *spare().worker;
  try {
    loop_.run(worker.ready());
  } catch (const kj::Exception& error) {
    throw Error(ErrorKind::kRuntime, error.getDescription().cStr());
  }
  if (!worker.why_no_libtorch().empty())
    spdlog::warn("PyTorch clients will be refused: {}", printable(worker.why_no_libtorch()));
  return worker.devices();
}

kj::Promise<Ticket> Sessions::open(SessionRecord request, std::uint64_t memory_limit_bytes) {
  if (closing_) return net::disconnected("it is shutting down");
  const auto in_use = [](const SessionRecord& record) { return !record.id.empty(); };
  if (std::cmp_greater_equal(std::ranges::count_if(records_, in_use), kMaxSessions)) {
    return net::disconnected(concat("it already has ", kMaxSessions, " sessions"));
  }
  SessionRecord& record = spare();
  request.id = to_hex(net::random_bytes(8));
  request.started = std::chrono::steady_clock::now();
  request.worker = std::move(record.worker);
  record = std::move(request);
  spdlog::info("session {} of {} started from {} in process {}", record.id, record.user,
               record.peer, record.worker->pid());

  // The worker reads this once it has loaded, and from then on gives up by itself if nobody comes.
  Ticket ticket{server_name_of(record), net::random_bytes(32), {}};
  record.worker->start({ticket.secret, memory_limit_bytes, concat(dialler_.own_address()),
                        peer_name_of(record), std::bind_front(&Sessions::dial, this)});
  // Loading the next spare takes a core for a while, so the new session's handshake goes first.
  tasks_.add(loop_.after(100ms).then([this] {
    if (!closing_) spare();
  }));
  return record.worker->ready().then([&worker = *record.worker, ticket]() mutable {
    ticket.pin = worker.pin();
    return ticket;
  });
}

bool Sessions::hand_over(std::string_view server_name, int socket, std::string_view already_read) {
  for (const SessionRecord& record : records_) {
    const bool from_peer = peer_name_of(record) == server_name;
    if (record.id.empty() || (!from_peer && server_name_of(record) != server_name)) continue;
    record.worker->hand_over(socket, already_read, from_peer);
    return true;
  }
  return false;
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

void Sessions::end_revoked(const Records& records) {
  for (const SessionRecord& record : records_) {
    if (!record.id.empty() && records.user_with(record.token_hash) == nullptr) {
      record.worker->end("the operator revoked this link");
    }
  }
}

kj::Promise<void> Sessions::end_all(const std::string& reason) {
  closing_ = true;
  if (records_.empty()) return kj::READY_NOW;
  for (const SessionRecord& record : records_) record.worker->end(reason);
  return emptied_.next();
}

}  // namespace teletensor::server
