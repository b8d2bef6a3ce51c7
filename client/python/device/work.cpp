#include "client/python/device/work.h"

#include <ATen/core/grad_mode.h>

#include "client/python/device/python.h"

namespace teletensor::device {
namespace {

struct Undelivered {
  static Undelivered& shared() {
    static auto* const undelivered = new Undelivered;  // Never destroyed, as with all tensors.
    return *undelivered;
  }

  template <class Condition>
  void deliver(const Condition& is_due) {
    std::vector<c10::intrusive_ptr<Work>> due;
    {
      const std::scoped_lock lock(mutex);
      std::erase_if(works, [&](const auto& work) {
        if (!is_due(*work)) return false;
        due.push_back(work);
        return true;
      });
    }
    for (const auto& work : due) {
      if (!work->connection().stream().ended()) work->copy_back();
    }
  }

  std::mutex mutex;
  std::vector<c10::intrusive_ptr<Work>> works;
};

}  // namespace

void keep_until_delivered(c10::intrusive_ptr<Work> work) {
  Undelivered& undelivered = Undelivered::shared();
  undelivered.deliver([](const Work& earlier) { return earlier.has_ended(); });
  const std::scoped_lock lock(undelivered.mutex);
  undelivered.works.push_back(std::move(work));
}

void deliver_staged_results(const client::Connection& connection, bool with_receives) {
  Undelivered::shared().deliver([&](const Work& work) {
    return &work.connection() == &connection && (with_receives || work.source_rank < 0);
  });
}

void Work::copy_back() {
  std::unique_lock lock(mutex_);
  const auto due = std::exchange(staged, {});
  lock.unlock();
  const at::NoGradGuard unrecorded;
  for (const auto& [output, written] : due) output.copy_(written);
  for (const auto& part : parts) part->copy_back();
}

bool Work::wait(std::chrono::milliseconds timeout) {
  using Clock = std::chrono::steady_clock;
  copy_back();
  if (blocks) deliver_staged_results(*connection_, /*with_receives=*/false);
  if (timeout <= kNoTimeout) timeout = limit;
  if (timeout <= kNoTimeout && !blocks) return true;
  const auto deadline = timeout > kNoTimeout && timeout < collective::kLongestTimeout
                            ? Clock::now() + timeout
                            : Clock::time_point::max();
  raising_in_python([&] {
    for (const auto& call : calls) {
      const std::optional<client::Outcome> outcome = call->wait_until(deadline);
      if (!outcome) {
        throw Error(ErrorKind::kPeer, c10d::opTypeToString(opType_), " did not end within ",
                    format_duration(timeout),
                    ", and is still under way; see that every rank makes the call");
      }
      if (!outcome->failure) continue;
      // Or the next wait would raise it again.
      if (!blocks) connection_->stream().synchronize();
      throw Error(*outcome->failure);
    }
  });
  return true;
}

bool Work::has_ended() const {
  return std::ranges::all_of(calls, [](const auto& call) { return call->poll().has_value(); });
}

bool Work::isCompleted() {
  const bool ended = has_ended();
  if (ended) copy_back();
  return ended;
}

std::exception_ptr Work::exception() const {
  for (const auto& call : calls) {
    const std::optional<client::Outcome> outcome = call->poll();
    if (outcome && outcome->failure) return std::make_exception_ptr(*outcome->failure);
  }
  return nullptr;
}

// Complete at once, like a CUDA future: what its callbacks do is ordered after the call.
c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  wait(kNoTimeout);
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  future->markCompleted(results);
  return future;
}

}  // namespace teletensor::device
