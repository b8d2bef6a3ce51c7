// A WorkerProcess is the supervisor's handle on one worker process.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "schema/local.capnp.h"
#include "server/ipc/channel.h"
#include "server/supervisor/child_process.h"
#include "shared/base/findings.h"
#include "shared/net/device_load.h"

namespace teletensor::server {

class WorkerProcess {
 public:
  // Connects to another worker, or fails with the reason why not.
  using Dial = std::function<kj::Promise<Descriptor>(const std::string& address,
                                                     const std::string& server_name)>;

  // What a session's worker may ask of the supervisor.
  struct Services {
    Dial dial;
    // As `needsRoom` in the schema. Resolves with whether a session has gone.
    std::function<kj::Promise<bool>(std::uint32_t device, bool is_quota)> make_room;
    std::function<void()> note_woken;
    // This program is started with these as the session's compiler, and as its keeper.
    std::vector<std::string> compiler_arguments;
    std::vector<std::string> keeper_arguments;
  };

  // As the worker last said.
  struct Activity {
    std::chrono::seconds idleness{};
    std::chrono::seconds absence{};  // Of its client.
    bool is_connected = true;
    bool is_detached = false;
    std::uint64_t replays_done = 0;
    std::uint64_t replays = 0;
    std::optional<std::string> outcome;  // Of a detached one: its failure, or empty for none.
  };

  enum class Parting : std::uint8_t { kNone, kEnded, kParked };

  // As the worker last said. Bytes are to and from its client.
  struct Usage {
    Usage& operator+=(const Usage& other);

    std::uint64_t ops = 0;
    std::uint64_t sent_bytes = 0;
    std::uint64_t received_bytes = 0;
  };

  struct Found {
    Finding grade;
    std::string subject;
    std::string text;
  };

  // Starts this same program with `arguments`. Destroying the handle kills the process.
  WorkerProcess(net::EventLoop& loop, std::vector<std::string> arguments);
  ~WorkerProcess();

  // Resolves when the backend is loaded; fails with the reason if it never will be.
  kj::Promise<void> ready() { return ready_.addBranch(); }
  // Resolves when the process is gone, with why, for the log.
  kj::Promise<std::string> exited();

  // Has a spare that is ready try its devices, in place of a session.
  kj::Promise<std::vector<Found>> self_test();
  // Resolves when the process is gone. If it has crashed or run out of time, the last one says so.
  kj::Promise<std::vector<Found>> findings(std::chrono::seconds limit);

  // The loads of a spare's devices, if it has told them in the last moment. Otherwise this asks it
  // for them.
  std::optional<std::vector<net::DeviceLoad>> fresh_loads();

  void give_cache(const Descriptor& file, std::uint64_t capacity_bytes);
  void give_parked_session(const Descriptor& file);
  void start(const std::function<void(wire::SessionStart::Builder)>& fill, int ledger,
             Services services);
  // Has the worker write its session to the file and exit. If it stays, the callback gets why, or
  // nothing if it is only in use after all.
  void park(wire::Urgency urgency, const Descriptor& file, std::uint64_t most_bytes,
            std::function<void(const std::string&)> on_stay);
  // Has the worker pass it on to its client.
  void tell(const std::string& notice);
  void hand_over(int socket, std::string_view already_read, bool from_peer);
  // Has the worker tell its client why and exit, and kills it if it hasn't within a second.
  void end(const std::string& reason);
  void kill();

  int pid() const { return process_->pid(); }
  // Whether that is the worker, or one of its helpers.
  bool has_process(int pid) const;
  const std::string& pin() const { return pin_; }
  const std::vector<std::string>& devices() const { return devices_; }
  const std::string& why_no_libtorch() const { return why_no_libtorch_; }
  const std::string& protections() const { return protections_; }
  const std::string& weaknesses() const { return weaknesses_; }
  bool can_read_key() const { return can_read_key_; }
  const std::vector<std::uint32_t>& device_order() const { return device_order_; }
  const Usage& usage() const { return usage_; }
  std::uint64_t host_memory_bytes() const;
  bool is_running() const { return process_->is_running(); }
  const Activity& activity() const { return activity_; }
  bool is_connected() const { return activity_.is_connected; }
  bool is_parking() const { return on_stay_ != nullptr; }
  // Whether its reports, which come every second, have stopped for long.
  bool is_silent() const;
  // What it has said of its own exit.
  Parting parting() const { return parting_; }
  bool is_ending() const { return is_being_killed_ || !is_running(); }

 private:
  kj::Promise<void> listen();
  void dial(std::uint64_t number, const std::string& address, const std::string& server_name);
  void heed(wire::FromWorker::Reader message, const Descriptor& attached);
  void note_usage(wire::FromWorker::Usage::Reader usage);
  void make_room(wire::FromWorker::NeedsRoom::Reader need);
  using Helpers = std::vector<std::unique_ptr<ChildProcess>>;
  void start_helper(Helpers& running, const std::vector<std::string>& arguments,
                    const Descriptor& socket);
  kj::Promise<void> stop_helpers();
  void kill_after(std::chrono::seconds after);
  std::string describe_exit() const;

  net::EventLoop& loop_;
  kj::Own<Channel> channel_;
  std::unique_ptr<ChildProcess> process_;
  Helpers compilers_;
  Helpers keepers_;

  std::string pin_;
  std::vector<std::string> devices_;
  std::string why_no_libtorch_;
  std::string protections_;
  std::string weaknesses_;
  bool can_read_key_ = false;
  std::vector<std::uint32_t> device_order_;
  std::vector<Found> findings_;
  std::vector<net::DeviceLoad> loads_;
  std::optional<std::chrono::steady_clock::time_point> measured_at_;
  bool is_measuring_ = false;
  Usage usage_;
  Activity activity_;
  std::chrono::steady_clock::time_point last_heard_;
  Parting parting_ = Parting::kNone;
  std::string reason_;
  bool is_being_killed_ = false;
  Services services_;  // Empty until it has a session.
  std::function<void(const std::string&)> on_stay_;
  bool is_making_room_ = false;
  std::size_t dials_ = 0;

  kj::Own<kj::PromiseFulfiller<void>> became_ready_;
  kj::ForkedPromise<void> ready_ = nullptr;
  kj::ForkedPromise<void> gone_ = nullptr;
  net::Tasks tasks_;
};

}  // namespace teletensor::server
