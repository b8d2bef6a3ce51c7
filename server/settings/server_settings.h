// These are the settings of a server, as checked values, and the table that names them.
//
// A new setting is a member and a row here. It then has a flag, a variable of the environment and a
// key in the config file, and is in --help and --print-config.
#pragma once

#include <functional>

#include "server/settings/limits.h"
#include "server/settings/parsers.h"
#include "server/worker/sandbox.h"
#include "shared/backends/device_list.h"

namespace teletensor::server {

// A server that is stopping gives its sessions this long to be parked.
inline constexpr std::chrono::seconds kParkingTime = std::chrono::minutes(10);

struct CompilerSettings {
  bool enabled = true;
  std::filesystem::path python;  // With none, the server looks for one.
  std::chrono::seconds time = std::chrono::minutes(15);
  std::uint64_t memory_bytes = std::uint64_t{8} << 30;
};

struct ServerSettings {
  net::Endpoint listen{"127.0.0.1", net::kDefaultPort};
  std::optional<net::Endpoint> advertise;     // Port 0 stands for the port that is listened on.
  std::optional<net::Endpoint> peer_address;  // Likewise.
  Allowlist peers;
  std::vector<DeviceName> devices;  // With none, the server chooses.
  Isolation isolation = Isolation::kAuto;
  std::filesystem::path certificate;
  std::filesystem::path private_key;
  MetricsSetting metrics;
  bool json_log = false;
  std::chrono::seconds drain{};  // After a signal. A second signal cuts it short.
  CompilerSettings compiler;
  OpLibraries op_libraries;
  std::string hub = kUsualHub;  // Empty if it is off.
  std::chrono::seconds park_after = std::chrono::minutes(1);
  Limits limits;
};

struct SettingField {
  std::string flag() const;
  std::string variable() const;

  std::string key;
  std::string form;  // Of its value, for --help.
  std::string help;
  // Throws if the text is wrong.
  std::function<void(ServerSettings&, const std::string& text)> set;
  // Whether a worker's ServerSettings have it too.
  bool reaches_workers = false;
};

inline const std::vector<SettingField>& setting_fields() {
  static const std::vector<SettingField> kFields = [] {
    using S = ServerSettings;
    constexpr bool kReachesWorkers = true;
    const auto into = [](auto member, auto parse) {
      return [=](S& settings, const std::string& text) { settings.*member = parse(text); };
    };
    std::vector<SettingField> fields = {
        {"listen", "HOST:PORT", "Where to listen; port 0 picks a free port [127.0.0.1:7447]",
         into(&S::listen, parse_listen)},
        {"advertise", "HOST[:PORT]", "The address to put in links",
         into(&S::advertise, parse_public)},
        {"peer_address", "HOST[:PORT]", "Where other servers reach this one",
         into(&S::peer_address, parse_public)},
        {"peers", "LIST", "The servers that this one may dial, such as gpu2,10.0.0.0/24",
         into(&S::peers, parse_peers)},
        {"devices", "LIST", "cpu:N, cuda:0,1 or rocm:all [every GPU, else one CPU]",
         into(&S::devices, parse_devices), kReachesWorkers},
        {"isolation", "MODE", "How workers are confined: auto, uid or off [auto]",
         into(&S::isolation, parse_isolation), kReachesWorkers},
        {"certificate", "FILE", "A chain of certificates, for links that need no pin",
         into(&S::certificate, parse_path)},
        {"private_key", "FILE", "The certificate's key [in the same file]",
         into(&S::private_key, parse_path)},
        {"metrics", "HOST:PORT", "Where /metrics and /health are, or off [127.0.0.1:9447]",
         into(&S::metrics, parse_metrics)},
        {"log_format", "FORMAT", "text or json [text]", into(&S::json_log, parse_log_format)},
        {"drain", "TIME", "How long SIGTERM waits for sessions to end [none]",
         into(&S::drain, parse_time_or_none)},
        {"compiler", "PYTHON", "The Python that compiles graphs for torch.compile, or off [auto]",
         [](S& settings, const std::string& text) {
           settings.compiler.enabled = !means_no(text);
           settings.compiler.python = means_no(text) || means_default(text) ? "" : parse_path(text);
         },
         kReachesWorkers},
        {"compile_time", "TIME", "The longest that compiling one graph may take [15min]",
         [](S& settings, const std::string& text) {
           settings.compiler.time = parse_duration(text);
         },
         kReachesWorkers},
        {"compile_memory", "SIZE", "The host memory that compiling one graph may take [8GiB]",
         [](S& settings, const std::string& text) {
           settings.compiler.memory_bytes = parse_bytes(text);
         },
         kReachesWorkers},
        {"op_libraries", "LIST",
         "Packages or files of compiled PyTorch ops, besides torchvision's, or off",
         into(&S::op_libraries, parse_op_libraries), kReachesWorkers},
        {"hub", "URL", "Where the server fetches models for its users, or off [huggingface.co]",
         into(&S::hub, parse_hub), kReachesWorkers},
        {"park_after", "TIME", "How long a session is unused before it may be parked [1min]",
         into(&S::park_after, parse_duration), kReachesWorkers},
    };
    for (const LimitField& limit : kLimitFields) {
      fields.push_back({limit.key, std::array{"SIZE", "N", "TIME"}.at(std::size_t(limit.unit)),
                        limit.help,
                        [&limit](S& settings, const std::string& text) {
                          settings.limits.*limit.member = limit.parse(text);
                        },
                        kReachesWorkers});
    }
    return fields;
  }();
  return kFields;
}

}  // namespace teletensor::server
