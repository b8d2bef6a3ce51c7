#include "client/python/device/file_guard.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <torch/csrc/Exceptions.h>

#include "client/python/device/observer.h"
#include "client/python/device/python.h"

namespace teletensor::device {
namespace {

constexpr std::chrono::seconds kMostSilence(10);

// The one whose verdict this thread is waiting for.
thread_local const client::Stream* awaited = nullptr;

bool has_contents(PyObject* path, PyObject* folder) {
  PyObject* bytes = nullptr;
  if (PyUnicode_FSConverter(path, static_cast<void*>(&bytes)) == 0) {
    PyErr_Clear();  // It is a descriptor, or the call itself will complain.
    return false;
  }
  const auto name = pybind11::reinterpret_steal<pybind11::bytes>(bytes);
  const int descriptor = folder != nullptr ? int(PyLong_AsLong(folder)) : -1;
  struct stat status{};
  return fstatat(descriptor < 0 ? AT_FDCWD : descriptor, PyBytes_AS_STRING(bytes), &status, 0) ==
             0 &&
         S_ISREG(status.st_mode) && status.st_size > 0;
}

// The arguments are those in the table of audit events in Python's manual.
bool destroys_file(std::string_view event, PyObject* arguments) {
  const auto argument = [&](int place) { return PyTuple_GET_ITEM(arguments, place); };
  const auto is = [&](std::string_view name, int count) {
    return event == name && PyTuple_GET_SIZE(arguments) == count;
  };
  if (is("open", 3))
    return PyLong_Check(argument(2)) && (PyLong_AsLong(argument(2)) & O_TRUNC) != 0 &&
           has_contents(argument(0), nullptr);
  if (is("os.rename", 4)) return has_contents(argument(1), argument(3));
  if (is("os.remove", 2)) return has_contents(argument(0), argument(1));
  return false;
}

int audit(const char* event, PyObject* arguments, void* /*data*/) {
  if (event[0] != 'o' || !has_used_device || Py_IsInitialized() == 0) return 0;
  try {
    if (destroys_file(event, arguments)) raise_pending_failure();
    return 0;
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
    return -1;
  }
}

}  // namespace

void raise_pending_failure() {
  if (in_forked_child()) return;
  raising_in_python([] {
    for (const std::shared_ptr<Device>& device : all_devices()) {
      client::Stream& stream = device->connection->stream();
      if (!stream.is_unsettled() || stream.silent_for() >= kMostSilence) continue;
      const auto restore =
          c10::make_scope_exit([outer = std::exchange(awaited, &stream)] { awaited = outer; });
      try {
        observed("file", *device, 0, [&] { stream.confirm(); });
      } catch (const Error& error) {
        if (error.kind() <= ErrorKind::kPeer) throw;
      }
    }
  });
}

void limit_wait_for_file() {
  if (awaited != nullptr && awaited->silent_for() >= kMostSilence)
    throw Error(ErrorKind::kSilence, "the server is silent");
}

void guard_files() { PySys_AddAuditHook(audit, nullptr); }

}  // namespace teletensor::device
