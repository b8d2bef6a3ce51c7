// An EventLoop runs KJ's promises on a libuv loop. Everything here belongs to the thread that made
// the EventLoop, except Notifier::notify.
#pragma once

#include <kj/async.h>
#include <kj/debug.h>
#include <kj/timer.h>
#include <uv.h>

#include <chrono>
#include <memory>
#include <string>

namespace teletensor::net {

// libuv frees a handle a turn after it is closed, so handles live on the heap.
template <class Handle>
struct CloseHandle {
  void operator()(Handle* handle) const {
    uv_close(reinterpret_cast<uv_handle_t*>(handle),
             [](uv_handle_t* closed) { delete reinterpret_cast<Handle*>(closed); });
  }
};
template <class Handle>
using OwnHandle = std::unique_ptr<Handle, CloseHandle<Handle>>;

// Throws if a libuv call failed.
void check_uv(int status, const char* what);

// Initialises a handle whose callbacks find `owner` in its `data`.
template <class Handle, class... Arguments>
OwnHandle<Handle> make_handle(int (*init)(uv_loop_t*, Handle*, Arguments...), uv_loop_t* loop,
                              void* owner, std::type_identity_t<Arguments>... arguments) {
  auto handle = std::make_unique<Handle>();
  check_uv(init(loop, handle.get(), arguments...), "set up the event loop");
  handle->data = owner;
  return OwnHandle<Handle>(handle.release());
}

class EventLoop final : private kj::EventPort {
 public:
  EventLoop();

  uv_loop_t* uv() { return &uv_.loop; }

  // Runs the loop until the promise resolves.
  template <class T>
  T run(kj::Promise<T> promise) {
    return promise.wait(scope_);
  }

  kj::Promise<void> after(std::chrono::milliseconds delay);

  // Fails with an OVERLOADED exception if the promise takes longer than `limit`.
  template <class T>
  kj::Promise<T> within(std::chrono::milliseconds limit, kj::Promise<T> promise) {
    return promise.exclusiveJoin(after(limit).then(
        []() -> kj::Promise<T> { return KJ_EXCEPTION(OVERLOADED, "timed out"); }));
  }

 private:
  struct UvLoop {
    UvLoop();
    ~UvLoop();
    uv_loop_t loop{};
  };

  bool wait() override;
  bool poll() override;
  void sleep();

  UvLoop uv_;
  OwnHandle<uv_timer_t> alarm_;
  kj::TimerImpl timer_;
  kj::EventLoop events_;
  kj::WaitScope scope_;
  int short_waits_ = 0;
};

// Turns callbacks into promises. A signal that is raised while nobody waits is kept for the next
// waiter, however often it was raised.
class AsyncSignal {
 public:
  void raise();
  kj::Promise<void> next();

 private:
  bool raised_ = false;
  kj::Own<kj::PromiseFulfiller<void>> waiter_;
};

// Lets other threads wake the loop.
class Notifier {
 public:
  explicit Notifier(EventLoop& loop);

  void notify() { uv_async_send(handle_.get()); }
  kj::Promise<void> next() { return signal_.next(); }

 private:
  AsyncSignal signal_;
  OwnHandle<uv_async_t> handle_;
};

// A set of background promises whose failures concern nobody else, such as connections.
class Tasks final : private kj::TaskSet::ErrorHandler {
 public:
  void add(kj::Promise<void> task) { tasks_.add(kj::mv(task)); }

 private:
  void taskFailed(kj::Exception&& /*exception*/) override {}

  kj::TaskSet tasks_{*this};
};

// A broken connection, with no file or line in its description.
kj::Exception disconnected(const std::string& description);

}  // namespace teletensor::net
