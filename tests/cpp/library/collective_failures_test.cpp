#include <csignal>

#include "tests/cpp/library/groups.h"

namespace teletensor::testing {
namespace {

using namespace collective;
using namespace std::chrono_literals;
using Peers = std::vector<Peer>;

TT_IN_EACH_LAYOUT(CollectiveFailure);

// Every peer must get the same error, which is returned.
std::string expect_all_fail(const Peers& peers, ErrorKind kind, std::string_view part,
                            const std::function<Pending(std::size_t)>& call) {
  std::vector<Pending> pending;
  pending.reserve(peers.size());
  for (std::size_t i = 0; i < peers.size(); ++i) pending.push_back(call(i));
  std::string message = expect_error(kind, part, [&] { pending[0].wait(); });
  for (const Pending& own : pending)
    EXPECT_EQ(expect_error(kind, part, [&] { own.wait(); }), message);
  return message;
}

void expect_working(const Peers& peers) {
  std::vector<Pending> pending;
  for (const Peer& peer : peers) pending.push_back(all_reduce(peer, ones({2}, peer.device())));
  for (const Pending& own : pending)
    EXPECT_EQ(values_of(own.wait()), Floats(2, float(peers.size())));
}

TEST_P(CollectiveFailure, EachMismatchFailsForEveryCallerAndTheGroupGoesOn) {
  const Peers peers = register_peers(devices_in(GetParam(), 3));
  const auto x = [&](std::size_t i, const Shape& shape = {6}, DType dtype = DType::kF32) {
    return ones(shape, peers[i].device(), dtype);
  };
  const auto fails = [&](ErrorKind kind, std::string_view part,
                         const std::function<Pending(std::size_t)>& call) {
    const std::string message = expect_all_fail(peers, kind, part, call);
    expect_working(peers);
    return message;
  };
  using enum ErrorKind;
  const std::string shapes = fails(
      kValue, "all_reduce: the peers disagree on the shape: peer 0",
      [&](std::size_t i) { return all_reduce(peers[i], x(i, i == 2 ? Shape{2, 3} : Shape{6})); });
  EXPECT_NE(shapes.find("has [6], but peer 2"), std::string::npos) << shapes;
  fails(kValue, "has [400000]",
        [&](std::size_t i) { return all_reduce(peers[i], x(i, {i == 1 ? 400000 : 6})); });
  fails(kType, "disagree on the dtype", [&](std::size_t i) {
    return all_reduce(peers[i], x(i, {6}, i == 1 ? DType::kI32 : DType::kF32));
  });
  fails(kValue, "disagree on the reduction", [&](std::size_t i) {
    return all_reduce(peers[i], x(i), i == 0 ? Reduction::kMean : Reduction::kSum);
  });
  fails(kValue, "disagree on the operation",
        [&](std::size_t i) { return i == 1 ? barrier(peers[i]) : all_gather(peers[i], x(i)); });
  fails(kValue, "disagree on the root",
        [&](std::size_t i) { return reduce(peers[i], x(i), Reduction::kSum, PeerId(i / 2)); });
  fails(kValue, "there is no source",
        [&](std::size_t i) { return broadcast(peers[i], peers[i].device()); });
  fails(kValue, "more than one source: peer 0", [&](std::size_t i) {
    return i == 1 ? broadcast(peers[i], peers[i].device()) : broadcast(peers[i], x(i));
  });
  fails(kValue, "there is no peer 9", [&](std::size_t i) {
    return reduce(peers[i], x(i), Reduction::kSum, PeerId(i == 2 ? 9 : 0));
  });
  fails(kType, "Mean needs floats", [&](std::size_t i) {
    return all_reduce(peers[i], x(i, {6}, DType::kI64), Reduction::kMean);
  });
  fails(kValue, "all_reduce failed at peer 1", [&](std::size_t i) {
    return all_reduce(peers[i], i == 1 ? ones({6}, Device::host()) : x(i));
  });
  fails(kType, "dequantize it", [&](std::size_t i) {
    return all_gather(peers[i], i == 0 ? quantize(x(i), {QuantFormat::kInt8}) : x(i));
  });
  fails(kValue, "can't be split evenly among 3 peers",
        [&](std::size_t i) { return reduce_scatter(peers[i], x(i, {4})); });
  fails(kValue, "can't be split into the rows [1, 2, 4]",
        [&](std::size_t i) { return all_to_all(peers[i], x(i), {1, 2, i == 2 ? 4 : 3}); });
  expect_error(kValue, "send to itself", [&] { send(peers[0], x(0), PeerId{0}).wait(); });
  expect_error(kValue, "there is no peer 5", [&] { recv(peers[0], PeerId{5}).wait(); });
}

TEST_P(CollectiveFailure, StrategiesMustAgree) {
  const Devices devices = devices_in(GetParam(), 2);
  const auto configs = configs_for(devices);
  const Peers peers = {register_peer(PeerId{0}, devices[0], configs[0]),
                       register_peer(PeerId{1}, devices[1],
                                     configs[1].with_local_reduce_strategy(Strategy::tree(3)))};
  expect_all_fail(peers, ErrorKind::kValue, "disagree on the local strategy", [&](std::size_t i) {
    return reduce(peers[i], ones({1}, devices[i]), Reduction::kSum, PeerId{0});
  });
  expect_working(peers);
}

TEST_P(CollectiveFailure, ATimeoutNamesTheLatePeerToAllAndToItself) {
  const Devices devices = devices_in(GetParam(), 3);
  const Peers peers = register_peers(devices, {}, {.timeout = 1s});
  for (const Pending& pending : {barrier(peers[0]), barrier(peers[2])}) {
    const std::string message =
        expect_error(ErrorKind::kPeer, "did not join the barrier", [&] { pending.wait(); });
    EXPECT_TRUE(message.starts_with("peer 1 ")) << message;
  }
  expect_error(ErrorKind::kPeer, "within 1 s", [&] {
    // Its own call may cross the news on the wire.
    for (int i = 0; i < 2; ++i) barrier(peers[1]).wait();
  });
  expect_working(register_peers(devices));
}

TEST_P(CollectiveFailure, FinishAndResetEndAGroupAndFreeItsName) {
  const Devices devices = devices_in(GetParam(), 2);
  Peers peers = register_peers(devices);
  const Pending last = all_reduce(peers[1], ones({1}, devices[1]));
  const Pending own = all_reduce(peers[0], ones({1}, devices[0]));
  finish(peers[0]);
  finish(peers[0]);
  EXPECT_EQ(last.wait().item<int>(), 2);
  expect_error(ErrorKind::kValue, "peer 0 has finished", [&] { (void)barrier(peers[0]); });
  expect_error(ErrorKind::kPeer, "has left the group", [&] { barrier(peers[1]).wait(); });

  peers = register_peers(devices);
  const Pending unmatched = barrier(peers[0]);
  reset();
  expect_error(ErrorKind::kPeer, "dropped by reset", [&] { unmatched.wait(); });
  expect_error(ErrorKind::kPeer, "dropped by reset", [&] { (void)barrier(peers[1]); });
  expect_working(register_peers(devices));
}

TEST_P(CollectiveFailure, AGroupThatDoesNotFormSaysWhoCame) {
  const Devices devices = devices_in(GetParam(), 4);
  const auto configs = configs_for(devices);
  const GroupOptions options{.name = concat("partial ", GetParam()), .timeout = 1s};
  const Peer first = register_peer(PeerId{5}, devices[0], configs[0], options);
  const Peer second = register_peer(PeerId{8}, devices[1], configs[1], options);
  expect_error(ErrorKind::kValue, "peer 5 can't register: that id is already in the group",
               [&] { register_peer(PeerId{5}, devices[2], configs[2], options); });
  for (const Peer& peer : {first, second})
    expect_error(ErrorKind::kPeer, "did not form within 1 s: only peers 5 and 8 have registered",
                 [&] { peer.group(); });
}

class Registration : public ::testing::Test {
 protected:
  void TearDown() override { reset(); }
};

TEST_F(Registration, EachRefusalHasItsOwnMessage) {
  const Devices remote = devices_in("ThreeServers", 4);
  const auto configs = configs_for(remote);
  const auto refused = [](ErrorKind kind, std::string_view why, const Device& device,
                          const CollectiveConfig& config) {
    expect_error(kind, why, [&] { register_peer(PeerId{9}, device, config); });
  };
  using enum ErrorKind;
  refused(kUnsupported, "collectives are unavailable on host", Device::host(), {});
  refused(kUnsupported, "collectives are unavailable on capture", Device::capture(), {});
  refused(kBadLink, "global_address: malformed link", remote[0],
          configs[0].with_global_address("gpu:7447"));
  refused(kValue, "node_address: the host is not a name", remote[0],
          configs[0].with_node_address("a b"));
  expect_error(kValue, "the timeout must be",
               [&] { register_peer({}, remote[0], {}, {.timeout = 0s}); });
  {
    const Peer first = register_peer(PeerId{0}, remote[0], configs[0]);
    refused(kValue, "its num_nodes is 2, but that of peer 0 is 3", remote[1],
            configs[1].with_num_nodes(2));
    refused(kValue, "its num_devices is 3, but that of peer 0 on the same node is 2", remote[3],
            configs[3].with_num_devices(3));
  }
  const CollectiveConfig pair = CollectiveConfig().with_num_devices(2);
  const Peer first = register_peer(PeerId{0}, remote[0], pair);
  refused(kValue, "it is on another server", remote[1], pair);
  for (const std::string& layout : layouts()) {
    if (layout != "Cpu" && layout != "Wgpu" && layout != "LibTorch" && layout != "ManySessions")
      continue;
    if (lacks_gpu(layout)) continue;
    const Device other = devices_in(layout, 1)[0];
    refused(kValue, "all local or all remote, and all LibTorch's or none", other, pair);
    if (other.kind() != DeviceKind::kRemote)
      refused(kUnsupported, "only Remote devices join", other, configs[0]);
  }
  const Peer second = register_peer(PeerId{1}, remote[3], pair);
  refused(kValue, "its node already has its 2 peers", remote[0], pair);
  expect_working({first, second});
}

TEST_F(Registration, AnyServerCanBeTheRendezvous) {
  const Devices devices = devices_in("ThreeServers", 2);
  const auto meeting_at = [&](const std::string& link) {
    const auto configs = configs_for(devices);
    return Peers{register_peer(PeerId{0}, devices[0], configs[0].with_global_address(link)),
                 register_peer(PeerId{1}, devices[1], configs[1].with_global_address(link))};
  };
  std::string link = shared_server().link();
  expect_working(meeting_at(link));
  link[20] = link[20] == '0' ? '1' : '0';
  expect_error(ErrorKind::kValue, "does not accept the token",
               [&] { meeting_at(link)[0].group(); });
}

TEST(LostPeer, APoisonedPeerFailsItsCallForAllAndACopyPoisonsOnlyItsTarget) {
  const Devices devices = devices_in("ThreeServers", 2);
  const Peers peers = register_peers(devices);
  const Tensor bad =
      select(ones({2}, devices[1]), 0, Tensor::from<std::int64_t>({0, 7}, devices[1]));
  const std::string message = expect_all_fail(
      peers, ErrorKind::kIndex, "all_reduce failed at peer 1",
      [&](std::size_t i) { return all_reduce(peers[i], i == 1 ? bad : ones({2}, devices[i])); });
  EXPECT_NE(message.find("has no index 7"), std::string::npos) << message;
  const Tensor moved = bad.to_device(devices[0]);
  for (int i = 0; i < 2; ++i)
    expect_error(ErrorKind::kIndex, "has no index 7", [&] { values_of(moved); });
  expect_error(ErrorKind::kIndex, "has no index 7", [&] { devices[1].synchronize(); });
  expect_working(peers);
  for (const Device& device : devices) device.synchronize();
}

TEST(LostPeer, AKilledServerIsNamedToEveryCallerAndANewGroupWorks) {
  const LocalServer victim;
  Devices devices = devices_in("ThreeServers", 2);
  devices.push_back(Device::remote(victim.link()));
  const Peers peers = register_peers(devices);
  const Pending waiting = all_reduce(peers[0], ones({1 << 20}, devices[0]));
  const Tensor kept = ones({1}, devices[2]).to_device(devices[0]);
  EXPECT_EQ(kept.item<int>(), 1);
  kill(victim.pid(), SIGKILL);
  const Deadline limit(20s);
  expect_error(ErrorKind::kPeer, "peer 2 (on 127.0.0.1:", [&] { waiting.wait(); });
  expect_error(ErrorKind::kPeer, "has dropped its link", [&] { barrier(peers[1]).wait(); });
  expect_error(ErrorKind::kSessionEnded, "has ended", [&] { barrier(peers[2]).wait(); });
  expect_working(register_peers({devices[0], devices[1]}));
  EXPECT_EQ(kept.item<int>(), 1);
}

TEST(LostPeer, OneOutsideTheAllowlistIsNamedToAllWithTheLineThatAllowsIt) {
  const Scratch scratch;
  const auto config = scratch.write("config.toml", "peers = ['gpu-box']\n");
  const LocalServer strict({.flags = {"--config=" + config.string()}});
  Devices devices = devices_in("ThreeServers", 2);
  devices.push_back(Device::remote(strict.link()));
  const auto configs = configs_for(devices);
  Peers peers;
  for (std::uint32_t i = 0; i < 3; ++i)
    peers.push_back(register_peer(PeerId{i}, devices[i], configs[i]));
  for (const Peer& peer : peers)
    expect_error(ErrorKind::kPeer,
                 "config needs the line: peers = [\"127.0.0.1:", [&] { (void)barrier(peer); });
  const std::string message = expect_error(ErrorKind::kPeer, "can't copy from the server at",
                                           [&] { ones({1}, devices[0]).to_device(devices[2]); });

  const std::size_t line = message.find("peers = [");
  scratch.write("config.toml", message.substr(line, message.find(']', line) + 1 - line));
  EXPECT_EQ(ones({1}, devices[0]).to_device(devices[2]).item<int>(), 1);
}

TEST(LostPeer, OneAtAWrongAddressIsNamed) {
  const Devices devices = devices_in("ThreeServers", 3);
  const auto configs = configs_for(devices);
  const std::uint16_t closed_port = [] {
    const LocalServer gone;
    return configs_for({Device::remote(gone.link())})[0].data_service_port.value_or(0);
  }();
  for (const auto& [port, why] :
       {std::pair(closed_port, "can't be reached from the server at"),
        std::pair(configs[2].data_service_port.value_or(0), "is not at that address")}) {
    const Peers peers = {register_peer(PeerId{0}, devices[0], configs[0].with_num_nodes(2)),
                         register_peer(PeerId{1}, devices[1],
                                       configs[1].with_num_nodes(2).with_data_service_port(port))};
    for (const Peer& peer : peers)
      expect_error(ErrorKind::kPeer, concat("peer 1 (on 127.0.0.1:", port, ") ", why),
                   [&] { peer.group(); });
  }
}

TEST(LostPeer, AReceiverWithNoRoomFailsTheCallAndKeepsItsSession) {
  const LocalServer small({.flags = {"--memory=1MiB"}});
  const Devices devices = {devices_in("ThreeServers", 1)[0], Device::remote(small.link())};
  const Peers peers = register_peers(devices);
  const Pending sent = broadcast(peers[0], ones({16 << 20}, devices[0]));
  expect_error(ErrorKind::kPeer, "out of memory", [&] { broadcast(peers[1], devices[1]).wait(); });
  expect_error(ErrorKind::kPeer, "peer 1 (on", [&] { sent.wait(); });
  EXPECT_EQ(sum(ones({1000}, devices[1])).item<int>(), 1000);
}

}  // namespace
}  // namespace teletensor::testing
