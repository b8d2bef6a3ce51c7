// Programs on a server, beside the same ops sent one by one. On a GPU they run as its graphs.

#include <fstream>
#include <map>
#include <numeric>
#include <random>

#include "client/connection/connection.h"
#include "shared/ops/core/table.h"
#include "tests/cpp/library/devices.h"
#include "tests/gpu/simulator/faults.h"

namespace teletensor::testing {
namespace {

using client::Capture;

constexpr std::int64_t kLength = 8;
using Id = std::shared_ptr<const StorageId>;  // It frees its storage.
using Ids = std::vector<Id>;

// Core ops on vectors of floats, with no library in between.
class Session {
 public:
  explicit Session(const std::string& link)
      : connection_(net::Link::parse(link), {.native_backend = true}) {}

  client::Stream& stream() { return connection_.stream(); }

  Id own(StorageId id) {
    return {new StorageId(id), [this](const StorageId* freed) {
              stream().release(*freed);
              delete freed;
            }};
  }

  template <class T>
  void write(const Id& id, const std::vector<T>& values) {
    stream().upload(*id, 0, {reinterpret_cast<const char*>(values.data()), kLength * sizeof(T)},
                    nullptr);
  }

  Id blank(std::size_t element_bytes = 4) {
    return own(stream().allocate({}, kLength * element_bytes));
  }

  Id filled(float first) {
    Floats values(kLength);
    std::iota(values.begin(), values.end(), first);
    Id id = blank();
    write(id, values);
    return id;
  }

  Floats read(const Id& id) {
    Floats values(kLength);
    stream().download(*id, 0, {reinterpret_cast<char*>(values.data()), kLength * sizeof(float)});
    return values;
  }

  Id binary(std::string_view op, const Id& a, const Id& b) {
    CallWriter call(op, {}, DType::kF32, false, 2);
    put(call, a);
    put(call, b);
    return run(call);
  }

  void assign(const Id& target, const Id& source, std::int64_t first = 0) {
    CallWriter call("core::assign", {}, DType::kF32, false, 2);
    put(call, target, Access::kOverwrite, first);
    put(call, source, Access::kRead, first);
    run(call);
  }

  Id gather(const Id& source, const Id& indices) {
    CallWriter call("core::gather", {}, DType::kF32, false, 3);
    put(call, source);
    call.integer(0);
    call.tensor(contiguous_layout(DType::kI64, {kLength}).view(), {}, *indices, 0);
    return run(call);
  }

  Id rand(std::uint64_t seed) {
    CallWriter call("core::rand", {}, DType::kF32, true, 2);
    call.integers(Shape{kLength});
    call.dtype(DType::kF32);
    call.seed(seed);
    return run(call);
  }

 private:
  static void put(CallWriter& call, const Id& id, Access access = Access::kRead,
                  std::int64_t first = 0) {
    call.tensor(contiguous_layout(DType::kF32, {kLength - first}).view(), {access}, *id, first);
  }

  Id run(const CallWriter& call) {
    const ops::Layouts layouts = ops::infer(Signature::decode(call.signature())).outputs;
    client::EncodedSignature signature{call.signature({layouts.begin(), layouts.end()})};
    StorageId output{};
    stream().run(signature, call.operands(), {&output, layouts.size()});
    return layouts.empty() ? nullptr : own(output);
  }

  client::Connection connection_;
};

// The same ops for the same seed. It updates some of `state`, and returns a few new values.
Ids random_body(Session& session, unsigned seed, const Ids& state, const Id& indices) {
  std::mt19937 random(seed);
  Ids values = state;
  const auto any = [&] { return values[random() % values.size()]; };
  const auto add_value = [&] {
    const Id a = any();
    const Id b = any();
    const unsigned choice = random() % 16;
    if (choice == 0) return values.push_back(session.gather(a, indices));
    if (choice == 1) return values.push_back(session.rand(random()));
    if (choice == 2) return session.assign(values.emplace_back(session.blank()), a);
    if (choice < 6 && a != b) return session.assign(a, b, std::int64_t(random() % 2) * 3);
    values.push_back(session.binary(choice % 2 == 0 ? "core::subtract" : "core::maximum", a, b));
  };
  for (int step = 0; step < 40; ++step) {
    add_value();
    if (values.size() > state.size() + 4)
      values.erase(values.begin() + std::ssize(state) + std::int64_t(random() % 4));
  }
  values.push_back(session.gather(any(), indices));
  return {values.begin() + std::ssize(state), values.end()};
}

class Programs : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    TT_SKIP_WITHOUT_GPU(GetParam());
    session = std::make_unique<Session>(server().link());
  }

  // The simulator can write its log only outside the sandbox.
  static const LocalServer& server() {
    if (GetParam() == "Remote") return shared_server();
    const std::string kind = kind_in(GetParam());
    if (!gpus_are_simulated(kind)) return gpu_server(kind);
    setenv("SIMULATED_GRAPH_LOG", graph_log().c_str(), 1);
    static std::map<std::string, LocalServer> by_kind;
    return by_kind.try_emplace(kind, LocalServerOptions{{"--isolation=off"}, kind}).first->second;
  }

  static std::filesystem::path graph_log() {
    static const Scratch kFolder;
    return kFolder.path / "launches";
  }

  // The count of nodes in each graph that has been launched since the last call, if that is known.
  static std::optional<std::vector<int>> take_launches() {
    if (GetParam() == "Remote" || !gpus_are_simulated(kind_in(GetParam()))) return std::nullopt;
    std::ifstream log(graph_log());
    std::vector<int> launches(std::istream_iterator<int>(log), {});
    std::filesystem::remove(graph_log());
    return launches;
  }

  // The error's kind, if there is one.
  std::optional<ErrorKind> finish() {
    try {
      session->stream().synchronize();
      return std::nullopt;
    } catch (const Error& error) {
      return error.kind();
    }
  }

  void expect_same(const Ids& found, const Ids& expected) {
    ASSERT_EQ(found.size(), expected.size());
    for (std::size_t i = 0; i < found.size(); ++i)
      ASSERT_EQ(session->read(found[i]), session->read(expected[i])) << "tensor " << i;
  }

  // Each round has other indices, and one has a bad one.
  void compare_rounds(const Id& indices, const std::function<Ids(int)>& eagerly,
                      const std::function<Ids(int)>& replayed, const std::array<Ids, 2>& states) {
    for (int round = 0; round < 8; ++round) {
      SCOPED_TRACE(concat("round ", round));
      const bool is_bad = round == 4;
      session->write<std::int64_t>(indices, {round, 1, 7, 3, is_bad ? 8 : 2, 5, 0, 0});
      const Ids expected = eagerly(round);
      ASSERT_EQ(finish().has_value(), is_bad);
      const Ids found = replayed(round);
      ASSERT_EQ(finish().has_value(), is_bad);
      expect_same(states[1], states[0]);
      if (!is_bad) expect_same(found, expected);
    }
  }

  Ids new_state() { return {session->filled(1), session->filled(-3), session->filled(0.5)}; }

  std::unique_ptr<Session> session;
};

INSTANTIATE_TEST_SUITE_P(, Programs, ::testing::Values("Remote", "RemoteCuda", "RemoteRocm"),
                         [](const auto& test) { return test.param; });

TEST_P(Programs, RandomOnesWithBoundResultsEqualTheirOps) {
  const Id indices = session->blank(8);
  for (unsigned seed = 0; seed < 25 && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    const std::array states = {new_state(), new_state()};
    Capture capture;
    const Ids results = random_body(*session, seed, states[1], indices);
    const auto program = capture.end();
    const auto replayed = [&](int round) {
      if (round == 6) session->stream().trim_memory();
      session->stream().replay(*program, 1, {}, {}, {});
      return Ids(results);
    };
    compare_rounds(
        indices, [&](int) { return random_body(*session, seed, states[0], indices); }, replayed,
        states);
  }
  if (const auto launches = take_launches()) {
    EXPECT_GT(launches->size(), 25U * 6);
  }
}

TEST_P(Programs, RandomOnesWithInputsAndOutputsEqualTheirOps) {
  const Id indices = session->blank(8);
  for (unsigned seed = 100; seed < 125 && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    std::array states = {new_state(), new_state()};
    Capture capture;
    for (const Id& input : states[1]) capture.add_input(*input);
    std::vector<StorageId> outputs;
    for (const Id& result : random_body(*session, seed, states[1], indices)) {
      ASSERT_TRUE(capture.add_output(*result));
      outputs.emplace_back();
    }
    const auto program = capture.end();
    Ids earlier;  // So that a new input is somewhere else.
    const auto eagerly = [&](int round) {
      for (Ids& state : states)
        earlier.push_back(std::exchange(state[0], session->filled(float(round))));
      return random_body(*session, seed, states[0], indices);
    };
    const auto replayed = [&](int) {
      const std::array inputs = {*states[1][0], *states[1][1], *states[1][2]};
      session->stream().replay(*program, 1, inputs, outputs, {});
      Ids results;
      for (const StorageId id : outputs) results.push_back(session->own(id));
      return results;
    };
    compare_rounds(indices, eagerly, replayed, states);
  }
  if (const auto launches = take_launches()) {
    EXPECT_GT(launches->size(), 25U * 4);
  }
}

TEST_P(Programs, AfterItsFirstPassAProgramOfPlainOpsIsOneLaunch) {
  const Id total = session->filled(0);
  const Id step = session->filled(1);
  Capture capture;
  for (int i = 0; i < 5; ++i) session->assign(total, session->binary("core::add", total, step));
  const auto program = capture.end();
  take_launches();
  session->stream().replay(*program, 4, {}, {}, {});
  EXPECT_EQ(session->read(total), (Floats{20, 41, 62, 83, 104, 125, 146, 167}));
  if (const auto launches = take_launches()) {
    EXPECT_EQ(*launches, std::vector(3, 10));
  }
}

TEST_P(Programs, AnInputThatIsGivenTwiceIsOneStorage) {
  const Ids state = new_state();
  Capture capture;
  capture.add_input(*state[0]);
  capture.add_input(*state[1]);
  for (int i = 0; i < 2; ++i)
    session->assign(state[0], session->binary("core::add", state[0], state[1]));
  const auto program = capture.end();
  const Ids moved = new_state();
  for (int i = 0; i < 6; ++i)
    session->stream().replay(*program, 1, std::array{*moved[i % 3], *moved[(i + 1) % 3]}, {}, {});
  session->stream().replay(*program, 1, std::array{*state[0], *state[0]}, {}, {});
  EXPECT_EQ(session->read(state[0]), (Floats{4, 8, 12, 16, 20, 24, 28, 32}));
}

TEST_P(Programs, TheServerNeverTakesAnotherStorageForAFreedOne) {
  Id source = session->filled(1);
  const Id target = session->filled(0);
  const StorageId id = *source;
  Capture capture;
  session->assign(target, source);
  const auto program = capture.end();
  source = nullptr;
  source = session->filled(100);
  ASSERT_EQ(*source, id);
  expect_error(ErrorKind::kRuntime, "its core::assign uses has been freed",
               [&] { session->stream().replay(*program, 1, {}, {}, {}); });
  session->stream().send(instruction::Replay{program->number, 1000000000000});
  expect_error(ErrorKind::kValue, "has been freed", [&] { session->stream().synchronize(); });
  EXPECT_EQ(session->read(target), (Floats{0, 1, 2, 3, 4, 5, 6, 7}));
}

// Some versions of HIP can't have the runtime's copies and fills in a graph.
TEST_P(Programs, CopiesStayInAGraphAndASortCostsItOnlyThatOp) {
  const auto model = [](const Tensor& x) {
    const Tensor bytes = (x * 2 + 1).astype(DType::kU8);
    const Tensor joined = concatenate({bytes, bytes[Slice(1, {})]});  // The last part is unaligned.
    return (argsort(joined.astype(DType::kI32) * -1, 0) + 1) * 2 - 3;
  };
  const Device device = Device::remote(server().link());
  const auto run = Graph::finish({model(Graph::input({37}, Device::capture()))}).on(device);
  for (int round = 0; round < 5; ++round) {
    take_launches();
    const Tensor input = randint(0, 100, {37}, Device::host()).astype(DType::kF32);
    EXPECT_EQ(values_of(run({input.to_device(device)})[0]), values_of(model(input)));
  }
  if (const auto launches = take_launches()) {
    EXPECT_LE(launches->size(), 2U);
    EXPECT_GE(std::reduce(launches->begin(), launches->end()), 10);
  }
}

TEST_P(Programs, OneThatIsDroppedWhileItRunsStillFinishes) {
  const Device device = Device::remote(server().link());
  Tensor x = zeros({4}, device);
  {
    const Tensor input = Graph::input({4}, Device::capture());
    const auto run = Graph::finish({(input + 2) * 3 - input - 5 - input}).on(device);
    for (int round = 0; round < 5; ++round) x = run({x})[0];
  }
  EXPECT_EQ(values_of(x + 1), Floats(4, 6));
}

TEST_P(Programs, AGraphWithLibraryCallsAndOneThatCannotBeCapturedIsRight) {
  const auto model = [](const Tensor& x) {
    const Tensor images = (matmul(x, x.transpose()) * 0.1).reshape({1, 1, 13, 13});
    const Tensor blurred = conv(images, ones({1, 1, 1, 1}, x.device())) + 1;
    const Tensor spectrum = rfft(blurred.reshape({13, 13}) * 2).real;
    return softmax(tanh(spectrum * 0.01) + 1, 0) * 3;
  };
  static_assert(simulator::kUncapturableLength == 13);
  const Device device = Device::remote(server().link());
  const Device recorder = Device::capture();
  const auto run = Graph::finish({model(Graph::input({13, 4}, recorder))}).on(device);
  take_launches();
  for (int round = 0; round < 5; ++round) {
    const Tensor input = randn({13, 4}, Device::host());
    const Tensor there = input.to_device(device);
    const std::uint64_t before = device.stats().ops;
    const Tensor found = run({there})[0];
    EXPECT_EQ(device.stats().ops - before, 1U);
    EXPECT_LT(max(abs(found.to_device(Device::host()) - model(input))).item<float>(), 1e-4);
  }
  if (const auto launches = take_launches()) {
    EXPECT_GE(launches->size(), 6U);
  }
}

}  // namespace
}  // namespace teletensor::testing
