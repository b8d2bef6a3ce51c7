#include "server/worker/worker.h"

#include <malloc.h>
#include <sys/prctl.h>

#include <csignal>
#include <cstdlib>

#include "server/compiler/compiler_client.h"
#include "server/ipc/channel.h"
#include "server/worker/attachment.h"
#include "server/worker/backends.h"
#include "server/worker/client_listener.h"
#include "server/worker/host_memory.h"
#include "server/worker/parking.h"
#include "server/worker/room_request.h"
#include "server/worker/self_test.h"
#include "shared/backends/device_figures.h"
#include "shared/backends/device_list.h"
#include "shared/collective/wire.h"
#include "shared/net/device_load.h"
#include "shared/net/mailbox.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kHeartbeatInterval = 1s;
constexpr auto kFarewellTime = 500ms;
// For the cache to catch up, when a client closes right after an upload.
constexpr std::chrono::milliseconds kCachingTime = 3s;
constexpr std::size_t kMaxUnansweredCalls = 65536;
constexpr std::size_t kMaxOutcomeChars = 1024;

void send_finding(Channel& supervisor, Finding grade, const std::string& subject,
                  const std::string& text) {
  supervisor.send<wire::FromWorker>([&](wire::FromWorker::Builder message) {
    auto finding = message.initFinding();
    finding.setGrade(std::uint8_t(grade));
    finding.setSubject(subject);
    finding.setText(text);
  });
}

// A driver that fails here leaves the figures unknown. The health check reports it.
net::DeviceLoad load_of(const DeviceName& device) {
  net::DeviceLoad load{concat(device.kind, ":", device.index)};
  try {
    Figures figures = measure_device(device);
    if (figures.contains("utilization")) load.utilization = std::int16_t(figures["utilization"]);
    load.used_bytes = figures["device_memory_used"];
    load.total_bytes = figures["device_memory_total"];
    load.model = device.kind == "cpu"
                     ? concat("the machine's ", figures["multi_processor_count"], " cores")
                     : load_plugin(device.kind).describe_device(device.index).description;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  return load;
}

void send_loads(Channel& supervisor, const std::vector<DeviceName>& devices) {
  supervisor.send<wire::FromWorker>([&](wire::FromWorker::Builder message) {
    auto loads = message.initLoads(devices.size());
    for (unsigned i = 0; i < loads.size(); ++i) load_of(devices[i]).write(loads[i]);
  });
}

class Worker {
 public:
  Worker(net::EventLoop& loop, Channel& supervisor, const Backends& backends,
         const ServerSettings& settings, const Sandbox& sandbox)
      : loop_(loop),
        supervisor_(supervisor),
        backends_(backends),
        settings_(settings),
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
      } else if (message.isParked()) {
        parked_file_ = std::move(attached);
      } else if (message.isStart()) {
        start(message.getStart(), Ledger(std::move(attached)));
      } else if (message.isConnection()) {
        if (attached && listener_)
          listener_->accept(std::move(attached),
                            std::string(net::as_view(message.getConnection())));
      } else if (message.isPark()) {
        park(message.getPark(), std::move(attached));
      } else if (message.isRoom()) {
        room_.answer(message.getRoom());
      } else if (message.isPeerConnection()) {
        cluster_->accept(std::move(attached),
                         std::string(net::as_view(message.getPeerConnection())));
      } else if (message.isDialled()) {
        cluster_->dialled(message.getDialled().getNumber(), std::move(attached),
                          message.getDialled().getRefusal());
      } else if (message.isNotice()) {
        tell(message.getNotice());
      } else if (message.isMeasure()) {
        send_loads(supervisor_, backends_.devices());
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
      worker_.attachment_->attach(worker_.admit(*connection), request.getListener(),
                                  context.getResults());
      return kj::READY_NOW;
    }

    kj::Promise<void> resume(ResumeContext context) override {
      const auto request = context.getParams();
      const std::shared_ptr<ClientListener::Connection> connection =
          connection_with(request.getSecret());
      if (!connection || !worker_.session_) return invalid();
      worker_.attachment_->resume(worker_.admit(*connection), request, context.getResults());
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
      const bool valid = !worker_.ending_ && net::secrets_equal(net::sha256(net::as_view(secret)),
                                                                worker_.config_->secret_hash);
      return valid ? connection_.lock() : nullptr;
    }

    Worker& worker_;
    std::weak_ptr<ClientListener::Connection> connection_;
  };

  void start(wire::SessionStart::Reader start, Ledger ledger) {
    config_ = std::make_unique<SessionConfig>(start, backends_.devices(), std::move(ledger),
                                              settings_.park_after);
    supervisor_.send<wire::FromWorker>([&](wire::FromWorker::Builder message) {
      auto order = message.initOrder(config_->devices.size());
      for (unsigned i = 0; i < order.size(); ++i) order.set(i, config_->devices[i].position);
    });
    if (parked_file_) return wake();
    listen();
    tasks_.add(loop_.after(kAttachTime).then([this] {
      if (!session_) end("the client did not attach in time");
    }));
  }

  // The key is settled only now, since a session that is woken brings its own.
  void listen() {
    cluster_ = std::make_unique<Cluster>(key_, std::bind_front(&Worker::dial, this));
    listener_ = std::make_unique<ClientListener>(
        loop_, key_,
        [this](const std::weak_ptr<ClientListener::Connection>& connection)
            -> capnp::Capability::Client { return kj::heap<Entrance>(*this, connection); },
        std::bind_front(&Worker::lose_client, this));
  }

  void wake() try {
    auto state = std::make_shared<ParkedState>(std::move(parked_file_));
    key_ = net::PrivateKey::from_pem(state->session().getKey().cStr());
    listen();
    open_session(state->session().getIsNative());
    parking_->wake(std::move(state));
    report_usage();
  } catch (...) {
    Parking::fail_to_wake(supervisor_);
  }

  void park(wire::ToWorker::Park::Reader order, Descriptor file) {
    if (parking_ && !ending_ && unanswered_reports_ == 0)
      return parking_->park(order.getUrgency(), std::move(file), order.getMostBytes());
    supervisor_.send<wire::FromWorker>([&](wire::FromWorker::Builder message) {
      message.setStays(unanswered_reports_ > 0 ? "it is in a group of peers" : "");
    });
  }

  void open_session(bool native) {
    const unsigned threads = config_->limits.threads.value_or(0);
    const BackendOptions options{
        config_->device_names(),
        threads != 0 ? threads : unsigned(settings_.limits.threads.value_or(0))};
    const auto ask_for_room = [this](DeviceId device, bool is_quota) {
      return room_.ask(config_->devices[std::size_t(device)].position, is_quota);
    };
    const auto start_keeper = [this](const Descriptor& socket) {
      supervisor_.send<wire::FromWorker>(
          [](wire::FromWorker::Builder message) { message.setStartKeeper(); }, socket.get());
    };
    session_ = std::make_unique<Session>(
        *config_, backends_.make(native, options), cache_.get(), *cluster_, executor_,
        Interpreter::Hooks{std::bind_front(&Worker::settle, this), ask_for_room, start_keeper});
    attachment_ = std::make_unique<Attachment>(
        loop_, *session_, outbox_,
        BatchQueue::Hooks{
            std::bind_front(&Worker::end, this), std::bind_front(&Worker::close, this),
            std::bind_front(&Worker::detach, this),
            [this](std::function<void()> function) { mailbox_.post(std::move(function)); }});
    parking_ = std::make_unique<Parking>(
        loop_, supervisor_, *session_, *attachment_,
        [this, native](wire::ParkedSession::Builder parked) {
          parked.setKey(key_.to_pem());
          parked.setIsNative(native);
        },
        Parking::Hooks{
            std::bind_front(&Worker::leave_parked, this),
            [this](const std::string& text) { mailbox_.post([this, text] { tell(text); }); }});
    tasks_.add(tick());
  }

  // The file of a session that is being parked or woken would not know of it.
  bool detach(std::uint64_t replays) {
    if (!parking_->is_awake()) return false;
    attachment_->detach(replays);
    report_usage();
    return true;
  }

  // A detached session's queue has run.
  void conclude() {
    const auto failure = std::make_shared<std::string>();
    auto at_rest = executor_.run([this, failure] {
      try {
        if (const Cause cause = session_->interpreter().come_to_rest()) *failure = cause->what();
      } catch (const std::exception& error) {
        *failure = error.what();
      }
    });
    tasks_.add(at_rest.then([this, failure] {
      if (ending_) return;
      supervisor_.send<wire::FromWorker>([&](wire::FromWorker::Builder message) {
        message.setOutcome(failure->substr(0, kMaxOutcomeChars));
      });
      leave("it was detached, and its queue has run", kCachingTime);
    }));
  }

  net::RpcConnection& admit(ClientListener::Connection& connection) {
    listener_->admit(connection);
    return connection.rpc.value();  // NOLINT(*-optional-access): a call has come on it
  }

  void lose_client() {
    attachment_->lose_connection();
    report_usage();
  }

  kj::Promise<void> tick() {
    return loop_.after(kHeartbeatInterval).then([this] {
      if (const auto reason = attachment_->tick(kHeartbeatInterval)) end(*reason);
      if (const auto reason = session_->tick(kHeartbeatInterval, attachment_->has_worked()))
        end(*reason);
      report_usage();
      if (attachment_->detached_replays() && !attachment_->batches().is_busy() &&
          parking_->is_awake() && !std::exchange(is_concluding_, true))
        conclude();
      return tick();
    });
  }

  void report_usage() {
    supervisor_.send<wire::FromWorker>([&](wire::FromWorker::Builder message) {
      auto usage = message.initUsage();
      usage.setOps(session_->interpreter().ops());
      usage.setConnected(attachment_->is_connected());
      usage.setSentBytes(listener_->traffic().sent_bytes);
      usage.setReceivedBytes(listener_->traffic().received_bytes);
      usage.setIdleSeconds(session_->idleness().count());
      usage.setAbsentSeconds(attachment_->absence().count());
      usage.setDetached(attachment_->detached_replays().has_value());
      usage.setReplays(attachment_->detached_replays().value_or(0));
      usage.setReplaysDone(session_->interpreter().passes());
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
      ++unanswered_reports_;
      outbox_.send([this, report, completion](wire::Listener::Client& client) {
        auto request = client.settledRequest();
        request.setReport(report);
        wire::write(request.initOutcome(), completion);
        return request.send().ignoreResult().then([this] { --unanswered_reports_; });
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
    attachment_->stop();
    auto farewell = outbox_.listener().endedRequest();
    farewell.setReason(reason);
    tasks_.add(loop_.within(kFarewellTime, farewell.send().ignoreResult())
                   .catch_([](kj::Exception&&) {})
                   .then([this, caching_time] { return exit_once_cached(caching_time); }));
  }

  void leave_parked(bool is_stopping) {
    if (std::exchange(ending_, true)) return;
    report_usage();
    supervisor_.send<wire::FromWorker>(
        [](wire::FromWorker::Builder message) { message.setParked(); });
    auto farewell = outbox_.listener().parkedRequest();
    farewell.setIsStopping(is_stopping);
    tasks_.add(loop_.within(kFarewellTime, farewell.send().ignoreResult())
                   .catch_([](kj::Exception&&) {})
                   .then([] { std::_Exit(0); }));
  }

  kj::Promise<void> exit_once_cached(std::chrono::milliseconds time_left) {
    constexpr auto kStep = 20ms;
    if (time_left <= 0ms || !session_->interpreter().is_caching()) std::_Exit(0);
    return loop_.after(kStep).then(
        [this, rest = time_left - kStep] { return exit_once_cached(rest); });
  }

  net::EventLoop& loop_;
  Channel& supervisor_;
  const Backends& backends_;
  const ServerSettings& settings_;
  net::PrivateKey key_ = net::PrivateKey::generate();
  net::Mailbox mailbox_{loop_};
  RoomRequest room_{supervisor_};
  std::unique_ptr<Cluster> cluster_;
  std::unique_ptr<ClientListener> listener_;
  Executor executor_;
  Outbox outbox_;
  std::size_t unanswered_reports_ = 0;

  Descriptor parked_file_;
  std::unique_ptr<CacheFile> cache_;
  std::unique_ptr<SessionConfig> config_;
  std::unique_ptr<Session> session_;
  std::unique_ptr<Attachment> attachment_;
  std::unique_ptr<Parking> parking_;
  bool is_concluding_ = false;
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

void run_worker(const ServerSettings& settings, const SandboxPaths& paths) {
  const BackendOptions options{settings.devices, unsigned(settings.limits.threads.value_or(0))};
  // The closed channel also says that the supervisor is gone, but a stopped worker can't see that.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_NAME, "teletensor");  // Or `top` would list it as "exe".
  std::signal(SIGXFSZ, SIG_IGN);     // A cache that may not grow is only full.
  keep_freed_memory();
  volunteer_for_oom_killer();
  const auto kernel_folder =
      paths.own_folder.empty() ? std::filesystem::path() : paths.own_folder / kKernelFolder;
  Sandbox sandbox(settings.isolation,
                  load_plugins(options.devices, settings.op_libraries, kernel_folder), paths);
  net::EventLoop loop;
  Channel supervisor(loop, Descriptor(kWorkerChannelDescriptor));
  std::unique_ptr<Backends> backends;
  try {
    backends = std::make_unique<Backends>(options);
    backends->load_op_libraries(settings.op_libraries);
  } catch (const std::exception& error) {
    supervisor.send<wire::FromWorker>(
        [&](wire::FromWorker::Builder message) { message.setFailed(error.what()); });
    std::_Exit(1);
  }
  CompilerClient compiler(supervisor, paths.own_folder, settings.compiler.time);
  backends->use_compiler(compiler);
  if (sandbox.changes_uid()) load_late_libraries(backends->devices());
  sandbox.close();
  Worker worker(loop, supervisor, *backends, settings, sandbox);
  loop.run(worker.obey_supervisor().catch_([](kj::Exception&&) {}));
  std::_Exit(0);
}

}  // namespace teletensor::server
