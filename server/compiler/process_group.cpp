#include "server/compiler/process_group.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <thread>

#include "shared/base/error.h"
#include "shared/base/process_memory.h"

namespace teletensor::server {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A process that is stuck in a driver may not even die.
constexpr auto kExitTime = 3s;

// The entries of a folder of /proc whose names are numbers.
std::vector<int> numbers_in(const fs::path& folder) {
  std::vector<int> numbers;
  std::error_code ignored;
  for (fs::directory_iterator entry(folder, ignored); entry != fs::directory_iterator();
       entry.increment(ignored)) {
    if (const auto number = parse_number(entry->path().filename().native()))
      numbers.push_back(int(*number));
  }
  return numbers;
}

[[noreturn]] void become(std::vector<std::string> command, const Descriptor& socket,
                         const std::function<void()>& prepare) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(socket.get(), STDIN_FILENO);
  // What it prints may quote a client, and so stays out of the log.
  const int nowhere = open("/dev/null", O_WRONLY);
  for (const int output : {STDOUT_FILENO, STDERR_FILENO}) dup2(nowhere, output);
  for (const int number : numbers_in("/proc/self/fd")) {
    if (number > STDERR_FILENO) close(number);
  }
  try {
    prepare();
    std::vector<char*> argv(command.size() + 1);
    std::ranges::transform(command, argv.begin(), [](std::string& text) { return text.data(); });
    execvp(argv[0], argv.data());
    throw Error(ErrorKind::kRuntime, "it can't run ", command[0], ": ", describe_errno(errno),
                "; set its `compiler` to a Python that has its PyTorch");
  } catch (const std::exception& error) {
    const std::string bytes = encode_message({encode_message({error.what()})});
    std::ignore = write(STDIN_FILENO, bytes.data(), bytes.size());
  }
  std::_Exit(1);
}

}  // namespace

ProcessGroup::ProcessGroup(std::vector<std::string> command, const std::function<void()>& prepare)
    : ProcessGroup(make_stream_sockets(), std::move(command), prepare) {}

ProcessGroup::ProcessGroup(std::pair<Descriptor, Descriptor> sockets,
                           std::vector<std::string> command, const std::function<void()>& prepare)
    : stream_(std::move(sockets.first)) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);  // So that `end` can wait for orphans too.
  leader_ = fork();
  if (leader_ < 0)
    throw Error(ErrorKind::kRuntime, "its compiler can't start: ", describe_errno(errno));
  if (leader_ == 0) become(std::move(command), sockets.second, prepare);
  setpgid(leader_, leader_);
}

ProcessGroup::Use ProcessGroup::use() const {
  Use use;
  for (const int process : numbers_in("/proc")) {
    if (getpgid(process) != leader_) continue;
    ++use.processes;
    for (const char* const name : {"RssAnon", "RssShmem", "VmSwap"})
      use.memory_bytes += bytes_listed(concat("/proc/", process, "/status"), name);
  }
  return use;
}

std::string ProcessGroup::end() {
  if (!ending_.empty()) return ending_;
  ending_ = "it stopped answering";
  kill(-leader_, SIGKILL);
  const auto deadline = std::chrono::steady_clock::now() + kExitTime;
  while (std::chrono::steady_clock::now() < deadline) {
    int status = 0;
    const pid_t ended = waitpid(-leader_, &status, WNOHANG);
    if (ended < 0) break;
    if (ended == 0) std::this_thread::sleep_for(2ms);
    if (ended != leader_) continue;
    ending_ = WIFSIGNALED(status) ? lowercase(strsignal(WTERMSIG(status)))
                                  : concat("status ", WEXITSTATUS(status));
  }
  return ending_;
}

}  // namespace teletensor::server
