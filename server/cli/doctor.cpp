#include "server/cli/doctor.h"

#include <algorithm>

#include "server/compiler/compiler.h"
#include "server/supervisor/certificate.h"
#include "server/supervisor/gpu_watch.h"
#include "server/worker/worker.h"
#include "shared/backends/device_list.h"
#include "shared/base/error.h"
#include "shared/base/findings.h"
#include "shared/base/settings.h"
#include "shared/base/temporary_folder.h"

namespace teletensor::server {
namespace {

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

bool check_peers(net::EventLoop& loop, const std::vector<std::string>& entries) {
  bool well = true;
  for (const std::string& entry : entries) {
    if (entry.find('/') == std::string::npos) {
      well &= passes("peer " + entry, [&] { return try_peer(loop, entry); });
    } else {
      print_finding(Finding::kOk, "peers " + entry, "a network, so there is no one address to try");
    }
  }
  return well;
}

// A server that can't compile still runs every graph, so that is only a warning.
void check_compiler(const ServerSettings& settings, const StateFolder& state,
                    const std::string& kind) {
  HelperOptions options{settings.compiler, settings.isolation, {state.path()}, kind};
  if (!settings.private_key.empty())
    options.secrets.push_back(std::filesystem::absolute(settings.private_key));
  try {
    print_finding(Finding::kOk, "torch.compile", printable(describe_compiler(options)));
  } catch (const std::exception& error) {
    print_finding(Finding::kWarning, "torch.compile",
                  "graphs will run uncompiled, since " + printable(error.what()));
  }
}

// The devices are tried by a real worker, in its sandbox.
bool check_devices(net::EventLoop& loop, const ServerSettings& settings, const StateFolder& state,
                   std::vector<std::string> worker_arguments) {
  wake_gpu_driver(loop, settings.devices, worker_arguments);
  // Even a read-only container has this place.
  const TemporaryFolder folder("/dev/shm", "doctor", "mount a tmpfs there");
  std::filesystem::create_directory(folder.path() / kKernelFolder);
  worker_arguments.push_back("--own-folder=" + folder.path().native());
  WorkerProcess worker(loop, worker_arguments);
  try {
    loop.run(worker.ready());
  } catch (const kj::Exception& error) {
    print_finding(Finding::kFailed, "devices", error.getDescription().cStr());
    return false;
  }
  print_finding(Finding::kOk, "isolation", worker.protections());
  if (!worker.weaknesses().empty())
    print_finding(Finding::kWarning, "isolation", worker.weaknesses());
  if (worker.can_read_key()) {
    print_finding(Finding::kWarning, "invited users",
                  "they are refused, until that is mended or you choose --isolation off");
  }
  // Other kinds of device are only ever for C++ clients.
  const std::string kind = worker.devices().at(0).substr(0, worker.devices().at(0).find(':'));
  const bool expects_libtorch = kind == "cpu" || std::ranges::count(gpu_kinds(), kind) > 0;
  bool well = worker.why_no_libtorch().empty() || !expects_libtorch;
  for (const auto& [grade, subject, text] : loop.run(worker.self_test())) {
    print_finding(grade, subject, text);
    well &= grade != Finding::kFailed;
  }
  if (worker.why_no_libtorch().empty()) {
    check_compiler(settings, state, kind);
  } else {
    print_finding(expects_libtorch ? Finding::kFailed : Finding::kWarning, "PyTorch clients",
                  printable(worker.why_no_libtorch()));
  }
  return well;
}

}  // namespace

bool doctor(const SettingTexts& texts, const StateFolder& state) {
  net::EventLoop loop;
  bool well = check_peers(loop, split_list(texts.get("peers")));
  const ServerSettings settings = texts.parse();
  if (!settings.certificate.empty()) {
    well &= passes("certificate", [&] {
      const Certificate certificate({settings.certificate, settings.private_key});
      return "it and its key can be used";
    });
  }
  return check_devices(loop, settings, state, texts.worker_arguments(state.path())) && well;
}

}  // namespace teletensor::server
