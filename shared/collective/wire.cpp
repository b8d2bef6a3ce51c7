#include "shared/collective/wire.h"

#include <algorithm>

#include "shared/base/error.h"

namespace teletensor::wire {
namespace {

constexpr std::size_t kMaxMessageChars = 8192;
constexpr std::size_t kMaxFieldBytes = 300;

capnp::Data::Reader as_data(const std::string& bytes) {
  return kj::arrayPtr(bytes.data(), bytes.size()).asBytes();
}

std::string field(kj::ArrayPtr<const kj::byte> bytes) {
  if (bytes.size() > kMaxFieldBytes)
    throw Error(ErrorKind::kValue, "a name in a roster is too long");
  return {bytes.asChars().begin(), bytes.size()};
}

void write(Strategy::Builder out, collective::Strategy strategy) {
  out.setKind(Strategy::Kind(strategy.kind));
  out.setArity(strategy.arity);
}

collective::Strategy read(Strategy::Reader in) {
  if (int(in.getKind()) > int(collective::Strategy::kLastKind))
    throw Error(ErrorKind::kValue, "a strategy is unknown");
  return {collective::Strategy::Kind(in.getKind()), in.getArity()};
}

}  // namespace

void write(RosterEntry::Builder out, const collective::Entry& entry) {
  out.setId(std::uint32_t(entry.id));
  out.setNode(as_data(entry.node));
  out.setBackend(entry.backend);
  out.setDevice(std::uint32_t(entry.device));
  out.setAddress(entry.address);
  out.setServerName(entry.server_name);
  out.setPin(as_data(entry.pin));
}

collective::Entry read(RosterEntry::Reader in) {
  return {collective::PeerId(in.getId()),
          field(in.getNode()),
          field(in.getBackend().asBytes()),
          DeviceId(in.getDevice()),
          field(in.getAddress().asBytes()),
          field(in.getServerName().asBytes()),
          field(in.getPin())};
}

void write(Roster::Builder out, const collective::Roster& roster) {
  out.setKey(as_data(roster.key));
  auto entries = out.initEntries(roster.size());
  for (unsigned i = 0; i < entries.size(); ++i) write(entries[i], roster.entries[i]);
  out.setTimeoutMs(roster.timeout.count());
  out.setCallsPeersRanks(roster.calls_peers_ranks);
}

collective::Roster read(Roster::Reader in) {
  const auto entries = in.getEntries();
  if (in.getKey().size() != collective::kGroupKeyBytes)
    throw Error(ErrorKind::kValue, "a group's key must have ", collective::kGroupKeyBytes,
                " bytes");
  if (entries.size() == 0 || entries.size() > collective::kMaxPeers) {
    throw Error(ErrorKind::kValue, "a group can have 1 to ", collective::kMaxPeers, " peers, not ",
                entries.size());
  }
  collective::Roster roster{
      field(in.getKey()), {}, read_timeout(in.getTimeoutMs()), in.getCallsPeersRanks()};
  for (const auto entry : entries) roster.entries.push_back(read(entry));
  return roster;
}

void write(CollectiveConfig::Builder out, const collective::CollectiveConfig& config) {
  out.setNumDevices(config.num_devices);
  write(out.initLocalAllReduceStrategy(), config.local_all_reduce_strategy);
  write(out.initLocalReduceStrategy(), config.local_reduce_strategy);
  write(out.initLocalBroadcastStrategy(), config.local_broadcast_strategy);
  write(out.initGlobalAllReduceStrategy(), config.global_all_reduce_strategy);
  write(out.initGlobalReduceStrategy(), config.global_reduce_strategy);
  write(out.initGlobalBroadcastStrategy(), config.global_broadcast_strategy);
  out.setNumNodes(config.num_nodes.value_or(0));
  if (config.global_address) out.setGlobalAddress(*config.global_address);
  if (config.node_address) out.setNodeAddress(*config.node_address);
  out.setDataServicePort(config.data_service_port.value_or(0));
}

collective::CollectiveConfig read(CollectiveConfig::Reader in) {
  collective::CollectiveConfig config{in.getNumDevices(),
                                      read(in.getLocalAllReduceStrategy()),
                                      read(in.getLocalReduceStrategy()),
                                      read(in.getLocalBroadcastStrategy()),
                                      read(in.getGlobalAllReduceStrategy()),
                                      read(in.getGlobalReduceStrategy()),
                                      read(in.getGlobalBroadcastStrategy())};
  if (in.getNumNodes() != 0) config.num_nodes = in.getNumNodes();
  if (in.hasGlobalAddress()) config.global_address = in.getGlobalAddress();
  if (in.hasNodeAddress()) config.node_address = in.getNodeAddress();
  if (in.getDataServicePort() != 0) config.data_service_port = in.getDataServicePort();
  config.validate();
  return config;
}

void write(Failure::Builder out, const Error& error) {
  out.setKind(error.kind() <= ErrorKind::kPeer ? Failure::Kind(error.kind())
                                               : Failure::Kind::RUNTIME);
  out.setMessage(std::string(error.what()).substr(0, kMaxMessageChars));
}

Error read(Failure::Reader in) {
  std::istringstream lines(in.getMessage().cStr());
  std::string text;
  for (std::string line; std::getline(lines, line);)
    text += (text.empty() ? "" : "\n") + printable(line);
  return Error(in.getKind() <= Failure::Kind::PEER ? ErrorKind(in.getKind()) : ErrorKind::kRuntime,
               text);
}

void write(Outcome::Builder out, const collective::Completion& completion) {
  const collective::Declaration& call = completion.call;
  if (completion.failure) {
    write(out.initFailure(), *completion.failure);
  } else if (call.discovers_outputs) {
    out.setDtype(wire::DType(call.dtype));
    out.setShape(kj::arrayPtr(call.shape.data(), call.shape.size()));
    out.setOutputs(kj::arrayPtr(call.outputs.data(), call.outputs.size()));
  }
}

std::chrono::milliseconds read_timeout(std::uint64_t milliseconds) {
  constexpr std::chrono::milliseconds kLongest = collective::kLongestTimeout;
  return std::chrono::milliseconds(std::clamp<std::uint64_t>(milliseconds, 1, kLongest.count()));
}

}  // namespace teletensor::wire
