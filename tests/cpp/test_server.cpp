#include "tests/cpp/test_server.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <stdexcept>
#include <vector>

#include "shared/base/descriptor.h"

namespace teletensor::testing {
namespace {

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::runtime_error("no pipe");
    reading = Descriptor(ends[0]);
    writing = Descriptor(ends[1]);
  }

  Descriptor reading;
  Descriptor writing;
};

class Server {
 public:
  Server() {
    if (mkdtemp(state_.data()) == nullptr) throw std::runtime_error("no temporary folder");
    std::vector<const char*> arguments = {
        "teletensor", "serve",        "--listen=127.0.0.1:0",   "--devices=cpu:1",
        "--state",    state_.c_str(), "--stop-at-end-of-input", "--memory=64MiB",
        nullptr};
    Pipe output;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input_.reading.get(), STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output.writing.get(), STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    const int error = posix_spawnp(&pid_, "teletensor", &actions, nullptr,
                                   const_cast<char**>(arguments.data()), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0) throw std::runtime_error("teletensor is not on the PATH");
    output.writing = {};
    std::string line;
    for (char c = 0; read(output.reading.get(), &c, 1) == 1 && c != '\n';) line += c;
    link = net::Link::parse(line);
  }

  ~Server() {
    input_.writing = {};
    waitpid(pid_, nullptr, 0);
    std::filesystem::remove_all(state_);
  }

  net::Link link;

 private:
  std::string state_ = std::filesystem::temp_directory_path() / "teletensor-test-XXXXXX";
  Pipe input_;
  pid_t pid_ = 0;
};

}  // namespace

const net::Link& server_link() {
  static const Server kServer;
  return kServer.link;
}

}  // namespace teletensor::testing
