#include "tests/cpp/library/devices.h"

#include <fstream>
#include <map>

#include "shared/backends/plugin.h"

namespace teletensor::testing {
namespace {

// The GPU check sets this to "cuda:0" or "rocm:0".
std::string gpus() {
  const char* const named = std::getenv("TELETENSOR_TEST_DEVICES");
  return named != nullptr && !std::string_view(named).starts_with("cpu") ? named : "";
}

}  // namespace

bool on_gpus() { return !gpus().empty(); }

const LocalServer& shared_server() {
  static const LocalServer kServer({.devices = gpus().empty() ? "cpu:2" : gpus()});
  return kServer;
}

std::string kind_in(std::string_view name) {
  return name.find("Rocm") != std::string_view::npos ? "rocm" : "cuda";
}

unsigned gpu_count(const std::string& kind) {
  return kind != "cuda" || TELETENSOR_CUDA ? load_plugin(kind).count_devices() : 0;
}

bool gpus_are_simulated(const std::string& kind) {
  return gpu_count(kind) > 0 &&
         load_plugin(kind).describe_device(0).description.starts_with("Simulated GPU");
}

const LocalServer& gpu_server(const std::string& kind) {
  static std::map<std::string, LocalServer> by_kind;
  return by_kind.try_emplace(kind, LocalServerOptions{.devices = kind + ":all"}).first->second;
}

unsigned wgpu_count() { return load_plugin("wgpu").count_devices(); }

const LocalServer& wgpu_server() {
  static const LocalServer kServer({.devices = "wgpu:all"});
  return kServer;
}

bool computes_in_f64(const Device& device) {
  try {
    neg(zeros({}, device, DType::kF64)).item<double>();
    return true;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnsupported) throw;
    return false;
  }
}

// Where the wgpu backend is built there is an adapter, if only lavapipe.
bool lacks_gpu(std::string_view name) {
  const auto has = [&](const char* word) { return name.find(word) != std::string_view::npos; };
  if (has("FourKinds")) return !TELETENSOR_CPU || lacks_gpu("Cuda Rocm Wgpu");
  return (has("Cuda") && gpu_count("cuda") == 0) || (has("Rocm") && gpu_count("rocm") == 0) ||
         (has("Wgpu") && !TELETENSOR_WGPU);
}

Device device_named(const std::string& name) {
  if (name == "Host" || lacks_gpu(name)) return Device::host();
  if (name == "Cuda") return Device::cuda();
  if (name == "Rocm") return Device::rocm();
  if (name == "Wgpu") return Device::wgpu();
  if (name == "Cpu") return Device::cpu();
  if (name == "LibTorch") return Device::libtorch(gpus().empty() ? "cpu" : gpus());
  const std::string link = (name == "RemoteCuda" || name == "RemoteRocm" ? gpu_server(kind_in(name))
                            : name == "RemoteWgpu"                       ? wgpu_server()
                                                                         : shared_server())
                               .link();
  static std::map<std::string, Device> sessions;
  return sessions.try_emplace(name, Device::remote(link, {.libtorch = name == "RemoteLibTorch"}))
      .first->second;
}

const std::vector<std::string>& device_names() {
  static const std::vector<std::string> kNames = {
      "Host",     "Remote",         "Cuda", "RemoteCuda",
      "Rocm",     "RemoteRocm",     "Wgpu", "RemoteWgpu",
#if TELETENSOR_CPU
      "Cpu",
#endif
#if TELETENSOR_LIBTORCH
      "LibTorch", "RemoteLibTorch",
#endif
  };
  return kNames;
}

Scratch::Scratch() {
  std::string name = std::filesystem::temp_directory_path() / "teletensor-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("no temporary folder");
  path = name;
}

std::filesystem::path Scratch::write(const std::string& name, std::string_view bytes) const {
  std::ofstream(path / name, std::ios::binary) << bytes;
  return path / name;
}

std::string contents_of(const std::filesystem::path& path) {
  return concat(std::ifstream(path, std::ios::binary).rdbuf());
}

}  // namespace teletensor::testing
