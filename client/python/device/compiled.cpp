#include "client/python/device/compiled.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include "client/python/device/forward.h"
#include "client/python/device/python.h"
#include "shared/backends/libtorch/graph_interface.h"
#include "shared/backends/libtorch/types.h"

namespace teletensor::device {
namespace {

namespace py = pybind11;
using at::Tensor;
using libtorch::CompileState;
using libtorch::GraphInterface;
using Symbols = std::vector<std::int64_t>;

// Says why a server has not compiled a graph.
struct CompileError : std::runtime_error {
  using runtime_error::runtime_error;
};

// Of the call that this thread is sending.
thread_local const GraphInterface::Layouts* layouts_of_call = nullptr;

std::vector<Tensor> output_shapes(std::int64_t /*number*/, at::IntArrayRef /*symbols*/,
                                  at::TensorList /*inputs*/, c10::Device /*device*/) {
  TORCH_CHECK(layouts_of_call != nullptr, "only torch.compile knows a compiled graph's results");
  std::vector<Tensor> outputs;
  outputs.reserve(layouts_of_call->outputs.size());
  for (const Layout& layout : layouts_of_call->outputs) {
    outputs.emplace_back(at::detail::empty_strided_meta(layout.sizes(), layout.strides(),
                                                        libtorch::to_aten(layout.dtype())));
  }
  return outputs;
}

struct GraphOps {
  static const GraphOps& get() {
    static const auto* const kOps = new GraphOps;
    return *kOps;
  }

  static torch::Library define() {
    torch::Library own(torch::Library::FRAGMENT, "teletensor", std::nullopt, __FILE__, __LINE__);
    for (const char* schema : libtorch::kGraphSchemas) own.def(schema);
    own.impl("run_compiled", c10::DispatchKey::Meta, TORCH_FN(output_shapes));
    return own;
  }

  GraphOps() { run_seeded.seeded = true; }

  torch::Library library = define();
  Op compile{"teletensor::compile"};
  Op run{"teletensor::run_compiled"};
  Op run_seeded = run;
};

// Returns the graph's interface.
std::string have_compiled(const Tensor& graph, std::int64_t number) {
  for (;;) {  // The server has the deadline, and each turn answers Ctrl-C.
    torch::jit::Stack stack = {graph, number};
    try {
      forward(GraphOps::get().compile, stack);
    } catch (const c10::NotImplementedError& error) {
      if (error.msg().find("teletensor::compile") == std::string::npos) throw;
      throw CompileError("it is too old to; upgrade teletensor there");
    }
    const auto state = CompileState(stack.at(0).toInt());
    if (state == CompileState::kBusy) continue;
    const Tensor bytes = stack.at(1).toTensor().cpu();
    std::string text(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
    if (state != CompileState::kCompiled) throw CompileError(printable(text));
    return text;
  }
}

class CompiledGraph {
 public:
  // `graph` is its bytes, on the device that is to run it.
  explicit CompiledGraph(const Tensor& graph)
      : device_(raising_in_python([&] { return device_at(graph.device().index()); })),
        place_(graph.device()) {
    const std::string text = have_compiled(graph, number_);
    try {
      interface_.emplace(text);
    } catch (const Error& error) {
      throw CompileError(error.what());
    }
  }

  // A graph goes with its session, whose index another may then take.
  bool is_current() const {
    return raising_in_python([&] { return device_at(place_.index()); }) == device_.lock();
  }

  std::shared_ptr<const GraphInterface::Layouts> layouts(const Symbols& symbols) const {
    return raising_in_python([&] { return interface().layouts(symbols); });
  }

  // Nothing if the graph was not compiled for such a call.
  std::optional<c10::List<Tensor>> run(c10::List<Tensor> inputs, const Symbols& symbols) const {
    const auto wanted = layouts(symbols);
    if (!wanted || !is_current() || !conform(inputs, wanted->inputs)) return std::nullopt;
    const GraphOps& ops = GraphOps::get();
    torch::jit::Stack stack = {number_, symbols, inputs, place_};
    layouts_of_call = wanted.get();
    const auto forget = c10::make_scope_exit([] { layouts_of_call = nullptr; });
    forward(interface().is_random() ? ops.run_seeded : ops.run, stack);
    return stack.at(0).toTensorList();
  }

 private:
  const GraphInterface& interface() const {
    return *interface_;  // NOLINT(*-optional-access): or the constructor has thrown
  }

  // An op that ran by itself may have laid its result out otherwise than the trace did.
  bool conform(c10::List<Tensor>& inputs, const std::vector<Layout>& wanted) const {
    if (inputs.size() != wanted.size()) return false;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      const Tensor& input = inputs.get(i);
      const Layout& layout = wanted[i];
      if (input.device() == place_ && libtorch::has_layout(input, layout)) continue;
      if (!layout.dense() || !input.sizes().equals(layout.sizes()) ||
          input.scalar_type() != libtorch::to_aten(layout.dtype()))
        return false;
      inputs.set(i,
                 at::empty_strided(layout.sizes(), layout.strides(), input.options().device(place_))
                     .copy_(input.detach()));
    }
    return true;
  }

  static std::int64_t next_number() {
    static std::atomic<std::int64_t> last = 0;
    return ++last;
  }

  std::int64_t number_ = next_number();
  std::weak_ptr<Device> device_;
  c10::Device place_;
  std::optional<GraphInterface> interface_;
};

const Tensor& unpack(py::handle object) {
  TORCH_CHECK_TYPE(THPVariable_Check(object.ptr()), "a compiled graph takes only tensors");
  return THPVariable_Unpack(object.ptr());
}

py::object run(const CompiledGraph& graph, const py::list& objects, const Symbols& symbols) {
  c10::List<Tensor> inputs;
  inputs.reserve(objects.size());
  for (const py::handle object : objects) inputs.push_back(unpack(object));
  std::optional<c10::List<Tensor>> outputs;
  {
    const py::gil_scoped_release released;
    outputs = graph.run(inputs, symbols);
  }
  if (!outputs) return py::none();
  py::list results(outputs->size());
  for (std::size_t i = 0; i < outputs->size(); ++i)
    results[i] = py::reinterpret_steal<py::object>(THPVariable_Wrap(outputs->extract(i)));
  return results;
}

}  // namespace

void define_compiled(py::module_& module) {
  py::register_local_exception<CompileError>(module, "CompileError");
  py::class_<CompiledGraph>(module, "CompiledGraph")
      .def(py::init([](const py::object& object) {
        const Tensor graph = unpack(object);
        const py::gil_scoped_release released;
        return std::make_unique<CompiledGraph>(graph);
      }))
      .def("is_current", &CompiledGraph::is_current)
      .def("suits", [](const CompiledGraph& graph,
                       const Symbols& symbols) { return graph.layouts(symbols) != nullptr; })
      .def("run", run);
}

}  // namespace teletensor::device
