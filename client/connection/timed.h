// While a thread has a Timed, the server times each op, replay, write and read that it sends.
#pragma once

#include <utility>

#include "shared/ops/instruction.h"

namespace teletensor::client {

class Timed {
 public:
  Timed(std::uint64_t tag, DeviceId device)
      : mark{tag, device}, outer_(std::exchange(current(), this)) {}
  Timed(const Timed&) = delete;
  Timed& operator=(const Timed&) = delete;
  ~Timed() { current() = outer_; }

  static const Timed*& current() {
    thread_local const Timed* innermost = nullptr;
    return innermost;
  }

  instruction::Time mark;

 private:
  const Timed* outer_;
};

}  // namespace teletensor::client
