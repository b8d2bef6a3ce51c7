#include "server/supervisor/worker_process.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>

#include "server/ipc/ledger.h"
#include "shared/base/error.h"
#include "shared/base/process_memory.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kStartTime = 120s;
constexpr auto kExitTime = 1s;
// A worker that ends by itself may first finish caching.
constexpr auto kOwnExitTime = 5s;
constexpr auto kSelfTestTime = 60s;  // For each device.
constexpr std::size_t kMaxFindings = 4 * kMaxDevices;
constexpr std::size_t kMaxReasonChars = 2048;
constexpr std::size_t kMaxDials = 64;
constexpr std::size_t kMaxHelpers = 4;  // Of a kind: one at work, and those that are ending.

}  // namespace

WorkerProcess::Usage& WorkerProcess::Usage::operator+=(const Usage& other) {
  ops += other.ops;
  sent_bytes += other.sent_bytes;
  received_bytes += other.received_bytes;
  return *this;
}

WorkerProcess::WorkerProcess(net::EventLoop& loop, std::vector<std::string> arguments)
    : loop_(loop) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw Error(ErrorKind::kRuntime, "can't start a worker: ", describe_errno(errno));
  }
  const Descriptor theirs(ends[1]);
  channel_ = kj::heap<Channel>(loop, Descriptor(ends[0]));

  process_ = std::make_unique<ChildProcess>(loop, std::move(arguments), theirs);

  auto readiness = kj::newPromiseAndFulfiller<void>();
  became_ready_ = kj::mv(readiness.fulfiller);
  ready_ = readiness.promise.fork();
  gone_ = listen()
              .catch_([this](kj::Exception&&) {
                tasks_.add(loop_.after(kExitTime).then([this] { kill(); }));
                return process_->reaped();
              })
              .then([this] { return stop_helpers(); })
              .then([this] { became_ready_->reject(net::disconnected(describe_exit())); })
              .fork();
  tasks_.add(loop.after(kStartTime).then([this] {
    if (pin_.empty()) end("the worker did not load its backend within 120 s");
  }));
}

WorkerProcess::~WorkerProcess() { kill(); }

void WorkerProcess::kill() { process_->send_signal(SIGKILL); }

kj::Promise<void> WorkerProcess::listen() {
  return channel_->receive().then([this](Packet packet) {
    const auto message = packet.get<wire::FromWorker>();
    last_heard_ = std::chrono::steady_clock::now();
    if (message.isReady() && pin_.empty()) {
      pin_ = net::as_view(message.getReady().getPin());
      for (const auto device : message.getReady().getDevices()) {
        devices_.push_back(concat(device.getKind().cStr(), ":", device.getIndex()));
      }
      why_no_libtorch_ = message.getReady().getWhyNoLibtorch();
      protections_ = message.getReady().getProtections();
      weaknesses_ = message.getReady().getWeaknesses();
      can_read_key_ = message.getReady().getCanReadKey();
      became_ready_->fulfill();
    } else if (message.isUsage()) {
      note_usage(message.getUsage());
    } else if (message.isOrder() && device_order_.empty() &&
               message.getOrder().size() <= kMaxDevices) {
      for (const std::uint32_t position : message.getOrder()) device_order_.push_back(position);
    } else if (message.isFailed()) {
      reason_ = std::string(message.getFailed()).substr(0, kMaxReasonChars);
    } else if (message.isEnding()) {
      if (!is_being_killed_) reason_ = std::string(message.getEnding()).substr(0, kMaxReasonChars);
      parting_ = Parting::kEnded;
      kill_after(kOwnExitTime);
    } else if (message.isFinding() && !services_.dial && findings_.size() < kMaxFindings) {
      const auto found = message.getFinding();
      findings_.push_back({std::min(Finding(found.getGrade()), Finding::kFailed),
                           found.getSubject(), found.getText()});
    } else if (message.isLoads() && !services_.dial) {
      loads_.clear();
      for (const auto load : message.getLoads()) loads_.push_back(net::DeviceLoad::read(load));
      measured_at_ = last_heard_;
      is_measuring_ = false;
    } else if (services_.dial) {
      heed(message, packet.take_descriptor());
    }
    return listen();
  });
}

// These are the messages of a worker that has a session.
void WorkerProcess::heed(wire::FromWorker::Reader message, const Descriptor& attached) {
  if (message.isDial()) {
    const auto request = message.getDial();
    dial(request.getNumber(), request.getAddress(), request.getServerName());
  } else if (message.isStartCompiler()) {
    start_helper(compilers_, services_.compiler_arguments, attached);
  } else if (message.isStartKeeper()) {
    start_helper(keepers_, services_.keeper_arguments, attached);
  } else if (message.isNeedsRoom()) {
    make_room(message.getNeedsRoom());
  } else if (message.isWoken()) {
    services_.note_woken();
  } else if (message.isOutcome()) {
    activity_.outcome = std::string(message.getOutcome()).substr(0, kMaxReasonChars);
  } else if (message.isStays() && is_parking() && parting_ != Parting::kParked) {
    std::exchange(on_stay_,
                  nullptr)(printable(std::string(message.getStays()).substr(0, kMaxReasonChars)));
  } else if (message.isParked() && is_parking()) {
    parting_ = Parting::kParked;
    kill_after(kOwnExitTime);
  }
}

void WorkerProcess::note_usage(wire::FromWorker::Usage::Reader usage) {
  usage_ = {usage.getOps(), usage.getSentBytes(), usage.getReceivedBytes()};
  activity_.idleness = std::chrono::seconds(usage.getIdleSeconds());
  activity_.absence = std::chrono::seconds(usage.getAbsentSeconds());
  activity_.is_connected = usage.getConnected();
  activity_.is_detached = usage.getDetached();
  activity_.replays_done = usage.getReplaysDone();
  activity_.replays = usage.getReplays();
}

bool WorkerProcess::is_silent() const {
  constexpr std::chrono::seconds kSilenceTime(15);
  return std::chrono::steady_clock::now() - last_heard_ > kSilenceTime;
}

void WorkerProcess::make_room(wire::FromWorker::NeedsRoom::Reader need) {
  if (need.getDevice() >= kMaxDevices || std::exchange(is_making_room_, true)) return;
  tasks_.add(services_.make_room(need.getDevice(), need.getIsQuota()).then([this](bool has_gone) {
    is_making_room_ = false;
    channel_->send<wire::ToWorker>(
        [&](wire::ToWorker::Builder message) { message.setRoom(has_gone); });
  }));
}

void WorkerProcess::park(wire::Urgency urgency, const Descriptor& file, std::uint64_t most_bytes,
                         std::function<void(const std::string&)> on_stay) {
  const auto fill = [&](wire::ToWorker::Builder message) {
    auto order = message.initPark();
    order.setUrgency(urgency);
    order.setMostBytes(most_bytes);
  };
  if (!channel_->send<wire::ToWorker>(fill, file.get())) return on_stay("its worker is stuck");
  on_stay_ = std::move(on_stay);
}

// If that fails, the worker finds its socket closed.
void WorkerProcess::start_helper(Helpers& running, const std::vector<std::string>& arguments,
                                 const Descriptor& socket) {
  std::erase_if(running, [](const auto& helper) { return !helper->is_running(); });
  for (const auto& helper : running) helper->send_signal(SIGTERM);
  if (!socket || running.size() == kMaxHelpers) return;
  try {
    running.push_back(std::make_unique<ChildProcess>(loop_, arguments, socket));
  } catch (const std::exception& error) {
    spdlog::warn("a session has no {}: {}", arguments.front(), error.what());
  }
}

// Each helper leads a session of processes, which its own children can't leave. One that is gone
// may have been among them.
bool WorkerProcess::has_process(int pid) const {
  const pid_t leader = getsid(pid);
  const auto leads = [leader](const auto& helper) { return leader < 0 || leader == helper->pid(); };
  return pid == process_->pid() || std::ranges::any_of(compilers_, leads) ||
         std::ranges::any_of(keepers_, leads);
}

// They end what they have started, and remove its files. A keeper does so when its socket closes.
kj::Promise<void> WorkerProcess::stop_helpers() {
  kj::Vector<kj::Promise<void>> gone;
  for (const auto& compiler : compilers_) {
    compiler->send_signal(SIGTERM);
    gone.add(compiler->reaped());
  }
  for (const auto& keeper : keepers_) gone.add(keeper->reaped());
  return kj::joinPromises(gone.releaseAsArray()).exclusiveJoin(loop_.after(kOwnExitTime));
}

std::string WorkerProcess::describe_exit() const {
  if (!reason_.empty()) return printable(reason_);
  if (process_->exit_signal() != 0)
    return concat("the worker died: ", lowercase(strsignal(process_->exit_signal())));
  return concat("the worker exited with status ", process_->exit_status());
}

kj::Promise<std::string> WorkerProcess::exited() {
  return gone_.addBranch().then([this] { return describe_exit(); });
}

kj::Promise<std::vector<WorkerProcess::Found>> WorkerProcess::self_test() {
  channel_->send<wire::ToWorker>([](wire::ToWorker::Builder message) { message.setSelfTest(); });
  return findings(kSelfTestTime * devices_.size());
}

// A process that is stuck in a driver may not even die, so this doesn't wait for that.
kj::Promise<std::vector<WorkerProcess::Found>> WorkerProcess::findings(std::chrono::seconds limit) {
  return gone_.addBranch().exclusiveJoin(loop_.after(limit)).then([this, limit] {
    if (is_running() || process_->exit_signal() != 0 || process_->exit_status() != 0) {
      const std::string cause =
          is_running() ? "they gave no answer within " + format_duration(limit) : describe_exit();
      findings_.push_back(
          {Finding::kFailed, "devices",
           cause + "; see whether the GPUs' driver works, and what the server's log says"});
    }
    kill();
    return std::move(findings_);
  });
}

// What it shares with other processes, such as its libraries, doesn't count.
std::uint64_t WorkerProcess::host_memory_bytes() const {
  const std::string status = concat("/proc/", pid(), "/status");
  return is_running() ? bytes_listed(status, "RssAnon") + bytes_listed(status, "RssShmem") +
                            bytes_listed(status, "VmSwap")
                      : 0;
}

std::optional<std::vector<net::DeviceLoad>> WorkerProcess::fresh_loads() {
  constexpr auto kFreshTime = 500ms;
  if (measured_at_ && std::chrono::steady_clock::now() - *measured_at_ < kFreshTime) return loads_;
  if (!std::exchange(is_measuring_, true))
    channel_->send<wire::ToWorker>([](wire::ToWorker::Builder message) { message.setMeasure(); });
  return std::nullopt;
}

void WorkerProcess::give_cache(const Descriptor& file, std::uint64_t capacity_bytes) {
  channel_->send<wire::ToWorker>(
      [&](wire::ToWorker::Builder message) { message.setCache(capacity_bytes); }, file.get());
}

void WorkerProcess::give_parked_session(const Descriptor& file) {
  activity_.is_connected = false;
  channel_->send<wire::ToWorker>([](wire::ToWorker::Builder message) { message.setParked(); },
                                 file.get());
}

void WorkerProcess::start(const std::function<void(wire::SessionStart::Builder)>& fill, int ledger,
                          Services services) {
  services_ = std::move(services);
  last_heard_ = std::chrono::steady_clock::now();
  channel_->send<wire::ToWorker>(
      [&](wire::ToWorker::Builder message) { fill(message.initStart()); }, ledger);
}

void WorkerProcess::tell(const std::string& notice) {
  channel_->send<wire::ToWorker>(
      [&](wire::ToWorker::Builder message) { message.setNotice(notice); });
}

void WorkerProcess::kill_after(std::chrono::seconds after) {
  if (!std::exchange(is_being_killed_, true))
    tasks_.add(loop_.after(after).then([this] { kill(); }));
}

void WorkerProcess::hand_over(int socket, std::string_view already_read, bool from_peer) {
  const auto fill = [&](wire::ToWorker::Builder message) {
    if (from_peer) {
      message.setPeerConnection(net::as_data(already_read));
    } else {
      message.setConnection(net::as_data(already_read));
    }
  };
  channel_->send<wire::ToWorker>(fill, socket);
}

void WorkerProcess::dial(std::uint64_t number, const std::string& address,
                         const std::string& server_name) {
  const auto answer = [this, number](const Descriptor& socket, kj::StringPtr refusal) {
    const auto fill = [&](wire::ToWorker::Builder message) {
      auto dialled = message.initDialled();
      dialled.setNumber(number);
      dialled.setRefusal(refusal);
    };
    channel_->send<wire::ToWorker>(fill, socket.get());
  };
  if (dials_ == kMaxDials) return answer({}, "");
  ++dials_;
  tasks_.add(kj::evalNow([&] { return services_.dial(address, server_name); })
                 .then([answer](Descriptor socket) { answer(socket, ""); },
                       [answer](kj::Exception&& error) { answer({}, error.getDescription()); })
                 .attach(kj::defer([this] { --dials_; })));
}

void WorkerProcess::end(const std::string& reason) {
  if (!std::exchange(is_being_killed_, true)) reason_ = reason;
  if (pin_.empty()) kill();  // Still loading, so it has no client and is not listening.
  channel_->send<wire::ToWorker>([&](wire::ToWorker::Builder message) { message.setEnd(reason); });
  tasks_.add(loop_.after(kExitTime).then([this] { kill(); }));
}

}  // namespace teletensor::server
