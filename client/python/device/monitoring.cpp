// These are Python's ends of the profiler, the history of memory and the progress bar.

#include <pybind11/stl.h>

#include "client/python/device/bindings.h"
#include "client/python/device/memory_events.h"
#include "client/python/device/profiling.h"
#include "client/python/device/python.h"
#include "client/python/device/upload_watch.h"

namespace py = pybind11;

namespace teletensor::device {
namespace {

py::list finish_profile_for_python() {
  py::list rows;
  for (const TimedWork& work : raising_in_python(finish_profile))
    rows.append(py::make_tuple(work.tag, work.name, work.device, work.start_ns, work.duration_ns));
  return rows;
}

py::list memory_history_for_python() {
  py::list rows;
  for (const MemoryEvent& event : memory_history()) {
    rows.append(py::make_tuple(event.device, event.address, event.change_bytes, event.time_us,
                               event.stack));
  }
  return rows;
}

}  // namespace

void report_upload_in_python(std::uint64_t done_bytes, std::uint64_t size_bytes) {
  const py::gil_scoped_acquire gil;
  py::module_::import("teletensor._uploads").attr("report")(done_bytes, size_bytes);
}

std::int64_t stack_in_python() {
  const py::gil_scoped_acquire gil;
  return py::module_::import("teletensor._memory_history")
      .attr("current_stack")()
      .cast<std::int64_t>();
}

void define_monitoring(py::module_& module) {
  module.def("start_profile", start_profile);
  module.def("pause_profile", [](bool pauses) { is_profiling = !pauses; });
  module.def("finish_profile", finish_profile_for_python);
  module.def("report_memory_to_profiler", report_memory_to_profiler);
  module.def("keep_memory_history", keep_memory_history);
  module.def("memory_history", memory_history_for_python);
  module.def("live_storages", [](int index) {
    return raising_in_python([&] { return device_at(c10::DeviceIndex(index))->storages.ranges(); });
  });
  module.def("watch_uploads", [] { UploadWatch::is_on = true; });
}

}  // namespace teletensor::device
