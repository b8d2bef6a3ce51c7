// These also run under ThreadSanitizer.

#include <barrier>
#include <thread>

#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

using namespace std::chrono_literals;

TT_ON_EACH_DEVICE(Threads);

void on_threads(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back(work, i);
}

TEST_P(Threads, ATensorIsMadeOnOneAndUsedAndFreedOnAnother) {
  const std::uint64_t before = device.stats().memory_bytes;
  Tensor x = std::async(std::launch::async, [&] { return floats({1, 2}) * 2; }).get();
  std::jthread([&] { EXPECT_EQ(values_of(std::exchange(x, {}) + 1), (Floats{3, 5})); }).join();
  EXPECT_EQ(device.stats().memory_bytes, before);
}

TEST_P(Threads, ManyDifferentiateOneModel) {
  const Tensor weight = ones({8, 8}, device).require_grad();
  const Tensor filter = ones({1, 1, 3}, device);
  on_threads(4, [&](int thread) {
    for (int rows = 1; rows <= 30; ++rows) {
      const Tensor x = conv(full({rows, 1, 10}, thread, device), filter) + (0 * rand({8}, device));
      const Tensor gradient = sum(matmul(x, weight)).backward()[weight];
      EXPECT_EQ(gradient.to_vector_async<float>().get(), Floats(64, float(3 * rows * thread)));
    }
  });
}

TEST_P(Threads, AFailureReachesOnlyTheThreadThatCausedIt) {
  const Tensor table = floats({1, 2});
  std::barrier turn(2);
  on_threads(2, [&](int thread) {
    for (int round = 0; round < 10; ++round) {
      if (thread == 1) {
        turn.arrive_and_wait();
        EXPECT_EQ(sum(table).item<int>(), 3);
        turn.arrive_and_wait();
        continue;
      }
      const auto issue = [&] { select(table, 0, integers({7})); };
      const bool remote = device.kind() == DeviceKind::kRemote;
      if (remote) issue();
      // The other thread waits while this one's failure is still unreported.
      turn.arrive_and_wait();
      turn.arrive_and_wait();
      expect_error(ErrorKind::kIndex, "no index 7",
                   [&] { remote ? device.synchronize() : issue(); });
    }
  });
}

TEST_P(Threads, CancellingStopsAnEndlessLoop) {
  const CancelToken token;
  std::promise<void> started;
  const std::jthread worker([&] {
    const Cancellable outer(token);
    const Cancellable inner({});
    expect_error(ErrorKind::kCancelled, "cancelled", [&] {
      started.set_value();
      for (Tensor x = floats({0});;) x = x + 1;
    });
  });
  started.get_future().wait();
  token.cancel();
  EXPECT_EQ(floats({4}).item<int>(), 4);
}

TEST_P(Threads, ADeadlineCoversItsOwnScope) {
  {
    const Deadline outer(5ms);
    const Deadline inner(24h);
    expect_error(ErrorKind::kDeadline, "deadline passed", [&] {
      for (;;) floats({0}).item<float>();
    });
  }
  const Deadline never(std::chrono::hours::max());
  EXPECT_EQ(floats({4}).item<int>(), 4);
}

TEST(ThreadsOfASession, AllWhoConnectAtOnceGetOneDevice) {
  const LocalServer server;
  std::vector<std::optional<Device>> devices(4);
  on_threads(4, [&](int thread) { devices[thread] = Device::remote(server.link()); });
  EXPECT_EQ(std::ranges::count(devices, devices[0]), 4);
}

TEST(ThreadsOfASession, ClosingFailsEveryCallInFlight) {
  const Device device = Device::remote(shared_server().link(), {.own_session = true});
  std::barrier ready(4);
  on_threads(4, [&](int thread) {
    const Tensor x = ones({1 << 16}, device);
    ready.arrive_and_wait();
    if (thread == 0) return device.close();
    expect_error(ErrorKind::kSessionEnded, "was closed", [&] {
      for (;;) thread == 1 ? (x + 1).to_vector_async<float>().get() : values_of(x + 1);
    });
  });
}

TEST(ThreadsOfASession, ATensorHeldByAThreadThatEndedIsUsableAfterOneError) {
  const Device device = Device::remote(shared_server().link(), {.own_session = true});
  const Tensor x = ones({1}, device);
  std::jthread([&] { x.copy_from(select(x, 0, full({1}, 5, device, DType::kI64))); }).join();
  expect_error(ErrorKind::kIndex, "no index 5", [&] { values_of(x + 1); });
  EXPECT_EQ((x + 1).item<int>(), 2);
}

TEST(ThreadsOfARecording, EachGetsItsOwnGraph) {
  const Device recorder = Device::capture();
  on_threads(4, [&](int thread) {
    Tensor x = Tensor::from(Floats{0}, recorder);
    for (int i = 0; i < 50; ++i) x = x + thread;
    EXPECT_EQ(Graph::finish({x}).on(Device::host())({})[0].item<int>(), 50 * thread);
  });
}

}  // namespace
}  // namespace teletensor::testing
