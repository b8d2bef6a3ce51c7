// Groups as the wire shows them: tickets, the rendezvous, and requests that no client would make.

#include <sys/resource.h>

#include "client/connection/handshake.h"
#include "client/group/remote_group.h"
#include "server/cluster/allowlist.h"
#include "tests/cpp/expect_error.h"
#include "tests/cpp/test_server.h"

namespace teletensor::testing {
namespace {

using namespace std::chrono_literals;
using namespace collective;

// A session with the four bytes "abcd" in a storage.
struct Session {
  Session() { stream().upload(bytes, 0, "abcd", nullptr); }

  client::Stream& stream() const { return connection->stream(); }
  Entry entry(std::uint32_t id) const { return client::entry_for(*connection, PeerId{id}, {}); }

  std::string read() const {
    std::string values(4, '\0');
    stream().download(bytes, 0, values);
    return values;
  }

  client::GroupCall broadcast(bool as_source) const {
    client::GroupCall call{.declaration = {.operation = Operation::kBroadcast}, .reported = true};
    (as_source ? call.declaration.inputs : call.declaration.outputs) = {4};
    (as_source ? call.inputs : call.outputs) = {{bytes}};
    return call;
  }

  std::string failure_of(const std::shared_ptr<client::Report>& report) const {
    const std::optional<Error> failure = stream().await(*report).failure;
    return failure ? failure->what() : "";
  }

  std::shared_ptr<client::Connection> connection =
      std::make_shared<client::Connection>(server_link(), client::ConnectionOptions());
  StorageId bytes = stream().allocate({}, 4);
};

std::shared_ptr<const Roster> shared(const Roster& roster) {
  return std::make_shared<const Roster>(roster);
}

void expect_part(const std::string& text, std::string_view part) {
  EXPECT_NE(text.find(part), std::string::npos) << text;
}

TEST(Tickets, ASessionThatTheRosterLacksCanNeitherJoinNorRead) {
  const Session source;
  const Session member;
  const Session intruder;
  source.stream().upload(source.bytes, 0, "keep", nullptr);
  const Roster roster{client::new_group_key(), {source.entry(0), member.entry(1)}, 60s};
  client::RemoteGroup first(source.connection, shared(roster), 0);
  const auto sent = first.submit(source.broadcast(true));

  // With a copy of the ticket, and then with one that puts it in the member's place.
  expect_error(ErrorKind::kValue, "does not list this session", [&] {
    client::RemoteGroup(intruder.connection, shared(roster), 1).wait_until_joined();
  });
  Roster forged = roster;
  forged.entries[1] = intruder.entry(1);
  client::RemoteGroup impostor(intruder.connection, shared(forged), 1);
  const auto stolen = impostor.submit(intruder.broadcast(false));
  EXPECT_FALSE(intruder.stream().await(*stolen, std::chrono::steady_clock::now() + 500ms));

  client::RemoteGroup second(member.connection, shared(roster), 1);
  EXPECT_EQ(member.failure_of(second.submit(member.broadcast(false))), "");
  EXPECT_EQ(source.failure_of(sent), "");
  EXPECT_EQ(member.read(), "keep");
  EXPECT_FALSE(intruder.stream().poll(*stolen));
}

TEST(GroupRequests, BadOnesFailAloneAndTheSessionGoesOn) {
  const Session own;
  const Roster roster{client::new_group_key(), {own.entry(0)}, 60s};
  client::RemoteGroup peer(own.connection, shared(roster), 0);
  const auto failure = [&](const std::function<void(client::GroupCall&)>& spoil) {
    client::GroupCall call = own.broadcast(true);
    spoil(call);
    return own.failure_of(peer.submit(call));
  };
  using Call = client::GroupCall;
  expect_part(failure([](Call& call) { call.inputs[0].offset_bytes = 1; }),
              "lie outside a storage");
  expect_part(failure([](Call& call) { call.inputs[0].offset_bytes = UINT64_MAX; }),
              "lie outside a storage");
  expect_part(failure([](Call& call) { call.inputs[0].storage = StorageId{77}; }), "no storage 77");
  expect_part(failure([](Call& call) { call.inputs.clear(); }), "not as many as it declares");
  expect_part(failure([](Call& call) { call.declaration.shape = {INT64_MAX / 2}; }), "overflows");
  expect_part(failure([](Call& call) { call.declaration.root = 3; }), "not among the 1");
  expect_part(failure([](Call& call) { call.declaration.local = Strategy::tree(0); }),
              "arity of 1");
  expect_part(failure([&](Call& call) {
                call.declaration.discovers_outputs = true;
                call.discovered = own.bytes;
              }),
              "not a new one");
  expect_part(failure([](Call& call) {
                call.declaration.dtype = DType::kI16;
                call.declaration.inputs = {1};
                call.inputs[0].offset_bytes = 1;
              }),
              "not aligned");
  EXPECT_EQ(failure([](Call&) {}), "");
  expect_error(ErrorKind::kValue, "not this session's to join",
               [&] { client::RemoteGroup(own.connection, shared(roster), 5).wait_until_joined(); });
  Roster other{client::new_group_key(), roster.entries, 60s};
  other.entries[0].device = DeviceId{9};
  client::RemoteGroup refused(own.connection, shared(other), 0);
  expect_error(ErrorKind::kValue, "a device that this session lacks",
               [&] { refused.wait_until_joined(); });
  expect_part(own.failure_of(refused.submit(own.broadcast(true))), "not in that group");
  EXPECT_EQ(own.read(), "abcd");
}

TEST(GroupRequests, OneThatIsNoMessageEndsOnlyItsSession) {
  const Session bystander;
  for (const std::string& message : {std::string(), std::string(5, 'x'), std::string(64, '\xff')}) {
    const Session own;
    own.stream().start(message, nullptr);
    expect_error(ErrorKind::kSessionEnded, "broke the protocol", [&] { own.read(); });
  }
  EXPECT_EQ(bystander.read(), "abcd");
}

TEST(GroupRequests, ASessionsGroupsAreBoundedAndLeavingMakesRoom) {
  const Session own;
  std::deque<client::RemoteGroup> peers;
  const auto join = [&] {
    peers.emplace_back(own.connection, shared({client::new_group_key(), {own.entry(0)}, 60s}), 0)
        .wait_until_joined();
  };
  for (int i = 0; i < 256; ++i) join();
  expect_error(ErrorKind::kValue, "at most 256 groups", join);
  peers.pop_front();
  join();
}

// Each caller is as another process would be, with no registry in common.
std::future<Roster> meet(const std::string& group, std::uint32_t id, const std::string& node,
                         std::uint32_t nodes, std::chrono::milliseconds patience = 60s) {
  const CollectiveConfig config{.num_nodes = nodes,
                                .global_address = server_link().reveal(),
                                .node_address = "a",
                                .data_service_port = 1};
  return std::async(std::launch::async, [=] {
    net::EventLoop loop;
    return client::meet(loop, group, {.id = PeerId{id}, .node = node}, config, 60s,
                        loop.after(patience));
  });
}

TEST(Rendezvous, AConflictReachesEveryCallerTheLateOneTooAndARetryWorks) {
  auto first = meet("conflict", 1, "a", 3);
  auto second = meet("conflict", 2, "b", 2);
  const std::string why =
      expect_error(ErrorKind::kValue, "all nodes must agree", [&] { first.get(); });
  expect_error(ErrorKind::kValue, why, [&] { second.get(); });
  expect_error(ErrorKind::kValue, why, [&] { meet("conflict", 3, "c", 3).get(); });

  first = meet("conflict", 1, "a", 2);
  const Roster roster = meet("conflict", 2, "b", 2).get();
  EXPECT_EQ(first.get().key, roster.key);
  EXPECT_EQ(roster.entries.at(1).node, "b");
}

TEST(Rendezvous, TheLargestGroupFormsThroughTheGate) {
  rlimit files{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &files), 0);
  files.rlim_cur = files.rlim_max;
  if (files.rlim_max < 16 * kMaxPeers || setrlimit(RLIMIT_NOFILE, &files) != 0)
    GTEST_SKIP() << "this process may not open enough files";
  std::vector<std::future<Roster>> callers;
  callers.reserve(kMaxPeers);
  for (std::uint32_t id = 0; id < kMaxPeers; ++id)
    callers.push_back(meet("largest", id, concat(std::string(200, 'n'), id), kMaxPeers));
  for (std::future<Roster>& caller : callers) EXPECT_EQ(caller.get().size(), kMaxPeers);
}

TEST(Rendezvous, ARepeatedIdIsRefused) {
  auto first = meet("repeat", 1, "a", 2);
  expect_error(ErrorKind::kValue, "that id is already in the group",
               [&] { meet("repeat", 1, "b", 2).get(); });
  expect_error(ErrorKind::kValue, "that id is already in the group", [&] { first.get(); });
}

TEST(Rendezvous, ACallerThatGoesAwayIsWithdrawn) {
  expect_error(ErrorKind::kUnreachable, "cancelled",
               [&] { meet("withdrawn", 1, "a", 2, 500ms).get(); });
  auto again = meet("withdrawn", 1, "c", 2);
  EXPECT_EQ(meet("withdrawn", 2, "b", 2).get().entries.at(0).node, "c");
  EXPECT_EQ(again.get().size(), 2U);
}

TEST(Allowlist, MatchesNamesAddressesPortsAndNetworks) {
  const server::Allowlist list(
      {" GPU-2 ", "gpu-3:7000", "192.0.2.7:7447", "198.51.100.128/25", "2001:db8::/32", "[::1]:9"});
  EXPECT_TRUE(list.names({"gpu-2", 1}));
  EXPECT_TRUE(list.names({"gpu-3", 7000}));
  EXPECT_FALSE(list.names({"gpu-3", 7001}));
  EXPECT_FALSE(list.names({"gpu-22", 1}));
  net::EventLoop loop;
  // Numeric hosts, which are parsed and never dialled.
  for (const auto& [text, allowed] :
       std::map<std::string, bool>{{"192.0.2.7:7447", true},
                                   {"192.0.2.7:22", false},
                                   {"192.0.2.8:7447", false},
                                   {"198.51.100.128:1", true},
                                   {"198.51.100.127:1", false},
                                   {"[::ffff:198.51.100.255]:1", true},
                                   {"[2001:db8:5::1]:1", true},
                                   {"[2001:db9::1]:1", false},
                                   {"[::1]:9", true},
                                   {"127.0.0.1:9", false}}) {
    EXPECT_EQ(list.covers(loop.run(net::resolve(loop, net::Endpoint::parse(text))).front()),
              allowed)
        << text;
  }
}

}  // namespace
}  // namespace teletensor::testing
