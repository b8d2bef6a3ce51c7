#include "server/cli/operator_commands.h"

#include <algorithm>
#include <iostream>
#include <thread>

#include "schema/local.capnp.h"
#include "server/ipc/channel.h"
#include "server/store/store_folder.h"
#include "shared/backends/device_list.h"
#include "shared/base/settings.h"
#include "shared/net/link.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;
using Request = wire::OperatorRequest::Builder;

// The running server's status after the request; an empty object if none runs.
json ask_server(const StateFolder& state, const std::function<void(Request)>& fill) {
  Descriptor socket = state.connect_as_operator();
  if (!socket) return json::object();
  net::EventLoop loop;
  Channel channel(loop, std::move(socket));
  channel.send<wire::OperatorRequest>(std::cref(fill));
  try {
    Packet packet = loop.run(loop.within(4s, channel.receive()));
    const auto reply = packet.get<wire::OperatorReply>();
    if (reply.getRefusal().size() > 0) throw Error(ErrorKind::kValue, reply.getRefusal().cStr());
    return json::parse(reply.getJson().cStr());
  } catch (const kj::Exception& error) {
    throw Error(ErrorKind::kSilence, "the running server did not answer (",
                error.getDescription().cStr(), "); see its log, or restart it");
  }
}

json ask_running_server(const StateFolder& state, const std::function<void(Request)>& fill) {
  json status = ask_server(state, fill);
  if (!status.empty()) return status;
  throw Error(ErrorKind::kValue, "no server is running on ", printable(state.path().native()),
              "; name its folder with --state");
}

// "cuda:1,3" or "cpu:0,2" are those devices, and "all" is none in particular. Bare numbers are of
// the running server's kind of GPU.
std::vector<std::string> parse_granted_devices(const std::string& text, const json& served) {
  std::vector<std::string> names;
  std::string kind = gpu_kinds().front();
  for (const std::string& each : gpu_kinds()) {
    if (!served.empty() && served.front().get<std::string>().starts_with(each)) kind = each;
  }
  for (std::string item : split_list(lowercase(text))) {
    if (item == "all" || item == "auto" || item == "default") return {};
    if (const std::size_t colon = item.find(':'); colon != std::string::npos) {
      kind = item.substr(0, colon);
      item.erase(0, kind.size() + 1);
    }
    if (item.empty()) continue;
    const std::optional<std::uint64_t> index = parse_number(item);
    names.push_back(concat(kind, ":", index.value_or(0)));
    if (!index || !is_device_kind(kind) || std::ranges::count(names, names.back()) > 1)
      names.clear();
    if (names.empty()) break;
  }
  if (!names.empty()) return names;
  throw Error(ErrorKind::kValue, "--devices: '", printable(text),
              "' is not a list of different devices; write it like cuda:0,2, or all");
}

std::chrono::seconds parse_time_flag(std::string_view flag, const std::string& text) try {
  return parse_duration(text);
} catch (const Error& error) {
  throw Error(ErrorKind::kValue, flag, ": ", error.what());
}

bool is_user(const StateFolder& state, const std::string& name) {
  return std::ranges::count(state.read().users, name, &User::name) > 0;
}

std::uint64_t stored_bytes(const StateFolder& state, const std::string& user) {
  std::uint64_t total_bytes = 0;
  for (const StoreFolder::Item& item : StoreFolder(state.store_path(user), 0).list())
    total_bytes += item.size_bytes;
  return total_bytes;
}

}  // namespace

void invite(const StateFolder& state, const std::string& name, const SettingTexts& flags,
            const ConfigFile& config, const std::optional<std::string>& expires) {
  SettingTexts others = flags;
  const std::optional<std::string> granted = std::exchange(others.typed["devices"], std::nullopt);
  const ServerSettings given = others.parse();
  const json served = granted ? status_of(state).value("devices", json()) : json();
  const std::vector<std::string> devices = parse_granted_devices(granted.value_or("all"), served);
  if (served.is_array()) {
    for (const std::string& device : devices) {
      if (std::find(served.begin(), served.end(), device) != served.end()) continue;
      throw Error(ErrorKind::kValue, "--devices: the server has no ", device,
                  "; `teletensor status` lists its devices");
    }
  }
  const bool forever = lowercase(expires.value_or("never")) == "never";
  const std::int64_t expires_at =
      forever
          ? 0
          : seconds_since_1970() + 1 + parse_time_flag("--expires", expires.value_or("")).count();

  // Until a server has recorded its address, its settings say what that will be.
  const std::optional<net::Endpoint> advertised = state.read().address;
  const ServerSettings planned = advertised ? given : others.over(config).parse();
  const std::optional<net::Endpoint>& address = planned.advertise;
  const net::Endpoint usual = advertised.value_or(net::Endpoint{
      "127.0.0.1", planned.listen.port != 0 ? planned.listen.port : net::kDefaultPort});

  net::Link link{.endpoint = address.value_or(usual), .pin = state.pin_for_links()};
  if (link.endpoint.port == 0) link.endpoint.port = usual.port;
  if (!advertised && !address) {
    std::cerr << "teletensor: no server has started on " << printable(state.path().native())
              << " yet, so this link names " << usual << "; --advertise HOST:PORT changes that\n";
  }
  if (!is_user(state, name) && stored_bytes(state, name) > 0) {
    std::cerr << "teletensor: this link opens the store that an earlier " << name
              << " left. If that was someone else, run `teletensor revoke " << name
              << " --delete-store`, and invite again\n";
  }
  link.token = state.invite(name, [&](User& user) {
    for (const LimitField& field : kLimitFields) {
      if (!flags.get(field.key).empty()) user.limits.*field.member = given.limits.*field.member;
    }
    if (granted) user.devices = devices;
    if (expires) user.expires_at = expires_at;
  });
  std::cout << link.reveal() << '\n' << std::flush;
  if (expires) ask_server(state, [](Request request) { request.setFollowState(); });
}

void revoke(const StateFolder& state, const std::string& name, bool deletes_store) {
  const std::uint64_t size_bytes = stored_bytes(state, name);
  if (!deletes_store || size_bytes == 0 || is_user(state, name)) {
    state.revoke(name);
    std::cerr << "teletensor: revoked every link of " << name << '\n';
    ask_server(state, [](Request request) { request.setFollowState(); });
  }
  if (deletes_store) std::filesystem::remove_all(state.store_path(name));
  if (size_bytes == 0) return;
  std::cerr << "teletensor: " << (deletes_store ? "deleted" : "kept") << " the store of " << name
            << ", with " << format_bytes(size_bytes)
            << (deletes_store ? "\n" : "; revoke with --delete-store deletes it, also later\n");
}

void kick(const StateFolder& state, const std::string& session) {
  ask_running_server(state, [&](Request request) { request.setKick(session); });
}

void drain(const StateFolder& state, const std::string& deadline) {
  const std::chrono::seconds limit = parse_time_flag("--deadline", deadline);
  const json status =
      ask_running_server(state, [&](Request request) { request.setDrain(limit.count()); });
  std::cerr << "teletensor: waiting up to " << format_duration(limit) << " for "
            << status["sessions"].size() << " sessions to end\n";
  // At the deadline the server parks them, and then has 10 s to end the others.
  const auto give_up = std::chrono::steady_clock::now() + limit + kParkingTime + 15s;
  while (state.is_claimed()) {
    if (std::chrono::steady_clock::now() > give_up)
      throw Error(ErrorKind::kSilence, "the server has not stopped; see its log, or end process ",
                  status["pid"].get<int>());
    std::this_thread::sleep_for(50ms);
  }
}

json status_of(const StateFolder& state, bool with_loads) {
  json status = ask_server(state, [&](Request request) {
    if (with_loads) request.setMeasure();
  });
  const bool running = !status.empty();
  const Records records = state.read();
  status["running"] = running;
  status["state"] = printable(state.path().native());
  status["address"] = records.address ? json(concat(*records.address)) : json();
  if (!running) status["sessions"] = json::array();
  status["users"] = json::array();
  for (const User& user : records.users) {
    json entry = {{"name", user.name},
                  {"links", user.token_hashes.size()},
                  {"devices", user.devices},
                  {"expires_at", user.expires_at},
                  {"stored_bytes", stored_bytes(state, user.name)}};
    const Limits limits = limits_in_force(user.name, user.limits, records.defaults);
    for (const LimitField& field : kLimitFields)
      entry[field.stored_key] = (limits.*field.member).value_or(0);
    status["users"].push_back(entry);
  }
  return status;
}

}  // namespace teletensor::server
