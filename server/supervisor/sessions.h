// The server's workers: one spare that is loaded ahead of need, and one for each session.
#pragma once

#include <chrono>
#include <list>

#include "server/cluster/dialler.h"
#include "server/supervisor/state_folder.h"
#include "server/supervisor/worker_process.h"

namespace teletensor::server {

inline constexpr std::size_t kMaxSessions = 64;

struct SessionRecord {
  std::string id;  // Empty while the worker is the spare.
  std::string user;
  std::string token_hash;
  std::string peer;
  std::chrono::steady_clock::time_point started;
  std::unique_ptr<WorkerProcess> worker;
};

struct Ticket {
  std::string server_name;
  std::string secret;
  std::string pin;
};

class Sessions {
 public:
  Sessions(net::EventLoop& loop, std::vector<std::string> worker_arguments, Dialler& dialler);

  // Waits for the first worker, and returns the names of its devices.
  std::vector<std::string> warm_up();

  // `request` has everything but the id, the time and the worker. Fails with the reason if no
  // session can start.
  kj::Promise<Ticket> open(SessionRecord request, std::uint64_t memory_limit_bytes);

  // Passes a connection to the worker that its TLS server name leads to, if there is one.
  bool hand_over(std::string_view server_name, int socket, std::string_view already_read);

  void end_revoked(const Records& records);
  // Resolves when every worker is gone.
  kj::Promise<void> end_all(const std::string& reason);

  const std::list<SessionRecord>& all() const { return records_; }

 private:
  SessionRecord& spare();
  kj::Promise<Descriptor> dial(const std::string& address, const std::string& server_name);

  net::EventLoop& loop_;
  std::vector<std::string> worker_arguments_;
  Dialler& dialler_;
  std::list<SessionRecord> records_;
  bool closing_ = false;
  net::Bell emptied_;
  net::Tasks tasks_;
};

}  // namespace teletensor::server
