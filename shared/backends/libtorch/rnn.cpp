// The server's half of rnn_schema.h.

#include <ATen/core/grad_mode.h>
#include <torch/library.h>

#include "shared/backends/libtorch/kept_graph.h"
#include "shared/backends/libtorch/rnn_schema.h"

namespace teletensor::libtorch {
namespace {

using at::Tensor;

Differentiable network(std::int64_t cell, at::TensorList tensors,
                       const std::optional<Tensor>& batch_sizes, bool has_biases,
                       std::int64_t layers, bool bidirectional, at::IntArrayRef wants_grad) {
  const RnnOptions options{RnnCell(cell), batch_sizes.value_or(Tensor()), has_biases, layers,
                           bidirectional};
  return {[options](const Tensors& in) { return run_rnn(options, in, at::GradMode::is_enabled()); },
          tensors.vec(), std::vector<bool>(wants_grad.begin(), wants_grad.end())};
}

std::tuple<Tensors, Tensor> forward(std::int64_t cell, at::TensorList tensors,
                                    const std::optional<Tensor>& batch_sizes, bool has_biases,
                                    std::int64_t layers, bool bidirectional,
                                    at::IntArrayRef wants_grad) {
  auto [outputs, state] = run_forward(
      network(cell, tensors, batch_sizes, has_biases, layers, bidirectional, wants_grad));
  // The graph has saved its outputs, and a program may change its own in place.
  if (state.defined()) {
    for (Tensor& output : outputs) output = output.clone(at::MemoryFormat::Contiguous);
  }
  return {outputs, state};
}

Tensors backward(std::int64_t cell, at::TensorList tensors,
                 const std::optional<Tensor>& batch_sizes, bool has_biases, std::int64_t layers,
                 bool bidirectional, at::IntArrayRef wants_grad, const Tensor& state,
                 const c10::List<std::optional<Tensor>>& grads, bool keep_graph) {
  Tensors given;
  for (const std::optional<Tensor> grad : grads) given.push_back(grad.value_or(Tensor()));
  Tensors found = run_backward(
      network(cell, tensors, batch_sizes, has_biases, layers, bidirectional, wants_grad), state,
      given, keep_graph);
  std::erase_if(found, [](const Tensor& gradient) { return !gradient.defined(); });
  return found;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(teletensor, library) {
  for (const char* schema : kRnnSchemas) library.def(schema);
  library.impl("rnn", c10::DispatchKey::CompositeExplicitAutograd, forward);
  library.impl("rnn_backward", c10::DispatchKey::CompositeExplicitAutograd, backward);
}

}  // namespace teletensor::libtorch
