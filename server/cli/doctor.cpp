#include "server/cli/doctor.h"

#include <sys/wait.h>

#include "server/worker/backends.h"
#include "server/worker/sandbox.h"
#include "shared/backends/nvidia_driver.h"
#include "shared/base/findings.h"
#include "shared/base/settings.h"
#include "shared/ops/call_writer.h"
#include "shared/ops/core/table.h"

namespace teletensor::server {
namespace {

std::string describe_devices(const std::vector<DeviceName>& devices) {
  if (devices.front().kind == "cpu") return concat("cpu:", devices.size(), ", and no GPU");
  std::string text = concat("the NVIDIA driver supports CUDA ",
                            format_cuda_version(find_nvidia_driver()->cuda_version));
  for (const DeviceName& device : devices) {
    const GpuInfo& gpu = require_gpu(device.index);
    text += concat("\n        cuda:", device.index, " is ", printable(gpu.name), ", sm_",
                   gpu.architecture, ", with ", format_bytes(gpu.memory_bytes));
  }
  return text;
}

// An upload, a matrix product and a readback.
void try_device(Backend& backend) {
  const DeviceId device{};
  static constexpr std::array<float, 4> kMatrix = {1, 2, 3, 4};
  const Layout layout = contiguous_layout(DType::kF32, {2, 2});
  CallWriter writer("core::matmul", device, DType::kF32, false, 2);
  for (int i = 0; i < 2; ++i)
    writer.tensor({layout.dtype(), layout.sizes(), layout.strides()}, {}, {}, 0);
  const Signature signature = Signature::decode(writer.signature({layout}));
  const std::unique_ptr<Buffer> input = backend.allocate(device, sizeof kMatrix);
  backend.write(*input, 0, {reinterpret_cast<const char*>(kMatrix.data()), sizeof kMatrix});
  Call call{{View{input.get()}, View{input.get()}}};
  backend.prepare(signature)->run(call);
  std::array<float, 4> square{};
  backend.read(*call.outputs.at(0), 0, {reinterpret_cast<char*>(square.data()), sizeof square});
  if (square != std::array<float, 4>{7, 10, 15, 22})
    throw Error(ErrorKind::kRuntime, "a matrix product came out wrong; don't use this device");
}

std::string try_peer(net::EventLoop& loop, const std::string& entry) {
  constexpr std::chrono::seconds kTime(4);
  const net::Endpoint peer = net::Endpoint::parse(entry);
  try {
    const std::vector<net::Address> addresses =
        loop.run(loop.within(kTime, net::resolve(loop, peer)));
    const net::TlsContext tls;
    net::TlsStream stream(loop.run(loop.within(kTime, net::connect(loop, addresses.front()))), tls);
    loop.run(loop.within(kTime, stream.connect("")));
    return concat(peer, " answers with TLS 1.3");
  } catch (const kj::Exception& error) {
    throw Error(ErrorKind::kUnreachable, "can't reach ", peer, ": ", error.getDescription().cStr(),
                "; check that its server runs on that port, and that no firewall is between them");
  }
}

// In a process of its own, since looking up a name starts threads, which the sandbox must come
// before.
bool check_peers(const std::vector<std::string>& entries) {
  const pid_t child = entries.empty() ? -1 : fork();
  if (child != 0) {
    int status = 0;
    return entries.empty() || (child > 0 && waitpid(child, &status, 0) == child && status == 0);
  }
  net::EventLoop loop;
  bool well = true;
  for (const std::string& entry : entries) {
    if (entry.find('/') == std::string::npos) {
      well &= passes("peer " + entry, [&] { return try_peer(loop, entry); });
    } else {
      print_finding(Finding::kOk, "peers " + entry, "a network, so there is no one address to try");
    }
  }
  std::_Exit(well ? 0 : 1);
}

}  // namespace

bool doctor(const ServeSettings& settings, const StateFolder& state) {
  bool well = check_peers(split_list(settings.get("peers")));
  const ServeOptions options = settings.options(state);
  if (!options.certificate.chain.empty()) {
    well &= passes("certificate", [&] {
      const Certificate certificate(options.certificate);
      return "it and its key can be used";
    });
  }
  // The devices are tried as a worker would meet them.
  const std::vector<DeviceName> wanted = parse_devices(settings.get("devices", "auto"));
  Sandbox sandbox(parse_isolation(settings.get("isolation", "auto")), wanted,
                  settings.secrets(state));
  std::optional<Backends> backends;
  well &= passes("devices", [&] {
    return describe_devices(backends.emplace(BackendOptions{wanted}).devices());
  });
  sandbox.close();
  print_finding(Finding::kOk, "isolation", sandbox.protections());
  if (!sandbox.weaknesses().empty())
    print_finding(Finding::kWarning, "isolation", sandbox.weaknesses());
  for (const bool native : {true, false}) {
    for (std::size_t i = 0; backends && i < backends->devices().size(); ++i) {
      const DeviceName& name = backends->devices()[i];
      well &= passes(concat(native ? "C++" : "PyTorch", " clients on ", name.kind, ":", name.index),
                     [&] {
                       try_device(*backends->make(native, {{name}}));
                       return "an op runs";
                     });
    }
  }
  return well;
}

}  // namespace teletensor::server
