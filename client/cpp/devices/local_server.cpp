#include "teletensor/local_server.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "client/cpp/state.h"
#include "shared/base/descriptor.h"

extern char** environ;  // NOLINT(readability-redundant-declaration): macOS's headers lack it

namespace teletensor {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kStartTime = 130s;
constexpr auto kStopTime = 15s;

Error not_started(const std::string& why) {
  return Error(ErrorKind::kUnreachable, "the local server did not start: ", why);
}

}  // namespace

struct LocalServer::Process {
  Process() {
    std::string folder = std::filesystem::temp_directory_path() / "teletensor-XXXXXX";
    if (mkdtemp(folder.data()) == nullptr)
      throw not_started("can't make a temporary folder: " + describe_errno(errno));
    state = folder;
  }

  ~Process() {
    if (pid > 0) stop();
    std::error_code ignored;
    std::filesystem::remove_all(state, ignored);
  }

  // The server's input and output are one socket. It prints the link there, and stops when that
  // closes.
  void start(const LocalServerOptions& options) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0)
      throw not_started(describe_errno(errno));
    channel = Descriptor(ends[0]);
    const Descriptor theirs(ends[1]);
    for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);

    std::vector<std::string> words = {options.program,
                                      "serve",
                                      "--stop-at-end-of-input",
                                      "--listen=127.0.0.1:0",
                                      "--devices=" + options.devices,
                                      "--state=" + state.string()};
    words.insert(words.end(), options.flags.begin(), options.flags.end());
    const auto names_peers = [](const std::string& word) {
      return word.starts_with("--peers") || word.starts_with("--config");
    };
    if (std::ranges::none_of(words, names_peers)) words.emplace_back("--peers=127.0.0.0/8,::1");
    std::vector<char*> argv(words.size() + 1);
    std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDOUT_FILENO);
    const std::string log = state / "server.log";
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT,
                                     0600);
    // In a group of its own, since Ctrl-C is for the program, and with no signal blocked.
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    const int error = posix_spawnp(&pid, argv[0], &actions, &attributes, argv.data(), environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    if (error == 0) return;
    pid = 0;
    throw not_started(concat("can't run '", printable(options.program),
                             "': ", describe_errno(error),
                             "; put teletensor on the PATH, or give its path as `program`"));
  }

  void read_link() {
    for (const auto deadline = Clock::now() + kStartTime; !link.ends_with('\n');) {
      detail::check_limits();
      if (Clock::now() > deadline) throw not_started("it printed no link within 130 s");
      pollfd ready{channel.get(), POLLIN, 0};
      if (poll(&ready, 1, 10) <= 0) continue;
      std::array<char, 256> bytes{};
      const ssize_t count = read(channel.get(), bytes.data(), bytes.size());
      if (count <= 0)
        throw not_started(
            printable(strip_pasted(concat(std::ifstream(state / "server.log").rdbuf()))));
      link.append(bytes.data(), count);
    }
    link.pop_back();
  }

  void stop() {
    channel = {};
    kill(pid, SIGTERM);
    for (const auto deadline = Clock::now() + kStopTime; Clock::now() < deadline;
         std::this_thread::sleep_for(2ms)) {
      if (waitpid(pid, nullptr, WNOHANG) != 0) return;
    }
    kill(pid, SIGKILL);
    waitpid(pid, nullptr, 0);
  }

  std::filesystem::path state;
  Descriptor channel;
  pid_t pid = 0;
  std::string link;
};

LocalServer::LocalServer(const LocalServerOptions& options)
    : process_(std::make_unique<Process>()) {
  process_->start(options);
  process_->read_link();
}

LocalServer::LocalServer(LocalServer&&) noexcept = default;
LocalServer& LocalServer::operator=(LocalServer&&) noexcept = default;
LocalServer::~LocalServer() = default;

const std::string& LocalServer::link() const { return process_->link; }
int LocalServer::pid() const { return process_->pid; }
const std::filesystem::path& LocalServer::state() const { return process_->state; }

}  // namespace teletensor
