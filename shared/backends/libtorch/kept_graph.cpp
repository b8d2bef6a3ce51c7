#include "shared/backends/libtorch/kept_graph.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>

#include "shared/backends/libtorch/attached.h"
#include "shared/backends/libtorch/seed.h"

namespace teletensor::libtorch {
namespace {

using at::Tensor;

// Kernels normally run below autograd. This lifts that.
class WithAutograd {
 public:
  explicit WithAutograd(bool records) : grad_mode_(records) {}

 private:
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set, c10::default_excluded_set};
  at::AutoGradMode grad_mode_;
};

struct Graph {
  Tensors inputs;
  Tensors outputs;
};

bool wants_any(const Differentiable& call) {
  return std::ranges::find(call.wants_grad, true) != call.wants_grad.end();
}

Graph record(const Differentiable& call) {
  const WithAutograd autograd(wants_any(call));
  Graph graph{call.inputs};
  for (std::size_t i = 0; i < graph.inputs.size(); ++i) {
    if (call.wants_grad.at(i)) graph.inputs[i] = graph.inputs[i].detach().requires_grad_();
  }
  graph.outputs = call.function(graph.inputs);
  return graph;
}

// A saved-tensor hook may have replaced an input by a copy, and the program then changed the
// original, which is the one that the graph has.
bool has_inputs_of(const Graph& graph, const Differentiable& call) {
  return std::ranges::equal(graph.inputs, call.inputs, [](const Tensor& kept, const Tensor& given) {
    return kept.defined() == given.defined() &&
           (!kept.defined() || kept.const_data_ptr() == given.const_data_ptr());
  });
}

}  // namespace

std::pair<Tensors, Tensor> run_forward(const Differentiable& call) {
  if (!wants_any(call)) return {record(call).outputs, Tensor()};
  const Tensor& first = call.inputs.at(0);
  const auto seed = static_cast<std::int64_t>(last_seed(first.device()));
  Graph graph = record(call);
  Tensors outputs;
  for (const Tensor& output : graph.outputs) outputs.push_back(output.detach());
  return {outputs,
          attach(at::scalar_tensor(seed, first.options().dtype(at::kLong)), std::move(graph))};
}

Tensors run_backward(const Differentiable& call, const Tensor& state, const Tensors& grads,
                     bool keep_graph) {
  auto* const kept = attached_to<Graph>(state);
  Graph graph;
  if (kept != nullptr && has_inputs_of(*kept, call)) {
    graph = keep_graph ? *kept : std::exchange(*kept, {});
  } else {
    seed_device(call.inputs.at(0).device(), state.item<std::int64_t>());
    graph = record(call);
  }
  const WithAutograd autograd(true);
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  Tensors roots;
  Tensors root_grads;
  for (std::size_t i = 0; i < grads.size(); ++i) {
    if (!grads[i].defined()) continue;
    roots.push_back(graph.outputs.at(i));
    root_grads.push_back(grads[i]);
  }
  // One backward pass may want fewer gradients than the forward pass allowed for.
  Tensors leaves;
  for (std::size_t i = 0; i < graph.inputs.size(); ++i) {
    if (call.wants_grad.at(i)) leaves.push_back(graph.inputs[i]);
  }
  const Tensors found = torch::autograd::grad(roots, leaves, root_grads, keep_graph,
                                              /*create_graph=*/false, /*allow_unused=*/true);
  Tensors results(graph.inputs.size());
  for (std::size_t i = 0, next = 0; i < results.size(); ++i) {
    if (!call.wants_grad[i]) continue;
    const Tensor& gradient = found.at(next++);
    results[i] = gradient.defined() ? gradient : at::zeros_like(call.inputs[i]);
  }
  return results;
}

}  // namespace teletensor::libtorch
