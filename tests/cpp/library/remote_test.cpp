// What a program sees when its server fails, stalls or runs out of memory.

#include <csignal>
#include <thread>

#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

using namespace std::chrono_literals;

// A server of the test's own, with one session.
class Session : public ::testing::Test {
 protected:
  explicit Session(std::chrono::seconds silence_limit = 60s)
      : device(Device::remote(server.link(), logged(silence_limit))) {}

  RemoteOptions logged(std::chrono::seconds silence_limit) {
    return {.silence_limit = silence_limit,
            .log = [this](LogLevel level, std::string_view message) {
              const std::scoped_lock lock(mutex_);
              log_.push_back(concat(int(level), " ", message));
            }};
  }

  bool logs(std::string_view part) {
    for (int tries = 0; tries < 1000; ++tries, std::this_thread::sleep_for(10ms)) {
      const std::scoped_lock lock(mutex_);
      if (std::ranges::any_of(
              log_, [&](const std::string& line) { return line.find(part) != std::string::npos; }))
        return true;
    }
    return false;
  }

  // From the server's log.
  int worker() const {
    const std::string log = contents_of(server.state() / "server.log");
    return std::stoi(log.substr(log.find("in process ") + 11));
  }

  // Stops the worker for as long as the result lasts.
  std::shared_ptr<void> freeze() const {
    const int pid = worker();
    kill(pid, SIGSTOP);
    const auto stopped = [&] {
      return contents_of(concat("/proc/", pid, "/stat")).find(") T ") != std::string::npos;
    };
    for (int tries = 0; tries < 1000 && !stopped(); ++tries) std::this_thread::sleep_for(1ms);
    std::this_thread::sleep_for(20ms);  // For its other threads.
    return {nullptr, [pid](void*) { kill(pid, SIGCONT); }};
  }

 private:
  std::mutex mutex_;
  std::vector<std::string> log_;

 protected:
  LocalServer server{{.flags = {"--memory=64MiB"}}};
  Device device;
};

struct SessionInAHurry : Session {
  SessionInAHurry() : Session(2s) {}
};

Retry retry_after(ErrorKind kind, std::string_view part, const std::function<void()>& action) {
  return Error(kind, expect_error(kind, part, action)).retry();
}

TEST_F(Session, AKilledServerFailsReadbacksAndNamesItself) {
  const Tensor x = ones({4}, device);
  auto frozen = freeze();
  auto future = x.to_vector_async<float>();
  kill(server.pid(), SIGKILL);
  EXPECT_EQ(
      retry_after(ErrorKind::kSessionEnded, "the server at 127.0.0.1:", [&] { values_of(x); }),
      Retry::kNewSession);
  expect_error(ErrorKind::kSessionEnded, "has ended", [&] { future.get(); });
  EXPECT_TRUE(logs("2 the session with the server at"));
  EXPECT_EQ(
      retry_after(ErrorKind::kUnreachable, "can't reach", [&] { Device::remote(server.link()); }),
      Retry::kLater);
}

TEST_F(Session, AServerKilledDuringAnUploadRaisesNoSignal) {
  const auto before = std::signal(SIGPIPE, SIG_DFL);
  const Floats values(1 << 20);
  const std::jthread killer([&] {
    while (device.stats().bytes_sent < (20U << 20)) std::this_thread::sleep_for(1ms);
    kill(server.pid(), SIGKILL);
  });
  expect_error(ErrorKind::kSessionEnded, "has ended", [&] {
    for (;;) Tensor::from(values, device);
  });
  std::signal(SIGPIPE, before);
}

TEST_F(SessionInAHurry, ASilenceIsReportedAndTheSessionOutlivesIt) {
  const Tensor x = full({1}, 3, device);
  EXPECT_TRUE(logs("0 connected to 127.0.0.1:"));
  {
    const auto frozen = freeze();
    auto future = x.to_vector_async<float>();
    EXPECT_EQ(retry_after(ErrorKind::kSilence, "has been silent for 2 s", [&] { values_of(x); }),
              Retry::kLater);
    expect_error(ErrorKind::kSilence, "silent", [&] { future.get(); });
    EXPECT_TRUE(logs("1 lost the link to"));
  }
  ASSERT_TRUE(logs("0 the link to"));
  EXPECT_EQ(x.item<int>(), 3);
}

TEST_F(Session, DeadlinesAndCancellingEndWaitsAndUploads) {
  const Tensor x = full({1}, 3, device);
  {
    const auto frozen = freeze();
    const CancelToken token;
    const std::jthread canceller([&] {
      std::this_thread::sleep_for(30ms);
      token.cancel();
    });
    EXPECT_EQ(retry_after(ErrorKind::kCancelled, "cancelled",
                          [&] {
                            const Cancellable scope(token);
                            values_of(x);
                          }),
              Retry::kNever);
    EXPECT_EQ(retry_after(ErrorKind::kDeadline, "deadline",
                          [&] {
                            const Floats more_than_the_credit(12 << 20);
                            const Deadline limit(100ms);
                            Tensor::from(more_than_the_credit, device);
                          }),
              Retry::kLater);
  }
  EXPECT_EQ(x.item<int>(), 3);
}

TEST_F(Session, AFailureReportedToAnAbandonedWaitIsNotLost) {
  Tensor x = ones({1}, device);
  {
    const auto frozen = freeze();
    x += select(x, 0, full({1}, 5, device, DType::kI64));
    const Deadline limit(30ms);
    expect_error(ErrorKind::kDeadline, "deadline", [&] { device.synchronize(); });
  }
  expect_error(ErrorKind::kIndex, "Updates to 1 tensor were skipped", [&] { values_of(x); });
  EXPECT_EQ(x.item<int>(), 1);
}

TEST_F(Session, ADeadlineCoversConnecting) {
  kill(server.pid(), SIGSTOP);
  expect_error(ErrorKind::kDeadline, "deadline", [&] {
    const Deadline limit(50ms);
    Device::remote(server.link(), {.own_session = true});
  });
  kill(server.pid(), SIGCONT);
}

TEST_F(Session, RunningOutOfMemoryInABackwardPassLeavesTheWeights) {
  const nn::Linear model(256, 256, device);
  nn::AdamW optimizer(model.parameters());
  const auto step = [&](std::int64_t batch) {
    const Tensor loss = mean(gelu(model(ones({batch, 256}, device))));
    optimizer.step(loss.backward());
    return loss.item<float>();
  };
  step(4);
  const Floats weights = values_of(model.weight);
  // The forward pass takes three tensors of 16 MiB, and the backward pass more.
  EXPECT_EQ(retry_after(ErrorKind::kOutOfMemory, "of your 64", [&] { step(16384); }),
            Retry::kLater);
  EXPECT_EQ(values_of(model.weight), weights);
  const float loss = step(4);
  EXPECT_LT(step(4), loss);
}

TEST_F(Session, RunningOutOfMemoryIsThrownByTheCallThatAllocates) {
  const Tensor kept = ones({10 << 20}, device);
  expect_error(ErrorKind::kOutOfMemory, "of your 64", [&] { kept + 1; });
  kept.copy_from(2);
  EXPECT_EQ(kept[-1].item<int>(), 2);
}

// A weight that gets a gradient of 1 at each step.
struct Descent {
  explicit Descent(const Device& device, std::size_t count = 1) {
    while (weights.size() < count) weights.emplace_back(ones({1}, device));
    optimizer = std::make_unique<nn::AdamW>(
        weights, nn::AdamWOptions{.learning_rate = 0.1, .weight_decay = 0.5});
  }

  autodiff::Gradients gradients() const {
    Tensor loss = sum(weights.front().value());
    for (const nn::Parameter& weight : std::span(weights).subspan(1))
      loss = loss + sum(weight.value());
    return loss.backward();
  }
  void step() { optimizer->step(gradients()); }

  std::vector<nn::Parameter> weights;
  std::unique_ptr<nn::AdamW> optimizer;
};

TEST_F(Session, StepsAfterAFailedOpAreNeitherAppliedNorCounted) {
  Descent remote(device);
  Descent local(Device::host());
  remote.step();
  select(ones({3}, device), 0, Tensor::from(std::vector<std::int64_t>{3}, device));
  remote.step();
  remote.step();
  expect_error(ErrorKind::kIndex, "were skipped", [&] { device.synchronize(); });
  EXPECT_EQ(remote.optimizer->state(remote.weights[0]).steps, 1);
  remote.step();
  for (int i = 0; i < 2; ++i) local.step();
  EXPECT_NEAR(values_of(remote.weights[0])[0], values_of(local.weights[0])[0], 1e-6);
}

TEST_F(Session, ADeadlineLeavesAStepWholeOrNotBegun) {
  // A step of so many weights takes more ops than a program may run ahead.
  for (const Device& place : {device, Device::host()}) {
    Descent descent(place, 3000);
    descent.step();
    const autodiff::Gradients gradients = descent.gradients();
    place.synchronize();
    for (const auto limit : {0ms, 5ms, 200ms}) {
      try {
        const auto frozen = freeze();
        const Deadline deadline(limit);
        descent.optimizer->step(gradients);
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), ErrorKind::kDeadline);
      }
      EXPECT_EQ(values_of(descent.weights.front()), values_of(descent.weights.back()));
    }
    EXPECT_GT(descent.optimizer->state(descent.weights.back()).steps, 1);
  }
}

TEST_F(Session, AFailureThatNoCallHasThrownIsLoggedWhenItsSessionEnds) {
  RemoteOptions options = logged(60s);
  options.own_session = true;
  {
    const Device other = Device::remote(server.link(), options);
    select(ones({3}, other), 0, Tensor::from(std::vector<std::int64_t>{3}, other));
  }
  EXPECT_TRUE(logs("2 an op failed, and no call has thrown its error"));
}

TEST_F(Session, AModelThatDoesNotFitStaysWhereItWas) {
  const nn::Linear model(4096, 5000, Device::host(), false);
  expect_error(ErrorKind::kOutOfMemory, "out of memory", [&] { model.to_device(device); });
  EXPECT_EQ(model.weight.value().device(), Device::host());
}

TEST_F(Session, AfterCloseOldTensorsFailAndANewSessionIsUntouchedByThem) {
  Tensor old = ones({1}, device);
  device.close();
  device.close();
  EXPECT_TRUE(logs("0 the session with 127.0.0.1"));
  const Tensor fresh = full({1}, 2, Device::remote(server.link()));
  expect_error(ErrorKind::kSessionEnded, "was closed", [&] { old + 1; });
  expect_error(ErrorKind::kValue, "different devices", [&] { old + fresh; });
  old = {};
  EXPECT_EQ(fresh.item<int>(), 2);
}

TEST_F(Session, ALogThatThrowsHarmsNothing) {
  const Device other = Device::remote(
      server.link(), {.own_session = true,
                      .log = [](LogLevel, std::string_view) { throw std::runtime_error("full"); }});
  EXPECT_EQ(ones({1}, other).item<int>(), 1);
}

TEST(Library, InstallsNoSignalHandler) {
  const auto handlers = [] {
    std::vector<void (*)(int)> found;
    for (int number = 1; number < 32; ++number) {
      struct sigaction action{};
      sigaction(number, nullptr, &action);
      found.push_back(action.sa_handler);
    }
    return found;
  };
  const auto before = handlers();
  const LocalServer server;
  const Tensor remote = ones({64, 64}, Device::remote(server.link()));
  EXPECT_EQ(sum(matmul(remote, remote)).item<int>(), 64 * 64 * 64);
  EXPECT_EQ(handlers(), before);
}

TEST(LocalServer, SaysWhyItDidNotStartAndLeavesNothingBehind) {
  expect_error(ErrorKind::kUnreachable, "put teletensor on the PATH",
               [] { LocalServer({.program = "no-such-program"}); });
  expect_error(ErrorKind::kUnreachable, "the device list 'tpu'",
               [] { LocalServer({.devices = "tpu"}); });
  std::optional<LocalServer> server(std::in_place);
  const int pid = server->pid();
  const std::filesystem::path state = server->state();
  server.reset();
  EXPECT_NE(kill(pid, 0), 0);
  EXPECT_FALSE(std::filesystem::exists(state));
}

}  // namespace
}  // namespace teletensor::testing
