#include "server/supervisor/worker_process.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>

#include "server/ipc/ledger.h"
#include "server/ipc/process_memory.h"
#include "server/worker/worker.h"
#include "shared/base/error.h"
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

uv_stdio_container_t inherit(int descriptor) {
  return {.flags = UV_INHERIT_FD, .data = {.fd = descriptor}};
}

// This process's, without what may be a link or another secret. It ends in null.
std::vector<char*> workers_environment() {
  std::vector<char*> kept;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name =
        lowercase(std::string_view(*entry).substr(0, std::strcspn(*entry, "=")));
    const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
    if (std::ranges::none_of(std::array{"token", "secret", "passw", "_key", "credential"}, has) &&
        std::strstr(*entry, "teletensor://") == nullptr && name != "teletensor_server")
      kept.push_back(*entry);
  }
  kept.push_back(nullptr);
  return kept;
}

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

  arguments.insert(arguments.begin(), "teletensor");
  std::vector<char*> argv(arguments.size() + 1);
  std::ranges::transform(arguments, argv.begin(), [](std::string& text) { return text.data(); });
  // Standard output is for links alone, so what a library prints goes to the log.
  std::array<uv_stdio_container_t, kWorkerChannelDescriptor + 1> stdio = {
      uv_stdio_container_t{.flags = UV_IGNORE}, inherit(STDERR_FILENO), inherit(STDERR_FILENO),
      inherit(theirs.get())};
  std::vector<char*> environment = workers_environment();
  const uv_process_options_t options = {
      .exit_cb =
          [](uv_process_t* process, std::int64_t status, int signal) {
            auto& self = *static_cast<WorkerProcess*>(process->data);
            self.running_ = false;
            self.exit_status_ = status;
            self.exit_signal_ = signal;
            self.reaped_.raise();
          },
      // Still this very build if the file has since been replaced.
      .file = "/proc/self/exe",
      .args = argv.data(),
      .env = environment.data(),
      // Ctrl-C in the server's terminal must reach only the supervisor.
      .flags = UV_PROCESS_DETACHED,
      .stdio_count = static_cast<int>(stdio.size()),
      .stdio = stdio.data(),
  };
  process_.reset(new uv_process_t{.data = this});
  net::check_uv(uv_spawn(loop.uv(), process_.get(), &options), "start a worker");

  auto readiness = kj::newPromiseAndFulfiller<void>();
  became_ready_ = kj::mv(readiness.fulfiller);
  ready_ = readiness.promise.fork();
  gone_ = listen()
              .catch_([this](kj::Exception&&) {
                tasks_.add(loop_.after(kExitTime).then([this] { kill(); }));
                return reaped_.next();
              })
              .then([this] { became_ready_->reject(net::disconnected(describe_exit())); })
              .fork();
  tasks_.add(loop.after(kStartTime).then([this] {
    if (pin_.empty()) end("the worker did not load its backend within 120 s");
  }));
}

WorkerProcess::~WorkerProcess() { kill(); }

void WorkerProcess::kill() {
  if (running_) uv_process_kill(process_.get(), SIGKILL);
}

kj::Promise<void> WorkerProcess::listen() {
  return channel_->receive().then([this](Packet packet) {
    const auto message = packet.get<wire::FromWorker>();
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
      const auto usage = message.getUsage();
      usage_ = {usage.getOps(), usage.getSentBytes(), usage.getReceivedBytes()};
      connected_ = usage.getConnected();
    } else if (message.isOrder() && device_order_.empty() &&
               message.getOrder().size() <= kMaxDevices) {
      for (const std::uint32_t position : message.getOrder()) device_order_.push_back(position);
    } else if (message.isFailed()) {
      reason_ = message.getFailed();
    } else if (message.isEnding()) {
      if (!is_being_killed_) reason_ = std::string(message.getEnding()).substr(0, kMaxReasonChars);
      kill_after(kOwnExitTime);
    } else if (message.isFinding() && !dial_ && findings_.size() < kMaxFindings) {
      const auto found = message.getFinding();
      findings_.push_back({std::min(Finding(found.getGrade()), Finding::kFailed),
                           found.getSubject(), found.getText()});
    } else if (message.isDial() && dial_) {
      const auto request = message.getDial();
      dial(request.getNumber(), request.getAddress(), request.getServerName());
    }
    return listen();
  });
}

std::string WorkerProcess::describe_exit() const {
  if (!reason_.empty()) return printable(reason_);
  if (exit_signal_ != 0) return concat("the worker died: ", lowercase(strsignal(exit_signal_)));
  return concat("the worker exited with status ", exit_status_);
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
    if (running_ || exit_signal_ != 0 || exit_status_ != 0) {
      const std::string cause =
          running_ ? "they gave no answer within " + format_duration(limit) : describe_exit();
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
  return running_ ? bytes_listed(status, "RssAnon") + bytes_listed(status, "RssShmem") +
                        bytes_listed(status, "VmSwap")
                  : 0;
}

void WorkerProcess::give_cache(const Descriptor& file, std::uint64_t capacity_bytes) {
  channel_->send<wire::ToWorker>(
      [&](wire::ToWorker::Builder message) { message.setCache(capacity_bytes); }, file.get());
}

void WorkerProcess::start(const std::function<void(wire::SessionStart::Builder)>& fill, int ledger,
                          Dial dial) {
  dial_ = std::move(dial);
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
  tasks_.add(kj::evalNow([&] { return dial_(address, server_name); })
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
