#include "shared/net/event_loop.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "shared/base/error.h"

namespace teletensor::net {
namespace {

constexpr kj::Duration kSpinTime = 200 * kj::MICROSECONDS;
// Longer, since a wait that sleeps includes the wake-ups.
constexpr kj::Duration kShortWait = 500 * kj::MICROSECONDS;
// So many short waits start the spinning, and a long one takes as many back.
constexpr int kStreak = 4;

kj::TimePoint now() { return kj::systemPreciseMonotonicClock().now(); }

}  // namespace

void check_uv(int status, const char* what) {
  if (status < 0) throw Error(ErrorKind::kRuntime, "can't ", what, ": ", uv_strerror(status));
}

EventLoop::UvLoop::UvLoop() { check_uv(uv_loop_init(&loop), "start an event loop"); }

EventLoop::UvLoop::~UvLoop() {
  uv_run(&loop, UV_RUN_NOWAIT);  // Frees the handles that have been closed.
  uv_loop_close(&loop);
}

EventLoop::EventLoop()
    : alarm_(make_handle(uv_timer_init, uv(), this)),
      timer_(now()),
      events_(*this),
      scope_(events_) {}

kj::Promise<void> EventLoop::after(std::chrono::milliseconds delay) {
  return timer_.atTime(now() + (delay.count() * kj::MILLISECONDS));
}

// Waking a sleeping processor can take longer than all the work of a round trip. So a loop whose
// last few waits were short stays awake for the start of its next, and yields to any thread that
// has work. One whose waits are long, as on a distant link, never spins.
bool EventLoop::wait() {
  const kj::TimePoint start = now();
  while (short_waits_ >= kStreak && timer_.now() < start + kSpinTime) {
    poll();
    if (events_.isRunnable()) break;
    std::this_thread::yield();
  }
  if (!events_.isRunnable()) sleep();
  const bool was_short = timer_.now() < start + kShortWait;
  short_waits_ = std::clamp(short_waits_ + (was_short ? 1 : -kStreak), 0, 2 * kStreak);
  return false;
}

void EventLoop::sleep() {
  constexpr std::uint64_t kLongestMs = 60'000;
  const std::uint64_t delay_ms =
      timer_.timeoutToNextEvent(now(), kj::MILLISECONDS, kLongestMs).orDefault(kLongestMs);
  uv_update_time(uv());
  // It repeats because libuv before 1.45 may run a due timer and then go to sleep.
  uv_timer_start(alarm_.get(), [](uv_timer_t*) {}, delay_ms, 1);
  uv_run(uv(), UV_RUN_ONCE);
  timer_.advanceTo(now());
}

bool EventLoop::poll() {
  uv_run(uv(), UV_RUN_NOWAIT);
  timer_.advanceTo(now());
  return false;
}

void AsyncSignal::raise() {
  if (waiter_.get() != nullptr && waiter_->isWaiting()) {
    waiter_->fulfill();
  } else {
    raised_ = true;
  }
}

kj::Promise<void> AsyncSignal::next() {
  if (std::exchange(raised_, false)) return kj::READY_NOW;
  auto pair = kj::newPromiseAndFulfiller<void>();
  waiter_ = kj::mv(pair.fulfiller);
  return kj::mv(pair.promise);
}

Notifier::Notifier(EventLoop& loop)
    : handle_(make_handle(uv_async_init, loop.uv(), &signal_, [](uv_async_t* handle) {
        static_cast<AsyncSignal*>(handle->data)->raise();
      })) {}

kj::Exception disconnected(const std::string& description) {
  return {kj::Exception::Type::DISCONNECTED, "", 0, kj::str(description.c_str())};
}

}  // namespace teletensor::net
