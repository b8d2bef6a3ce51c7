#include "tests/cpp/library/groups.h"

#include <map>
#include <thread>

#include "shared/base/settings.h"

namespace teletensor::testing {
namespace {

// The last has three devices.
const std::vector<std::string>& three_links() {
  static std::vector<LocalServer> servers;
  static const std::vector<std::string> kLinks = [] {
    if (const char* const given = std::getenv("TELETENSOR_TEST_LINKS")) return split_list(given);
    std::vector<std::string> links;
    for (const char* const devices : {"cpu:1", "cpu:2", "cpu:3"})
      links.push_back(servers.emplace_back(LocalServerOptions{{"--threads=1"}, devices}).link());
    return links;
  }();
  return kLinks;
}

Device gpu_in(const std::string& layout, unsigned i) {
  const std::string kind = kind_in(layout);
  const unsigned index = i % gpu_count(kind);
  const bool is_one_server = layout.ends_with("Sessions");
  if (!is_one_server && !layout.ends_with("Servers")) return Device::plugin(kind, index);
  const RemoteOptions options{.index = index, .own_session = is_one_server || i != index};
  if (is_one_server || i % 2 == 0) return Device::remote(gpu_server(kind).link(), options);
  static std::map<std::string, LocalServer> seconds;
  return Device::remote(
      seconds.try_emplace(kind, LocalServerOptions{.devices = kind + ":all"}).first->second.link(),
      options);
}

// The fifth and sixth are second GPUs, so each vendor's server then has its own collective too.
Device of_each_kind(bool is_remote, unsigned i) {
  const std::string kind = std::array{"cuda", "rocm", "wgpu", "cpu"}.at(i % 4);
  const unsigned index = i % 4 < 2 ? i / 4 % gpu_count(kind) : 0;
  if (!is_remote) return kind == "cpu" ? Device::cpu() : Device::plugin(kind, index);
  const LocalServer& server = kind == "cpu"    ? shared_server()
                              : kind == "wgpu" ? wgpu_server()
                                               : gpu_server(kind);
  return Device::remote(server.link(), {.index = index, .own_session = true});
}

Device device_in(const std::string& layout, unsigned i) {
  if (lacks_gpu(layout)) return Device::host();
  if (layout == "Cpu") return Device::cpu(i);
  if (layout.starts_with("Cuda") || layout.starts_with("Rocm")) return gpu_in(layout, i);
  if (layout.starts_with("FourKinds")) return of_each_kind(layout != "FourKinds", i);
  if (layout == "Wgpu") return Device::wgpu(i % wgpu_count());
  if (layout == "WgpuSessions") return Device::remote(wgpu_server().link(), {.own_session = true});
  if (layout == "LibTorch") return device_named("LibTorch");
  if (layout == "OneSession") return Device::remote(three_links()[2], {.index = i % 3});
  if (layout == "ManySessions")
    return Device::remote(shared_server().link(), {.libtorch = true, .own_session = true});
  // In an order that puts no server's devices side by side.
  constexpr std::array<std::pair<int, unsigned>, 6> kPlaces = {
      {{2, 0}, {1, 0}, {0, 0}, {2, 1}, {1, 1}, {2, 2}}};
  return Device::remote(three_links()[kPlaces.at(i).first], {.index = kPlaces.at(i).second});
}

}  // namespace

Devices devices_in(const std::string& layout, std::size_t count) {
  static std::map<std::string, Devices> by_layout;
  Devices& all = by_layout[layout];
  while (all.size() < count) all.push_back(device_in(layout, all.size()));
  return {all.begin(), all.begin() + std::ptrdiff_t(count)};
}

const std::vector<std::string>& layouts() {
  static const std::vector<std::string> kLayouts = {
      "OneSession",   "ThreeServers", "Cuda", "CudaSessions", "CudaServers", "Rocm",
      "RocmSessions", "RocmServers",  "Wgpu", "WgpuSessions", "FourKinds",   "FourKindsOfServer",
#if TELETENSOR_CPU
      "Cpu",
#endif
#if TELETENSOR_LIBTORCH
      "LibTorch",     "ManySessions",
#endif
  };
  return kLayouts;
}

void on_threads(std::size_t count, const std::function<void(std::size_t)>& function) {
  std::vector<std::future<void>> running(count);
  for (std::size_t i = 0; i < count; ++i) running[i] = std::async(std::launch::async, function, i);
  for (std::future<void>& thread : running) thread.get();
}

}  // namespace teletensor::testing
