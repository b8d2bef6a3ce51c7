#include "server/supervisor/child_process.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "server/worker/worker.h"

namespace teletensor::server {
namespace {

uv_stdio_container_t inherit(int descriptor) {
  return {.flags = UV_INHERIT_FD, .data = {.fd = descriptor}};
}

// This process's, without what may be a link or another secret. It ends in null.
std::vector<char*> childs_environment() {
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

ChildProcess::ChildProcess(net::EventLoop& loop, std::vector<std::string> arguments,
                           const Descriptor& socket) {
  const std::string action = "start a " + arguments.at(0);
  arguments.insert(arguments.begin(), "teletensor");
  std::vector<char*> argv(arguments.size() + 1);
  std::ranges::transform(arguments, argv.begin(), [](std::string& text) { return text.data(); });
  // Standard output is for links alone, so what a library prints goes to the log.
  std::array<uv_stdio_container_t, kWorkerChannelDescriptor + 1> stdio = {
      uv_stdio_container_t{.flags = UV_IGNORE}, inherit(STDERR_FILENO), inherit(STDERR_FILENO),
      inherit(socket.get())};
  std::vector<char*> environment = childs_environment();
  const uv_process_options_t options = {
      .exit_cb =
          [](uv_process_t* process, std::int64_t status, int signal) {
            auto& self = *static_cast<ChildProcess*>(process->data);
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
  net::check_uv(uv_spawn(loop.uv(), process_.get(), &options), action.c_str());
}

void ChildProcess::send_signal(int number) {
  if (running_) uv_process_kill(process_.get(), number);
}

kj::Promise<void> ChildProcess::reaped() {
  return running_ ? reaped_.next() : kj::Promise<void>(kj::READY_NOW);
}

}  // namespace teletensor::server
