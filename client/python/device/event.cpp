#include "client/python/device/event.h"

#include "client/python/device/forward.h"
#include "client/python/device/observer.h"

namespace teletensor::device {
namespace {

at::Tensor read_clock(const Device& device) {
  static const Op kClock("teletensor::clock");
  torch::jit::Stack stack = {device.torch_device()};
  forward(kClock, stack);
  return stack[0].toTensor();
}

}  // namespace

Event::Event(std::shared_ptr<Device> device, bool timed)
    : device_(std::move(device)),
      time_(timed ? read_clock(*device_) : at::Tensor()),
      batch_(device_->stream().covering_wait()) {}

std::uint64_t Event::batch() {
  if (batch_ == 0) batch_ = device_->stream().synchronize_ahead();
  return batch_;
}

bool Event::has_happened() { return device_->stream().has_answered(batch()); }

void Event::wait() {
  observed("synchronize", *device_, 0, [&] { device_->stream().await_answer(batch()); });
  issue_warnings();
}

double Event::milliseconds_until(const Event& later) const {
  return later.time_.sub(time_).item<double>();
}

}  // namespace teletensor::device
