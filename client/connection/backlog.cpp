#include "client/connection/backlog.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "shared/tensor/dtype.h"

namespace teletensor::client {
namespace {

// The first guesses are of modest hardware, and a fast device may prove this many times quicker.
constexpr double kMostSpeedUp = 32;
constexpr double kCpuBytesPerSecond = 1e9;
constexpr double kGpuBytesPerSecond = 4e11;
constexpr double kCpuFlops = 1e10;
constexpr double kGpuHalfFlops = 1e14;
constexpr double kGpuSingleFlops = 2e13;
constexpr double kGpuDoubleFlops = 2e12;
constexpr double kFirstLinkBytesPerSecond = 2 << 20;
constexpr double kMostLinkBytesPerSecond = 1e10;

// A stretch that was slow by less than this may only have met the link's jitter.
constexpr double kJitterSeconds = 0.05;
// It may also have met a one-off delay, such as a library's loading.
constexpr double kMostSlowDown = 16;
// Guesses that are right within this factor count as good.
constexpr double kGoodFactor = 1.5;
// A receipt that took longer than this tells of an op, and not of the link.
constexpr double kMostRoundTripSeconds = 0.6;

bool is_product(std::string_view op) {
  return std::ranges::any_of(
             std::array{"mm", "matmul", "conv", "attention", "transformer", "rnn"},
             [op](const char* word) { return op.find(word) != std::string_view::npos; }) &&
         op.find("gamma") == std::string_view::npos && op.find("cumm") == std::string_view::npos;
}

double in_seconds(Backlog::Clock::duration time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace

void OpTime::add_tensor(DType dtype, double elements) {
  bytes_ += elements * info(dtype).size_bytes;
  if (elements > largest_[0]) element_bytes_ = info(dtype).size_bytes;
  for (double& larger : largest_) {
    if (elements > larger) std::swap(elements, larger);
  }
}

double OpTime::seconds(std::string_view op, bool on_gpu) const {
  const double moving = bytes_ / (on_gpu ? kGpuBytesPerSecond : kCpuBytesPerSecond);
  if (!is_product(op)) return moving;
  // This is exact for a product of two matrices, and near enough for convolution and attention.
  const double flops = 2 * std::sqrt(largest_[0] * largest_[1] * largest_[2]);
  const double gpu_flops = element_bytes_ <= 2   ? kGpuHalfFlops
                           : element_bytes_ == 4 ? kGpuSingleFlops
                                                 : kGpuDoubleFlops;
  return moving + (flops / (on_gpu ? gpu_flops : kCpuFlops));
}

Backlog::Backlog()
    : costs_(kFirstOp, {1 / kFirstLinkBytesPerSecond, 1 / kMostLinkBytesPerSecond}) {}

void Backlog::define(std::uint32_t signature, double guessed_seconds) {
  costs_.resize(std::max<std::size_t>(costs_.size(), kFirstOp + signature + 1));
  // A guess of more than this would only lose the precision of the sums.
  const double seconds = std::min(guessed_seconds, 3600.0);
  costs_[kFirstOp + signature] = {seconds, seconds / kMostSpeedUp};
}

void Backlog::add(std::size_t cost, double count) {
  Cost& own = costs_[cost];
  open_seconds_ += own.seconds * count;
  stretch_.seconds += own.seconds * count;
  stretch_.shares.at(std::min(cost, kFirstOp)) += own.seconds * count;
  if (std::exchange(own.last_stretch, stretch_number_) != stretch_number_)
    stretch_.costs.emplace_back(cost, own.seconds);
}

void Backlog::note_sealed(bool drains, Clock::time_point now) {
  sealed_seconds_ += open_seconds_;
  Sealed& batch = sealed_.emplace_back(Sealed{std::exchange(open_seconds_, 0), now});
  // The list stays short even if all that is in it is guessed to take no time.
  if (!drains && !ends_stretch() && stretch_.costs.size() <= costs_.size()) return;
  batch.ends = std::exchange(stretch_, {});
  ++stretch_number_;
}

void Backlog::excuse_all() {
  for (Sealed& batch : sealed_) batch.seconds = 0;
  sealed_seconds_ = open_seconds_ = 0;
}

// The stretch took no less than the time for which its receipts were overdue, and no more than all
// the time from its start.
void Backlog::note_receipt(Clock::time_point now) {
  const Sealed batch = std::move(sealed_.front());
  sealed_.pop_front();
  sealed_seconds_ = sealed_.empty() ? 0 : sealed_seconds_ - batch.seconds;
  quickest_ = std::min(quickest_, now - batch.time);
  most_seconds_ = kLeadSeconds + std::min(in_seconds(quickest_), kMostRoundTripSeconds);
  const Clock::time_point started = started_.value_or(std::max(last_receipt_, batch.time));
  busy_ += now - std::max(last_receipt_, batch.time + quickest_);
  last_receipt_ = now;
  started_ = batch.ends ? std::nullopt : std::optional(started);
  if (batch.ends)
    correct_guesses(*batch.ends, in_seconds(std::exchange(busy_, {})), in_seconds(now - started));
}

void Backlog::correct_guesses(const Stretch& stretch, double least_seconds, double most_seconds) {
  if (stretch.seconds <= 0) return;
  const double seconds =
      std::min(std::max(stretch.seconds, least_seconds - kJitterSeconds), most_seconds);
  const double factor = std::min(seconds / stretch.seconds, kMostSlowDown);
  // A stretch says nothing of the link if it is mostly ops, nor the other way round.
  const std::size_t largest = std::ranges::max_element(stretch.shares) - stretch.shares.begin();
  // A transfer is cut into batches anyway, so its stretches cost nothing.
  if (factor > kGoodFactor || (largest < kFirstOp && stretch.seconds >= kShortStretchSeconds)) {
    stretch_seconds_ = kShortStretchSeconds;
  } else if (stretch.seconds >= kShortStretchSeconds) {
    stretch_seconds_ = kLongStretchSeconds;
  }
  if (factor == 1) return;
  for (const auto& [index, guessed_seconds] : stretch.costs) {
    if (std::min(index, kFirstOp) == largest)
      costs_[index].seconds = std::max(guessed_seconds * factor, costs_[index].least_seconds);
  }
}

}  // namespace teletensor::client
