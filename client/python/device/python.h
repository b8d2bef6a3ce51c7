// These are the few things that the device needs from Python. Callers need not hold the GIL.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <utility>

#include "shared/base/error.h"

namespace teletensor::device {

// A client::Blocker that releases the GIL, and answers Ctrl-C on the main thread.
void block_interruptibly(const std::function<bool()>& wait_briefly);

// Has the line written to sys.stderr, which a notebook shows. It returns at once, and needs no GIL.
void tell_in_python(const std::string& line);

// Keeps a kernel's warning, and needs no GIL. The second raises those that are kept as Python
// warnings.
void warn_later(std::string_view text);
void issue_warnings();

// The user's innermost line, as "train.py:12".
std::string locate_in_python();

// Calls `teletensor._explain.record`.
void explain_in_python(std::string_view cause, int device, std::uint64_t round_trips,
                       std::uint64_t size_bytes, double seconds);

// Calls `teletensor._uploads.report`.
void report_upload_in_python(std::uint64_t done_bytes, std::uint64_t size_bytes);

// Calls `teletensor._memory_history.current_stack`.
std::int64_t stack_in_python();

// Runs an op's kernel that is written in Python, and raises if it asks for a tensor's address.
void run_guarded_in_python(const std::string& op, const std::function<void()>& kernel);

// Visits every tensor that the collector knows of.
void for_each_tensor_in_python(const std::function<void(const at::Tensor&)>& visit);

// Throws what PyTorch will show as the Python exception for that kind of error. It first takes back
// what the program has done since an op that has failed.
[[noreturn]] void raise_in_python(const Error& error);
// The same, but it takes nothing back.
[[noreturn]] void throw_for_python(const Error& error);

template <class Action>
auto raising_in_python(Action&& action) {
  try {
    return std::forward<Action>(action)();
  } catch (const Error& error) {
    raise_in_python(error);
  }
}

// For use in a catch block. Clears the Python error behind the exception, if there is one, and says
// whether it means "not implemented". Rethrows a KeyboardInterrupt or the like.
bool dismiss_exception();

}  // namespace teletensor::device
