#include "server/supervisor/worker_process.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>

#include "schema/local.capnp.h"
#include "server/worker/worker.h"
#include "shared/base/error.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kStartTime = 120s;
constexpr auto kExitTime = 1s;
constexpr std::size_t kMaxDials = 64;

uv_stdio_container_t inherit(int descriptor) {
  return {.flags = UV_INHERIT_FD, .data = {.fd = descriptor}};
}

}  // namespace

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
  const uv_process_options_t options = {
      .exit_cb =
          [](uv_process_t* process, std::int64_t status, int signal) {
            auto& self = *static_cast<WorkerProcess*>(process->data);
            self.running_ = false;
            self.exit_status_ = status;
            self.exit_signal_ = signal;
            self.reaped_.ring();
          },
      // Still this very build if the file has since been replaced.
      .file = "/proc/self/exe",
      .args = argv.data(),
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
      became_ready_->fulfill();
    } else if (message.isUsage()) {
      ops_ = message.getUsage().getOps();
      memory_bytes_ = message.getUsage().getMemoryBytes();
    } else if (message.isFailed()) {
      reason_ = message.getFailed();
    } else if (message.isEnding()) {
      reason_ = message.getEnding();
    } else if (message.isDial() && session_.dial) {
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

void WorkerProcess::start(SessionStart session) {
  session_ = std::move(session);
  channel_->send<wire::ToWorker>([&](wire::ToWorker::Builder message) {
    auto start = message.initStart();
    start.setSecret(net::as_data(session_.secret));
    start.setMemoryLimitBytes(session_.memory_limit_bytes);
    start.setPeerAddress(session_.peer_address);
    start.setPeerName(session_.peer_name);
  });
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
  tasks_.add(kj::evalNow([&] { return session_.dial(address, server_name); })
                 .then([answer](Descriptor socket) { answer(socket, ""); },
                       [answer](kj::Exception&& error) { answer({}, error.getDescription()); })
                 .attach(kj::defer([this] { --dials_; })));
}

void WorkerProcess::end(const std::string& reason) {
  reason_ = reason;
  if (pin_.empty()) kill();  // Still loading, so it has no client and is not listening.
  channel_->send<wire::ToWorker>([&](wire::ToWorker::Builder message) { message.setEnd(reason); });
  tasks_.add(loop_.after(kExitTime).then([this] { kill(); }));
}

}  // namespace teletensor::server
