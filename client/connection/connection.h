// A Connection is a session with a server. It owns a Stream, and the thread that carries that over
// TLS and reconnects. Any thread may use it.
#pragma once

#include <chrono>
#include <future>
#include <thread>

#include "client/connection/stream.h"
#include "client/connection/undo_log.h"
#include "shared/backends/backend.h"
#include "shared/net/link.h"

namespace teletensor::net {
struct Traffic;
}

namespace teletensor::client {

// A notice is the server's, and a warning is a kernel's.
enum class Event : std::uint8_t {
  kStarted,
  kSilent,
  kRecovered,
  kNotice,
  kWarning,
  kClosed,
  kLost
};

// The steps of a handshake, in order. Progress hears what each has found, once it has passed.
enum class Stage : std::uint8_t { kName, kPort, kTls, kVersions };
using Progress = std::function<void(Stage, const std::string&)>;

struct ConnectionOptions {
  bool native_backend = false;
  bool shares_failures = false;  // See Stream.
  // Called on the connection's own thread. It must not throw.
  std::function<void(Event, std::string_view)> notify = [](Event, std::string_view) {};
  Progress progress;
  // How long the server may be silent before calls that wait for it give up. Without it they wait
  // for as long as the server would keep the session.
  std::optional<std::chrono::milliseconds> silence_limit;
  Blocker blocker = [](const std::function<bool()>& wait_briefly) {
    while (!wait_briefly()) {
    }
  };
};

struct Stats {
  std::uint64_t ops = 0;
  std::uint64_t round_trips = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
};

// What a session is given when it starts.
struct Welcome {
  std::vector<DeviceName> devices;
  // How other servers reach its worker.
  std::string peer_address;
  std::string peer_name;
  std::string worker_pin;
  std::string server_pin;
  std::string id;  // As `teletensor sessions` lists it.
  std::chrono::seconds linger{};
  std::chrono::seconds park{};  // How long it is kept if it is parked, or 0 if it never will be.
  std::uint16_t protocol = 0;   // The version that both sides speak.
};

// How long a program that is ending waits for the verdict on its last ops.
inline constexpr std::chrono::seconds kFinishTime(60);

class Connection {
 public:
  // Blocks until the session is ready.
  Connection(net::Link link, const ConnectionOptions& options);
  // Waits for what it has been told to linger for, and closes.
  ~Connection();

  // Ends the session without waiting for queued work, in a second at most.
  void close();

  // For a program that is ending, even by a crash. It waits for its saves as any wait would,
  // and returns what that would have thrown.
  std::optional<Error> finish_saves();
  // For a program that is ending. It waits for the queued work while the server answers and the
  // blocker allows, and returns the failures that the program has not been told of.
  std::vector<Error> finish();

  // For what another session needs from this one. Unless it is closed, this one doesn't end before
  // the report has come on that stream, or the deadline has, or the stream is gone.
  struct Obligation {
    std::weak_ptr<Stream> stream;
    std::shared_ptr<Report> report;
    std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();
  };
  void linger_for(Obligation obligation);

  Stream& stream() { return *stream_; }
  UndoLog& undo_log() { return undo_log_; }
  std::weak_ptr<Stream> weak_stream() const { return stream_; }
  const net::Link& link() const { return link_; }
  const std::vector<DeviceName>& devices() const { return welcome_.devices; }
  const Welcome& welcome() const { return welcome_; }
  Stats stats() const;

 private:
  void carry(std::promise<void>& attached, const ConnectionOptions& options);

  net::Link link_;
  std::shared_ptr<Stream> stream_;
  UndoLog undo_log_{*stream_};
  std::shared_ptr<net::Traffic> traffic_;
  Welcome welcome_;
  std::mutex mutex_;
  std::deque<Obligation> obligations_;
  std::atomic<bool> closed_ = false;
  std::once_flag joined_;
  std::thread thread_;
};

}  // namespace teletensor::client
