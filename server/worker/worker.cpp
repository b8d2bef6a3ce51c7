#include "server/worker/worker.h"

#include <malloc.h>
#include <sys/prctl.h>

#include <csignal>
#include <cstdlib>

#include "schema/local.capnp.h"
#include "server/ipc/channel.h"
#include "server/worker/backends.h"
#include "server/worker/session.h"
#include "shared/collective/wire.h"
#include "shared/net/mailbox.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kHandshakeTime = 10s;
constexpr auto kAttachTime = 30s;
constexpr auto kHeartbeatInterval = 1s;
constexpr auto kLingerTime = 15min;
constexpr auto kFarewellTime = 500ms;
constexpr std::size_t kMaxStrangers = 8;
constexpr std::size_t kMaxUnansweredReports = 65536;
constexpr std::uint64_t kMaxStrangerBytes = std::uint64_t{64} << 10;
constexpr std::size_t kMaxMessageBytes = std::size_t{16} << 20;

void write_devices(capnp::List<wire::Device>::Builder out, const std::vector<DeviceName>& devices) {
  for (unsigned i = 0; i < out.size(); ++i) {
    out[i].setKind(devices[i].kind);
    out[i].setIndex(devices[i].index);
  }
}

class Worker {
 public:
  Worker(net::EventLoop& loop, Channel& supervisor, Backends& backends)
      : loop_(loop), supervisor_(supervisor), backends_(backends), executor_(loop) {
    supervisor_.send<wire::FromWorker>([&](wire::FromWorker::Builder message) {
      auto ready = message.initReady();
      ready.setPin(net::as_data(key_.pin()));
      ready.setWhyNoLibtorch(backends_.why_no_libtorch());
      write_devices(ready.initDevices(backends_.devices().size()), backends_.devices());
    });
  }

  kj::Promise<void> obey_supervisor() {
    return supervisor_.receive().then([this](Packet packet) {
      const auto message = packet.get<wire::ToWorker>();
      if (message.isStart()) {
        start(message.getStart());
      } else if (message.isConnection()) {
        accept(packet.take_descriptor(), std::string(net::as_view(message.getConnection())));
      } else if (message.isPeerConnection()) {
        cluster_.accept(packet.take_descriptor(),
                        std::string(net::as_view(message.getPeerConnection())));
      } else if (message.isDialled()) {
        cluster_.dialled(message.getDialled().getNumber(), packet.take_descriptor(),
                         message.getDialled().getRefusal());
      } else {
        end(message.getEnd());
      }
      return obey_supervisor();
    });
  }

 private:
  // A connection that has been routed here, which anyone who saw the session's name can arrange.
  struct Visitor {
    std::optional<net::RpcConnection> rpc;
  };

  class Entrance final : public wire::Entrance::Server {
   public:
    Entrance(Worker& worker, Visitor& visitor) : worker_(worker), visitor_(visitor) {}

   protected:
    kj::Promise<void> attach(AttachContext context) override {
      const auto request = context.getParams();
      if (!net::secrets_equal(net::as_view(request.getSecret()), worker_.secret_) ||
          worker_.client_ != nullptr || !visitor_.rpc) {
        return net::disconnected("the ticket is not valid");
      }
      try {
        Backend& backend =
            worker_.backends_.choose(request.getBackend() != wire::Entrance::Backend::LIBTORCH);
        worker_.interpreter_ =
            std::make_unique<Interpreter>(backend, worker_.memory_limit_bytes_, worker_.cluster_,
                                          std::bind_front(&Worker::settle, &worker_));
      } catch (const Error& error) {
        context.getResults().setRefusal(error.what());
        return kj::READY_NOW;
      }
      const std::vector<DeviceName>& devices = worker_.backends_.devices();
      write_devices(context.getResults().initDevices(devices.size()), devices);
      context.getResults().setPeerAddress(worker_.peer_address_);
      context.getResults().setPeerName(worker_.peer_name_);
      context.getResults().setSession(worker_.attach(*visitor_.rpc, request.getListener()));
      return kj::READY_NOW;
    }

   private:
    Worker& worker_;
    Visitor& visitor_;
  };

  void start(wire::ToWorker::Start::Reader session) {
    secret_ = net::as_view(session.getSecret());
    memory_limit_bytes_ = session.getMemoryLimitBytes();
    peer_address_ = session.getPeerAddress();
    peer_name_ = session.getPeerName();
    tasks_.add(loop_.after(kAttachTime).then([this] {
      if (client_ == nullptr) end("the client did not attach in time");
    }));
  }

  void accept(Descriptor socket, std::string already_read) {
    if (!socket || secret_.empty() || client_ != nullptr || strangers_ == kMaxStrangers) return;
    auto stream = kj::heap<net::TlsStream>(kj::heap<net::Socket>(loop_, std::move(socket)), tls_);
    stream->limit_input(kMaxStrangerBytes);
    auto visitor = kj::heap<Visitor>();
    ++strangers_;
    auto handshake = stream->accept(std::move(already_read));
    auto served = handshake.then([this, &visitor = *visitor, stream = kj::mv(stream)]() mutable {
      return visitor.rpc
          .emplace(kj::mv(stream), kMaxMessageBytes, kj::heap<Entrance>(*this, visitor))
          .closed();
    });
    const auto is_client = [this, &visitor = *visitor] {
      return visitor.rpc && client_ == &*visitor.rpc;
    };
    // The client's connection is never destroyed: the process exits first.
    const auto leave = [this, is_client]() -> kj::Promise<void> {
      if (!is_client()) return kj::READY_NOW;
      end("the connection closed");
      return kj::NEVER_DONE;
    };
    auto deadline = loop_.after(kHandshakeTime).then([is_client]() -> kj::Promise<void> {
      return is_client() ? kj::Promise<void>(kj::NEVER_DONE) : kj::READY_NOW;
    });
    tasks_.add(served.then(kj::cp(leave), [leave](kj::Exception&&) { return leave(); })
                   .exclusiveJoin(kj::mv(deadline))
                   .attach(kj::mv(visitor), kj::defer([this] { --strangers_; })));
  }

  wire::Session::Client attach(net::RpcConnection& client, wire::Listener::Client listener) {
    client_ = &client;
    client.stream().limit_input(std::numeric_limits<std::uint64_t>::max());
    listener_ = kj::mv(listener);
    tasks_.add(beat(0, 0s));
    return kj::heap<Session>(*interpreter_, executor_, client,
                             [this](const std::string& reason) { end(reason); });
  }

  // Silence is counted in beats, so that time which this process spent stopped is not included.
  kj::Promise<void> beat(std::uint64_t heard_bytes, std::chrono::seconds silence) {
    return loop_.after(kHeartbeatInterval).then([this, heard_bytes, silence] {
      supervisor_.send<wire::FromWorker>([&](wire::FromWorker::Builder message) {
        auto usage = message.initUsage();
        usage.setOps(interpreter_->ops());
        usage.setMemoryBytes(interpreter_->used_bytes());
      });
      tasks_.add(loop_.within(kLingerTime, listener_.heartbeatRequest().send().ignoreResult()));
      if (silence >= kLingerTime) end("the client was silent for 15 minutes");
      const std::uint64_t received_bytes = client_->stream().traffic().received_bytes;
      return beat(received_bytes,
                  received_bytes == heard_bytes ? silence + kHeartbeatInterval : 0s);
    });
  }

  // These two are called on other threads.
  void dial(std::uint64_t number, const collective::Entry& peer) {
    supervisor_.send<wire::FromWorker>([&](wire::FromWorker::Builder message) {
      auto dial = message.initDial();
      dial.setNumber(number);
      dial.setAddress(peer.address);
      dial.setServerName(peer.server_name);
    });
  }

  void settle(std::uint64_t report, const collective::Completion& completion) {
    mailbox_.post([this, report, completion] {
      if (++unanswered_reports_ > kMaxUnansweredReports) end("the client ignores its reports");
      auto request = listener_.settledRequest();
      request.setReport(report);
      wire::write(request.initOutcome(), completion);
      tasks_.add(
          request.send().ignoreResult().attach(kj::defer([this] { --unanswered_reports_; })));
    });
  }

  // Says why to whoever can still hear, and exits without waiting for the op in progress.
  void end(const std::string& reason) {
    if (std::exchange(ending_, true)) return;
    supervisor_.send<wire::FromWorker>(
        [&](wire::FromWorker::Builder message) { message.setEnding(reason); });
    if (client_ == nullptr) std::_Exit(0);
    auto farewell = listener_.endedRequest();
    farewell.setReason(reason);
    tasks_.add(loop_.within(kFarewellTime, farewell.send().ignoreResult())
                   .then([] { std::_Exit(0); }, [](kj::Exception&&) { std::_Exit(0); }));
  }

  net::EventLoop& loop_;
  Channel& supervisor_;
  Backends& backends_;
  net::PrivateKey key_ = net::PrivateKey::generate();
  net::TlsContext tls_{key_};
  std::string secret_;
  std::uint64_t memory_limit_bytes_ = 0;
  std::string peer_address_;
  std::string peer_name_;
  net::Mailbox mailbox_{loop_};
  Cluster cluster_{key_, std::bind_front(&Worker::dial, this)};
  std::size_t unanswered_reports_ = 0;
  std::unique_ptr<Interpreter> interpreter_;
  Executor executor_;
  std::size_t strangers_ = 0;
  net::RpcConnection* client_ = nullptr;
  wire::Listener::Client listener_ = nullptr;
  bool ending_ = false;
  net::Tasks tasks_;
};

// Chunks and activations come and go by the megabyte. By default glibc would give their pages back
// to the kernel each time, and fault them in again a moment later.
void keep_freed_memory() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
}

}  // namespace

void run_worker(const BackendOptions& options) {
  // The closed channel also says that the supervisor is gone, but a stopped worker can't see that.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_NAME, "teletensor");  // Or `top` would list it as "exe".
  keep_freed_memory();
  net::EventLoop loop;
  Channel supervisor(loop, Descriptor(kWorkerChannelDescriptor));
  std::unique_ptr<Backends> backends;
  try {
    backends = std::make_unique<Backends>(options);
  } catch (const std::exception& error) {
    supervisor.send<wire::FromWorker>(
        [&](wire::FromWorker::Builder message) { message.setFailed(error.what()); });
    std::_Exit(1);
  }
  Worker worker(loop, supervisor, *backends);
  loop.run(worker.obey_supervisor().catch_([](kj::Exception&&) {}));
  std::_Exit(0);
}

}  // namespace teletensor::server
