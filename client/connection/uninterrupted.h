// Uninterrupted is a scope for work that must be sent whole or not at all, such as an upload into a
// tensor that has values, or an optimizer's step. If its thread is interrupted while it is blocked,
// by Ctrl-C, a deadline or a silent server, the exception is put aside. The rest of the work is
// then queued without blocking, so the scope must send a bounded amount.
#pragma once

#include <exception>
#include <utility>

namespace teletensor::client {

class Uninterrupted {
 public:
  Uninterrupted() : outer_(std::exchange(innermost(), this)) {}
  Uninterrupted(const Uninterrupted&) = delete;
  Uninterrupted& operator=(const Uninterrupted&) = delete;
  ~Uninterrupted() { innermost() = outer_; }

  // Null if the thread is in no such scope.
  static Uninterrupted* current() { return innermost(); }

  std::exception_ptr interruption;

 private:
  static Uninterrupted*& innermost() {
    thread_local Uninterrupted* scope = nullptr;
    return scope;
  }

  Uninterrupted* outer_;
};

}  // namespace teletensor::client
