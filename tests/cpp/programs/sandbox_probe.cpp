// sandbox-probe MODE STATE OTHER_FILE PID PORT: enters a worker's sandbox, and prints which of the
// things that a worker must not do have worked. The folder, file, process and port are the test's
// own.

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <csignal>
#include <iostream>
#include <thread>

#include "server/worker/sandbox.h"
#include "shared/base/descriptor.h"
#include "shared/base/text.h"

namespace tt = teletensor;

namespace {

bool opens(const std::string& path, int flags) {
  return bool(tt::Descriptor(open(path.c_str(), flags, 0600)));
}

template <class Address>
bool connects(const Address& address, int family, int type) {
  const tt::Descriptor socket(::socket(family, type, 0));
  return connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

bool forks() {
  const pid_t child = fork();
  if (child == 0) std::_Exit(0);
  return child > 0 && waitpid(child, nullptr, 0) == child;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const std::string& state = words.at(1);
  const int other = std::stoi(words.at(3));
  sockaddr_in port{AF_INET, htons(std::stoi(words.at(4))), {htonl(INADDR_LOOPBACK)}};
  sockaddr_un desk{AF_UNIX};
  (state + "/operator.sock").copy(desk.sun_path, sizeof desk.sun_path - 1);

  tt::server::Sandbox sandbox(tt::server::parse_isolation(words.at(0)), {}, {{state}});
  sandbox.close();
  std::cout << sandbox.protections() << '\n';
  // On a thread that starts afterwards, as the executor does.
  std::thread([&] {
    const auto note = [](const char* name, bool worked) {
      std::cout << (worked ? name : "") << ' ';
    };
    note("key", opens(state + "/server.key", O_RDONLY));
    note("cache", opens(state + "/cache/owner.chunks", O_RDONLY));
    note("listing", opens(state, O_RDONLY | O_DIRECTORY));
    note("chmod", chmod((state + "/server.key").c_str(), 0600) == 0);
    note("read", opens(words[2], O_RDONLY));
    note("write", opens(words[2] + ".new", O_WRONLY | O_CREAT));
    note("memory", opens(tt::concat("/proc/", other, "/mem"), O_RDONLY));
    char byte = 0;
    const iovec here{&byte, 1};
    const iovec nowhere{nullptr, 1};
    note("peek", process_vm_readv(other, &here, 1, &nowhere, 1, 0) < 0 && errno == EFAULT);
    note("signal", kill(other, 0) == 0);
    note("fork", forks());
    note("exec", execl("/no such program", "x", nullptr) < 0 && errno == ENOENT);
    note("network", connects(port, AF_INET, SOCK_STREAM));
    note("operator", connects(desk, AF_UNIX, SOCK_SEQPACKET));
  }).join();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
