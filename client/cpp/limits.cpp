#include "teletensor/limits.h"

#include <utility>

#include "client/connection/uninterrupted.h"
#include "client/cpp/state.h"

namespace teletensor {
namespace {

using Clock = Deadline::Clock;

thread_local Clock::time_point deadline = Clock::time_point::max();
thread_local const Cancellable* cancellable = nullptr;

Clock::time_point after(std::chrono::duration<double> timeout) {
  constexpr std::chrono::years kForever(100);
  if (!(timeout < kForever)) return Clock::time_point::max();
  return Clock::now() + std::chrono::ceil<Clock::duration>(std::max(timeout, timeout.zero()));
}

}  // namespace

Deadline::Deadline(Clock::time_point time)
    : outer_(std::exchange(deadline, std::min(deadline, time))) {}
Deadline::Deadline(std::chrono::duration<double> timeout) : Deadline(after(timeout)) {}
Deadline::~Deadline() { deadline = outer_; }

Cancellable::Cancellable(CancelToken token)
    : token_(std::move(token)), outer_(std::exchange(cancellable, this)) {}
Cancellable::~Cancellable() { cancellable = outer_; }

void detail::check_limits(bool is_blocked) {
  if (!is_blocked && client::Uninterrupted::current() != nullptr) return;
  if (cancellable != nullptr && cancellable->cancelled())
    throw Error(ErrorKind::kCancelled, "the call was cancelled");
  if (deadline != Clock::time_point::max() && Clock::now() >= deadline) {
    throw Error(ErrorKind::kDeadline, "the call's deadline passed; allow more time, or try again");
  }
}

}  // namespace teletensor
