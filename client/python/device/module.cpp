// The extension module `teletensor._C`, and the device's other contacts with Python.

#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "client/connection/saved_servers.h"
#include "client/python/device/bindings.h"
#include "client/python/device/compiled.h"
#include "client/python/device/devices.h"
#include "client/python/device/exiting.h"
#include "client/python/device/file_guard.h"
#include "client/python/device/forward.h"
#include "client/python/device/generator.h"
#include "client/python/device/graph.h"
#include "client/python/device/known_values.h"
#include "client/python/device/later.h"
#include "client/python/device/local_backward.h"
#include "client/python/device/observer.h"
#include "client/python/device/optimizer_watch.h"
#include "client/python/device/process_group.h"
#include "client/python/device/program.h"
#include "client/python/device/python.h"
#include "client/python/device/rollback.h"
#include "client/python/device/runtime.h"
#include "client/python/device/stopwatch.h"
#include "client/python/device/store.h"

namespace py = pybind11;

namespace teletensor::device {
namespace {

unsigned long main_thread = 0;
std::atomic<int> lines_pipe = -1;
std::atomic<bool> answers_to_cuda = false;
bool has_crashed = false;

struct Warnings {
  static Warnings& shared() {
    static auto* const warnings = new Warnings;
    return *warnings;
  }

  std::mutex mutex;
  std::vector<std::string> texts;
  std::atomic<bool> are_due = false;
};

// Carries the Python error that is set now through PyTorch's C++ frames. Needs the GIL.
[[noreturn]] void throw_python_error() {
  python_error error;
  error.persist();
  throw std::move(error);
}

void check_signals() {
  using Clock = std::chrono::steady_clock;
  static Clock::time_point next_check;
  if (PyThread_get_thread_ident() != main_thread || Clock::now() < next_check) return;
  next_check = Clock::now() + std::chrono::milliseconds(40);
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw_python_error();
}

const char* python_class(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kBadLink:
      return "LinkError";
    case ErrorKind::kPeer:
      return "PeerError";
    case ErrorKind::kSilence:
      return "ServerSilentError";
    case ErrorKind::kSessionEnded:
    case ErrorKind::kProtocol:
      return "SessionEndedError";
    default:
      return "ConnectError";
  }
}

// Libraries that retry with a smaller batch know the error by its first words.
std::string as_libraries_expect(std::string_view message) {
  constexpr std::string_view kOurs = "out of memory: a";
  if (message.starts_with("CUDA out of memory. ")) return std::string(message);
  const char* const head =
      answers_to_cuda ? "CUDA out of memory. " : "Remote device out of memory. ";
  return message.starts_with(kOurs) ? concat(head, "A", message.substr(kOurs.size()))
                                    : concat(head, message);
}

// Python has ended by now, and this is the only way left to change the status.
void end_sessions_at_exit() {
  if (end_sessions(has_crashed) && !has_crashed) std::exit(1);  // NOLINT(concurrency-mt-unsafe)
}

void remember_in_python(int index, py::function undo, std::uint64_t held_bytes) {
  const std::shared_ptr<Device> device =
      raising_in_python([&] { return device_at(c10::DeviceIndex(index)); });
  device->connection->undo_log().remember(
      [call = shared_with_any_thread(std::move(undo))](std::uint64_t /*position*/) {
        const py::gil_scoped_acquire gil;
        (*call)();
      },
      held_bytes);
}

std::shared_ptr<Device> at(int index) {
  return raising_in_python([&] {
    if (index >= std::numeric_limits<c10::DeviceIndex>::max()) {
      throw Error(ErrorKind::kValue, "there is no device remote:", index);
    }
    return device_at(static_cast<c10::DeviceIndex>(index));
  });
}

int connect_to(const std::optional<std::string>& server, std::optional<double> silence_limit_s) {
  std::optional<std::chrono::milliseconds> limit;
  if (silence_limit_s) limit = std::chrono::milliseconds(std::int64_t(*silence_limit_s * 1000));
  return raising_in_python([&] { return connect(client::find_link(server), limit); });
}

py::tuple stats(int index) {
  const client::Stats now = at(index)->connection->stats();
  return py::make_tuple(now.ops, now.round_trips, now.bytes_sent, now.bytes_received);
}

std::int64_t architecture(int index) {
  static const Op kArchitecture("teletensor::architecture");
  torch::jit::Stack stack = {at(index)->torch_device()};
  forward(kArchitecture, stack);
  return stack[0].toInt();
}

at::Tensor figures(int index, const std::vector<std::string>& names) {
  static const Op kFigures("teletensor::figures");
  torch::jit::Stack stack = {at(index)->torch_device(), names};
  forward(kFigures, stack);
  return stack[0].toTensor();
}

}  // namespace

// If the pipe is full, nobody is reading the lines anyway.
void tell_in_python(const std::string& line) {
  std::ignore = ::write(lines_pipe, line.data(), line.size());
}

void warn_later(std::string_view text) {
  constexpr std::size_t kMostKept = 64;
  Warnings& warnings = Warnings::shared();
  const std::scoped_lock lock(warnings.mutex);
  if (warnings.texts.size() < kMostKept && std::ranges::count(warnings.texts, text) == 0)
    warnings.texts.emplace_back(text);
  warnings.are_due = true;
}

void issue_warnings() {
  Warnings& warnings = Warnings::shared();
  if (!warnings.are_due || Py_IsInitialized() == 0) return;
  std::unique_lock lock(warnings.mutex);
  const std::vector<std::string> due = std::exchange(warnings.texts, {});
  warnings.are_due = false;
  lock.unlock();
  const py::gil_scoped_acquire gil;
  for (const std::string& text : due) {
    if (PyErr_WarnFormat(PyExc_UserWarning, 1, "%s", text.c_str()) != 0) throw_python_error();
  }
}

std::string locate_in_python() {
  const py::gil_scoped_acquire gil;
  return py::bytes(py::module_::import("teletensor._graphs").attr("locate")());
}

void explain_in_python(std::string_view cause, int device, std::uint64_t round_trips,
                       std::uint64_t size_bytes, double seconds) {
  const py::gil_scoped_acquire gil;
  py::module_::import("teletensor._explain")
      .attr("record")(cause, device, round_trips, size_bytes, seconds);
}

void run_guarded_in_python(const std::string& op, const std::function<void()>& kernel) {
  const py::gil_scoped_acquire gil;
  const py::object guard = py::module_::import("teletensor._custom_ops").attr("AddressGuard")(op);
  guard.attr("__enter__")();
  const auto leave = c10::make_scope_exit([&] {
    const py::error_scope kept;
    guard.attr("__exit__")(py::none(), py::none(), py::none());
  });
  kernel();
}

// The collector doesn't list frozen objects. They stay thawed, since freezing again would also keep
// a failed step's tensors for ever.
void for_each_tensor_in_python(const std::function<void(const at::Tensor&)>& visit) {
  const py::gil_scoped_acquire gil;
  const py::module_ collector = py::module_::import("gc");
  collector.attr("unfreeze")();
  for (const py::handle object : collector.attr("get_objects")()) {
    if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass)) != 0)
      visit(THPVariable_Unpack(object.ptr()));
  }
}

std::shared_ptr<py::object> shared_with_any_thread(py::object object) {
  return {new py::object(std::move(object)), [](py::object* own) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            delete own;
          }};
}

void block_interruptibly(const std::function<bool()>& wait_briefly) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check() != 0) released.emplace();
  // Also before the first wait, since a long transfer is a series of short waits.
  check_signals();
  while (!wait_briefly()) check_signals();
}

void raise_in_python(const Error& error) {
  roll_back();
  throw_for_python(error);
}

void throw_for_python(const Error& error) {
  switch (error.kind()) {
    case ErrorKind::kRuntime:
      C10_THROW_ERROR(Error, error.what());
    case ErrorKind::kIndex:
      C10_THROW_ERROR(IndexError, error.what());
    case ErrorKind::kValue:
      C10_THROW_ERROR(ValueError, error.what());
    case ErrorKind::kType:
      C10_THROW_ERROR(TypeError, error.what());
    case ErrorKind::kUnsupported:
      C10_THROW_ERROR(NotImplementedError, error.what());
    case ErrorKind::kOutOfMemory:
      C10_THROW_ERROR(OutOfMemoryError, as_libraries_expect(error.what()));
    case ErrorKind::kLinearAlgebra:
      C10_THROW_ERROR(LinAlgError, error.what());
    default:
      const py::gil_scoped_acquire gil;
      const py::object type =
          py::module_::import("teletensor.errors").attr(python_class(error.kind()));
      PyErr_SetString(type.ptr(), error.what());
      throw_python_error();
  }
}

bool dismiss_exception() {
  const py::gil_scoped_acquire gil;
  try {
    throw;
  } catch (const c10::Error& error) {
    return dynamic_cast<const c10::NotImplementedError*>(&error) != nullptr;
  } catch (python_error& error) {
    error.restore();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception&) {
    return false;
  }
  if (PyErr_Occurred() == nullptr) return false;
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw_python_error();
  const bool not_implemented = PyErr_ExceptionMatches(PyExc_NotImplementedError) != 0;
  PyErr_Clear();
  return not_implemented;
}

PYBIND11_MODULE(_C, module) {
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  // After the program's own exit handlers, which may still use their tensors.
  Py_AtExit(end_sessions_at_exit);
  py::register_local_exception_translator(
      // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature
      [](std::exception_ptr thrown) { torch::translate_exception_to_python(thrown); });

  module.def("install", install);
  module.def("connect", connect_to);
  module.def("send_lines_to", [](int pipe) { lines_pipe = pipe; });
  module.def("stats", stats);
  module.def("architecture", architecture);
  module.def("figures", figures);
  module.def("protocol", [](int index) { return at(index)->protocol(); });
  module.def("cap_memory",
             [](int index, std::int64_t size_bytes) { at(index)->cap_bytes = size_bytes; });
  module.def("set_blocking", [](bool on) { is_blocking = on; });
  module.def("set_known_values", [](bool on) { uses_known_values = on; });
  module.def("set_stopwatch", [](bool on) { Stopwatch::is_on = on; });
  module.def("stopwatch_ns", [] { return Stopwatch::total_ns.load(); });
  module.def("set_explaining", [](bool on) { is_explaining = on; });
  module.def("synchronize", [](int index) { raising_in_python([&] { synchronize(*at(index)); }); });
  module.def("device_count", [] { return int{device_count()}; });
  module.def("current_device", [] { return int{current_device()}; });
  module.def("set_device", [](int index) { current_device() = at(index)->index; });
  module.def("device_name", [](int index) {
    const std::shared_ptr<Device> device = at(index);
    return concat(printable(device->name().kind), ":", device->name().index, " on ",
                  device->connection->link().endpoint);
  });
  module.def("memory_allocated", [](int index) { return at(index)->allocated_bytes(); });
  module.def("max_memory_allocated",
             [](int index) { return at(index)->peak_allocated_bytes.load(); });
  module.def("default_generator", [](int index) {
    return py::reinterpret_steal<py::object>(
        THPGenerator_Wrap(default_generator(c10::DeviceIndex(index == 0 ? 0 : at(index)->index))));
  });
  module.def("adopt_local_nodes", adopt_local_nodes);
  module.def("share_one_stream", [](bool on) { return std::exchange(shares_one_stream(), on); });
  module.def("seed_all", seed_all);
  module.def("in_forked_child", in_forked_child);
  module.def("answer_to_cuda", [] { answers_to_cuda = true; });
  module.def("remember", remember_in_python);
  module.def("note_backward", note_backward);
  module.def("raise_pending_failure", raise_pending_failure);
  module.def("guard_files", guard_files);
  module.def("note_crash", [] { has_crashed = true; });
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("end_sessions", end_sessions, without_gil);
  module.def("finish_sessions", [](int port, int limit_ms) {
    std::string text;
    {
      const py::gil_scoped_release released;
      text = finish_sessions(port, std::chrono::milliseconds(limit_ms));
    }
    return py::bytes(text);
  });
  define_compiled(module);
  define_graph(module);
  define_later(module);
  define_monitoring(module);
  define_program(module);
  define_store(module);
  define_optimizer_watch(module);
  define_process_group(module);
}

}  // namespace teletensor::device
