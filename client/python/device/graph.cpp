#include "client/python/device/graph.h"

#include <torch/csrc/utils/pybind.h>
#if __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/core/GraphImplInterface.h>
#define TELETENSOR_ACCELERATOR_GRAPHS
#endif

#include <fstream>

#include "client/python/device/bindings.h"
#include "client/python/device/capturing.h"
#include "client/python/device/python.h"
#include "client/python/device/stopwatch.h"

namespace py = pybind11;

namespace teletensor::device {
namespace {

// All graphs share their server's memory anyway, so a pool is only a name.
c10::MempoolId_t new_pool() {
  static std::atomic<c10::CaptureId_t> last = 0;
  return {0, ++last};
}

class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() {
    if (is_capturing_here() && !in_forked_child()) Capturing::abandon();
  }

  void begin(c10::MempoolId_t pool) {
    TORCH_CHECK(!captured_ && serial_ == 0,
                "this graph already has a capture; reset it, or make another");
    serial_ = raising_in_python([] { return Capturing::begin().capture().serial(); });
    pool_ = pool == c10::MempoolId_t() ? new_pool() : pool;
  }

  // While an exception is on its way out of the capture, the graph lacks the rest of its ops. That
  // exception says more than another would.
  void end(bool is_cut_short) {
    TORCH_CHECK(is_capturing_here(), "this thread has not begun a capture of this graph");
    serial_ = 0;
    if (is_cut_short) return Capturing::abandon();
    if (keeps_listing_) listing_ = Capturing::current()->capture().describe();
    captured_ = raising_in_python(Capturing::end);
    if (captured_->is_empty()) warn_later("the graph is empty, since no op ran on a remote device");
    issue_warnings();
  }

  void replay(std::int64_t times) const {
    const Stopwatch stopwatch;
    TORCH_CHECK_VALUE(times >= 0, "a graph can't be replayed ", times, " times");
    const std::shared_ptr<Captured> captured = captured_;  // Another thread may reset it.
    TORCH_CHECK(captured, "this graph has nothing to replay, since no capture of it has succeeded");
    raising_in_python([&] { captured->replay(times); });
  }

  void reset() {
    if (is_capturing_here()) end(/*is_cut_short=*/true);
    captured_ = nullptr;
  }

  c10::MempoolId_t pool() const {
    TORCH_CHECK(captured_, "this graph has no pool until it has been captured");
    return pool_;
  }

  void enable_debug_mode() { keeps_listing_ = true; }

  void debug_dump(const std::string& path) const {
    TORCH_CHECK(keeps_listing_ && captured_, "call enable_debug_mode() before the capture");
    TORCH_CHECK(std::ofstream(path) << listing_ << std::flush, "can't write ", printable(path));
  }

 private:
  bool is_capturing_here() const {
    return Capturing::current() != nullptr && Capturing::current()->capture().serial() == serial_;
  }

  std::uint64_t serial_ = 0;  // Of its capture, while that lasts.
  std::shared_ptr<Captured> captured_;
  c10::MempoolId_t pool_;
  bool keeps_listing_ = false;
  std::string listing_;
};

#ifdef TELETENSOR_ACCELERATOR_GRAPHS
class AcceleratorGraph final : public at::GraphImplInterface {
 public:
  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode /*mode*/) override {
    graph_.begin(pool);
    const py::gil_scoped_acquire gil;
    handled_before_ = handled_exception();
  }

  // PyTorch's `with` block doesn't say how it has ended.
  void capture_end() override {
    const py::gil_scoped_acquire gil;
    const PyObject* const handled = handled_exception();
    graph_.end(/*is_cut_short=*/handled != Py_None && handled != handled_before_);
  }

  void instantiate() override {}
  void replay() override {
    const py::gil_scoped_acquire gil;
    graph_.replay(1);
  }
  void reset() override {
    const py::gil_scoped_acquire gil;
    graph_.reset();
  }
  c10::MempoolId_t pool() const override { return graph_.pool(); }
  void enable_debug_mode() override { graph_.enable_debug_mode(); }
  void debug_dump(const std::string& path) override { graph_.debug_dump(path); }

 private:
  static const PyObject* handled_exception() {
    return py::module_::import("sys").attr("exception")().ptr();
  }

  Graph graph_;
  const PyObject* handled_before_ = nullptr;
};
#endif

}  // namespace

void register_graph() {
#ifdef TELETENSOR_ACCELERATOR_GRAPHS
  at::GraphImplRegistry()->Register(
      c10::DeviceTypeName(kRemote, /*lower_case=*/false),
      [](at::GraphImplArgs /*arguments*/) { return std::make_unique<AcceleratorGraph>(); });
#endif
}

void define_graph(py::module_& module) {
  module.def("new_pool", new_pool);
  module.def("is_capturing", [] { return Capturing::current() != nullptr; });
  module.def("refuse_capture", [](const std::string& what, const std::string& remedy) {
    raising_in_python([&] { client::Capture::refuse(what, remedy); });
  });
  py::class_<Graph>(module, "Graph")
      .def(py::init<>())
      .def("begin", &Graph::begin)
      .def("end", &Graph::end)
      .def("replay", &Graph::replay)
      .def("reset", &Graph::reset)
      .def("pool", &Graph::pool)
      .def("enable_debug_mode", &Graph::enable_debug_mode)
      .def("debug_dump", &Graph::debug_dump);
}

}  // namespace teletensor::device
