#include "server/supervisor/gpu_watch.h"

#include <spdlog/fmt/ranges.h>
#include <spdlog/spdlog.h>

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kWatchInterval = 10s;
constexpr auto kProbeTime = 60s;

// Resolves with what is wrong, if anything is.
kj::Promise<std::optional<std::string>> probe(net::EventLoop& loop,
                                              std::vector<std::string> worker_arguments) {
  worker_arguments.emplace_back("--probe");
  auto child = kj::heap<WorkerProcess>(loop, std::move(worker_arguments));
  auto found = child->findings(kProbeTime);
  return found.attach(kj::mv(child))
      .then([](const std::vector<WorkerProcess::Found>& findings) -> std::optional<std::string> {
        if (findings.empty() || findings.back().grade != Finding::kFailed) return std::nullopt;
        return findings.back().text;
      })
      .catch_([](kj::Exception&& error) {
        return std::optional<std::string>(error.getDescription().cStr());
      });
}

}  // namespace

void wake_gpu_driver(net::EventLoop& loop, const std::vector<DeviceName>& wanted,
                     std::vector<std::string> worker_arguments) {
  if (wanted.empty() || wanted.front().kind != "cpu")
    loop.run(probe(loop, std::move(worker_arguments)));
}

GpuWatch::GpuWatch(net::EventLoop& loop, const std::vector<std::string>& devices)
    : loop_(loop), devices_(fmt::format("{}", fmt::join(devices, ","))) {
  if (!devices_.starts_with("cpu")) tasks_.add(watch());
}

kj::Promise<void> GpuWatch::watch() {
  return loop_.after(kWatchInterval)
      .then([this] { return probe(loop_, {"worker", "--devices=" + devices_}); })
      .then([this](std::optional<std::string> trouble) {
        if (trouble && !trouble_) spdlog::error("new sessions can't reach the GPUs: {}", *trouble);
        if (!trouble && trouble_) spdlog::info("the GPUs are back");
        trouble_ = std::move(trouble);
        return watch();
      });
}

}  // namespace teletensor::server
