#include "server/worker/worker.h"

#include <malloc.h>
#include <sys/prctl.h>

#include <csignal>
#include <cstdlib>

#include "server/ipc/channel.h"
#include "server/worker/backends.h"
#include "server/worker/client_listener.h"
#include "server/worker/host_memory.h"
#include "server/worker/self_test.h"
#include "server/worker/session.h"
#include "server/worker/session_config.h"
#include "shared/backends/device_list.h"
#include "shared/collective/wire.h"
#include "shared/net/mailbox.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kAttachTime = 30s;
constexpr auto kHeartbeatInterval = 1s;
// A client that has been silent this long counts as disconnected, and later gets no more
// heartbeats.
constexpr auto kAbsentTime = 10s;
constexpr auto kHeartbeatsTime = 60s;
constexpr auto kAnswerTime = 15min;
constexpr auto kFarewellTime = 500ms;
// For the cache to catch up, when a client closes right after an upload.
constexpr std::chrono::milliseconds kCachingTime = 3s;
// A session that has been idle this long gives back the freed memory that it keeps.
constexpr auto kTrimTime = 5s;
constexpr std::size_t kMaxUnansweredCalls = 65536;

void write_devices(capnp::List<wire::Device>::Builder out, const std::vector<DeviceName>& devices) {
  for (unsigned i = 0; i < out.size(); ++i) {
    out[i].setKind(devices[i].kind);
    out[i].setIndex(devices[i].index);
  }
}

void send_finding(Channel& supervisor, Finding grade, const std::string& subject,
                  const std::string& text) {
  supervisor.send<wire::FromWorker>([&](wire::FromWorker::Builder message) {
    auto finding = message.initFinding();
    finding.setGrade(std::uint8_t(grade));
    finding.setSubject(subject);
    finding.setText(text);
  });
}

class Worker {
 public:
  Worker(net::EventLoop& loop, Channel& supervisor, const Backends& backends, unsigned threads,
         const Sandbox& sandbox)
      : loop_(loop),
        supervisor_(supervisor),
        backends_(backends),
        threads_(threads),
        executor_(loop) {
    supervisor_.send<wire::FromWorker>([&](wire::FromWorker::Builder message) {
      auto ready = message.initReady();
      ready.setPin(net::as_data(key_.pin()));
      ready.setWhyNoLibtorch(backends_.why_no_libtorch());
      ready.setProtections(sandbox.protections());
      ready.setWeaknesses(sandbox.weaknesses());
      ready.setCanReadKey(sandbox.can_read_key());
      write_devices(ready.initDevices(backends_.devices().size()), backends_.devices());
    });
  }

  kj::Promise<void> obey_supervisor() {
    return supervisor_.receive().then([this](Packet packet) {
      const auto message = packet.get<wire::ToWorker>();
      Descriptor attached = packet.take_descriptor();
      if (message.isCache()) {
        cache_ = std::make_unique<CacheFile>(std::move(attached), message.getCache());
      } else if (message.isStart()) {
        start(message.getStart(), Ledger(std::move(attached)));
      } else if (message.isConnection()) {
        if (attached && config_)
          listener_.accept(std::move(attached), std::string(net::as_view(message.getConnection())));
      } else if (message.isPeerConnection()) {
        cluster_.accept(std::move(attached),
                        std::string(net::as_view(message.getPeerConnection())));
      } else if (message.isDialled()) {
        cluster_.dialled(message.getDialled().getNumber(), std::move(attached),
                         message.getDialled().getRefusal());
      } else if (message.isNotice()) {
        tell(message.getNotice());
      } else if (message.isSelfTest()) {
        tasks_.add(executor_.run([this] {
          run_self_test(backends_, std::bind_front(send_finding, std::ref(supervisor_)));
          std::_Exit(0);
        }));
      } else {
        end(message.getEnd());
      }
      return obey_supervisor();
    });
  }

 private:
  class Entrance final : public wire::Entrance::Server {
   public:
    Entrance(Worker& worker, std::weak_ptr<ClientListener::Connection> connection)
        : worker_(worker), connection_(std::move(connection)) {}

   protected:
    kj::Promise<void> attach(AttachContext context) override {
      const auto request = context.getParams();
      const std::shared_ptr<ClientListener::Connection> connection =
          connection_with(request.getSecret());
      if (!connection || worker_.session_) return invalid();
      try {
        worker_.open_session(request.getBackend() != wire::Entrance::Backend::LIBTORCH);
      } catch (const Error& error) {
        context.getResults().setRefusal(error.what());
        return kj::READY_NOW;
      }
      context.getResults().setSession(worker_.connect(*connection, request.getListener(), 0));
      worker_.describe_session(context.getResults());
      return kj::READY_NOW;
    }

    kj::Promise<void> resume(ResumeContext context) override {
      const auto request = context.getParams();
      const std::shared_ptr<ClientListener::Connection> connection =
          connection_with(request.getSecret());
      if (!connection || !worker_.session_) return invalid();
      worker_.client_knows_ = true;
      context.getResults().setSession(
          worker_.connect(*connection, request.getListener(), request.getAcknowledged()));
      context.getResults().setReceived(worker_.session_->received());
      return kj::READY_NOW;
    }

    kj::Promise<void> close(CloseContext context) override {
      if (!connection_with(context.getParams().getSecret())) return invalid();
      worker_.close();
      return kj::READY_NOW;
    }

   private:
    static kj::Exception invalid() { return net::disconnected("the ticket is not valid"); }

    std::shared_ptr<ClientListener::Connection> connection_with(capnp::Data::Reader secret) const {
      const bool valid =
          !worker_.ending_ && net::secrets_equal(net::as_view(secret), worker_.config_->secret);
      return valid ? connection_.lock() : nullptr;
    }

    Worker& worker_;
    std::weak_ptr<ClientListener::Connection> connection_;
  };

  void start(wire::SessionStart::Reader start, Ledger ledger) {
    config_ = std::make_unique<SessionConfig>(start, backends_.devices(), std::move(ledger));
    supervisor_.send<wire::FromWorker>([&](wire::FromWorker::Builder message) {
      auto order = message.initOrder(config_->devices.size());
      for (unsigned i = 0; i < order.size(); ++i) order.set(i, config_->devices[i].position);
    });
    tasks_.add(loop_.after(kAttachTime).then([this] {
      if (!session_) end("the client did not attach in time");
    }));
  }

  void open_session(bool native) {
    const BackendOptions options{config_->device_names(),
                                 config_->threads != 0 ? config_->threads : threads_};
    backend_ = backends_.make(native, options);
    interpreter_ = std::make_unique<Interpreter>(*backend_, config_->quota, cache_.get(), cluster_,
                                                 std::bind_front(&Worker::settle, this));
    tasks_.add(executor_.run([this] { config_->keep_to_cores(); }));
    // A GPU's context opens while the client is still starting. It takes memory, so it is left for
    // the first op where this may be a rank of a job, which will use another GPU.
    if (config_->devices.size() == 1 || config_->quota.is_users_only_session())
      run_between_batches([this] { backend_->warm_up({}); });
    session_ = std::make_unique<Session>(
        loop_, *interpreter_, executor_, outbox_, cache_.get(),
        Session::Hooks{
            std::bind_front(&Worker::end, this), std::bind_front(&Worker::close, this),
            [this](std::function<void()> function) { mailbox_.post(std::move(function)); }});
    tasks_.add(beat());
  }

  // For work that no client has asked for. If it fails, the next op will meet the same cause and
  // report it.
  void run_between_batches(std::function<void()> work) {
    ++chores_;
    tasks_.add(executor_
                   .run([work = std::move(work)] {
                     try {
                       work();
                     } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
                     }
                   })
                   .then([this] { --chores_; }));
  }

  void describe_session(wire::Entrance::AttachResults::Builder out) {
    write_devices(out.initDevices(config_->devices.size()), config_->device_names());
    out.setPeerAddress(config_->peer_address);
    out.setPeerName(config_->peer_name);
    out.setLingerSeconds(config_->linger.count());
    out.setHost(net::host_name());
    out.setClientPort(client_->stream().peer_port());
    write_ceilings(out.initCeilings(config_->devices.size()));
    if (cache_) out.setCacheIndex(net::as_data(cache_->take_index()));
  }

  void write_ceilings(capnp::List<std::uint64_t>::Builder out) const {
    for (unsigned i = 0; i < out.size(); ++i) out.set(i, config_->quota.ceiling_bytes(DeviceId(i)));
  }

  wire::Session::Client connect(ClientListener::Connection& connection,
                                wire::Listener::Client listener, std::uint64_t acknowledged) {
    client_ = &connection.rpc.value();  // NOLINT(*-optional-access): a call has come on it
    heard_bytes_ = 0;
    silence_ = 0s;
    listener_.admit(connection);
    outbox_.connect(kj::mv(listener));
    return session_->connect(*client_, acknowledged);
  }

  void lose_client() {
    client_ = nullptr;
    session_->disconnect();
    report_usage();
  }

  // Time is counted in beats, so that what this process spent stopped is not included.
  kj::Promise<void> beat() {
    return loop_.after(kHeartbeatInterval).then([this] {
      const std::uint64_t bytes =
          client_ != nullptr ? client_->stream().received_bytes() : heard_bytes_;
      silence_ = std::exchange(heard_bytes_, bytes) == bytes ? silence_ + kHeartbeatInterval : 0s;
      const bool active = std::exchange(batches_, session_->received()) != session_->received() ||
                          session_->is_busy();
      idleness_ = active ? 0s : idleness_ + kHeartbeatInterval;
      client_knows_ |= batches_ > 0;
      if (chores_ == 0 && (idleness_ == kTrimTime || config_->quota.owes_trim()))
        run_between_batches([this] { interpreter_->trim_memory(); });
      if (silence_ >= config_->linger) {
        end(concat("session expired, after ", format_duration(config_->linger),
                   " with no word from its client"));
      } else if (!client_knows_ && silence_ >= 2 * kAttachTime) {
        end("the client did not finish attaching");
      } else if (config_->idle != 0s && idleness_ >= config_->idle) {
        end(concat("it was idle for ", format_duration(config_->idle), ", which is your limit"));
      }
      report_usage();
      if (client_ != nullptr && silence_ < kHeartbeatsTime) send_heartbeat();
      return beat();
    });
  }

  void send_heartbeat() {
    auto request = outbox_.listener().heartbeatRequest();
    write_ceilings(request.initCeilings(config_->devices.size()));
    if (cache_) request.setCacheIndex(net::as_data(cache_->take_index()));
    tasks_.add(loop_.within(
        kAnswerTime,
        request.send().then([this](capnp::Response<wire::Listener::HeartbeatResults> answer) {
          client_knows_ = true;
          session_->acknowledge(answer.getAcknowledged());
        })));
  }

  void report_usage() {
    supervisor_.send<wire::FromWorker>([&](wire::FromWorker::Builder message) {
      auto usage = message.initUsage();
      usage.setOps(interpreter_->ops());
      usage.setConnected(client_ != nullptr && silence_ < kAbsentTime);
      usage.setSentBytes(listener_.traffic().sent_bytes);
      usage.setReceivedBytes(listener_.traffic().received_bytes);
    });
  }

  void tell(const std::string& text) {
    outbox_.send([text](wire::Listener::Client& client) {
      auto request = client.noticeRequest();
      request.setText(text);
      return request.send().ignoreResult();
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
      if (outbox_.size() >= kMaxUnansweredCalls) return end("the client ignores its reports");
      if (!completion.notice.empty()) tell(completion.notice);
      if (report == 0) return;
      outbox_.send([report, completion](wire::Listener::Client& client) {
        auto request = client.settledRequest();
        request.setReport(report);
        wire::write(request.initOutcome(), completion);
        return request.send().ignoreResult();
      });
    });
  }

  void close() { leave("the client closed it", kCachingTime); }
  void end(const std::string& reason) { leave(reason, 0ms); }

  // Says why to whoever can still hear, and exits without waiting for the op in progress.
  void leave(const std::string& reason, std::chrono::milliseconds caching_time) {
    if (std::exchange(ending_, true)) return;
    if (session_) report_usage();
    supervisor_.send<wire::FromWorker>(
        [&](wire::FromWorker::Builder message) { message.setEnding(reason); });
    if (!session_) std::_Exit(0);
    session_->stop();
    auto farewell = outbox_.listener().endedRequest();
    farewell.setReason(reason);
    tasks_.add(loop_.within(kFarewellTime, farewell.send().ignoreResult())
                   .catch_([](kj::Exception&&) {})
                   .then([this, caching_time] { return exit_once_cached(caching_time); }));
  }

  kj::Promise<void> exit_once_cached(std::chrono::milliseconds time_left) {
    constexpr auto kStep = 20ms;
    if (time_left <= 0ms || !interpreter_->is_caching()) std::_Exit(0);
    return loop_.after(kStep).then(
        [this, rest = time_left - kStep] { return exit_once_cached(rest); });
  }

  net::EventLoop& loop_;
  Channel& supervisor_;
  const Backends& backends_;
  unsigned threads_;
  net::PrivateKey key_ = net::PrivateKey::generate();
  net::Mailbox mailbox_{loop_};
  Cluster cluster_{key_, std::bind_front(&Worker::dial, this)};
  ClientListener listener_{
      loop_, key_,
      [this](const std::weak_ptr<ClientListener::Connection>& connection)
          -> capnp::Capability::Client { return kj::heap<Entrance>(*this, connection); },
      std::bind_front(&Worker::lose_client, this)};
  Executor executor_;
  Outbox outbox_;

  std::unique_ptr<CacheFile> cache_;
  std::unique_ptr<SessionConfig> config_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Interpreter> interpreter_;
  std::unique_ptr<Session> session_;

  net::RpcConnection* client_ = nullptr;
  bool client_knows_ = false;  // That it has a session, and so can come back to it.
  std::uint64_t heard_bytes_ = 0;
  std::chrono::seconds silence_{};
  std::uint64_t batches_ = 0;
  std::chrono::seconds idleness_{};
  std::size_t chores_ = 0;  // That the executor has yet to finish.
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

void run_gpu_probe(const std::vector<DeviceName>& devices) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  net::EventLoop loop;
  Channel supervisor(loop, Descriptor(kWorkerChannelDescriptor));
  try {
    choose_devices(devices);
    send_finding(supervisor, Finding::kOk, "devices", "the driver finds them");
  } catch (const Error& error) {
    send_finding(supervisor, Finding::kFailed, "devices", printable(error.what()));
  }
  std::_Exit(0);
}

void run_worker(const BackendOptions& options, Isolation isolation, const SandboxPaths& paths) {
  // The closed channel also says that the supervisor is gone, but a stopped worker can't see that.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_NAME, "teletensor");  // Or `top` would list it as "exe".
  std::signal(SIGXFSZ, SIG_IGN);     // A cache that may not grow is only full.
  keep_freed_memory();
  volunteer_for_oom_killer();
  const auto kernel_folder =
      paths.own_folder.empty() ? std::filesystem::path() : paths.own_folder / kKernelFolder;
  Sandbox sandbox(isolation, load_plugins(options.devices, kernel_folder), paths);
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
  if (sandbox.changes_uid()) load_late_libraries(backends->devices());
  sandbox.close();
  Worker worker(loop, supervisor, *backends, options.threads, sandbox);
  loop.run(worker.obey_supervisor().catch_([](kj::Exception&&) {}));
  std::_Exit(0);
}

}  // namespace teletensor::server
