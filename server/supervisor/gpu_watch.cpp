#include "server/supervisor/gpu_watch.h"

#include <spdlog/fmt/ranges.h>
#include <spdlog/spdlog.h>

#include "shared/backends/device_list.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kWatchInterval = 10s;
constexpr auto kProbeTime = 60s;

// Resolves with what is wrong, if anything is.
kj::Promise<std::optional<std::string>> probe(net::EventLoop& loop, const std::string& devices) {
  auto child = kj::heap<WorkerProcess>(
      loop, std::vector<std::string>{"worker", "--probe", "--devices=" + devices});
  auto found = child->findings(kProbeTime);
  return found.attach(kj::mv(child))
      .then([](const std::vector<WorkerProcess::Found>& findings) -> std::optional<std::string> {
        if (findings.empty() || findings.back().grade != Finding::kFailed) return std::nullopt;
        return findings.back().text;
      });
}

}  // namespace

void wake_gpu_driver(net::EventLoop& loop, const std::string& devices) {
  const std::vector<DeviceName> wanted = parse_devices(devices);
  if (wanted.empty() || wanted.front().kind != "cpu") loop.run(probe(loop, devices));
}

GpuWatch::GpuWatch(net::EventLoop& loop, const std::vector<std::string>& devices)
    : loop_(loop), devices_(fmt::format("{}", fmt::join(devices, ","))) {
  if (!devices_.starts_with("cpu")) tasks_.add(watch());
}

kj::Promise<void> GpuWatch::watch() {
  return loop_.after(kWatchInterval)
      .then([this] { return probe(loop_, devices_); })
      .catch_([](kj::Exception&& error) {
        return std::optional<std::string>(error.getDescription().cStr());
      })
      .then([this](std::optional<std::string> trouble) {
        if (trouble && !trouble_) spdlog::error("new sessions can't reach the GPUs: {}", *trouble);
        if (!trouble && trouble_) spdlog::info("the GPUs are back");
        trouble_ = std::move(trouble);
        return watch();
      });
}

}  // namespace teletensor::server
