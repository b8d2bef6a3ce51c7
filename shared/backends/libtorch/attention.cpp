// The server's half of attention_schema.h. The forward op runs PyTorch's own attention under
// autograd, and hangs the graph on the state tensor's memory, so that it goes when the client frees
// the state.

#include <ATen/core/grad_mode.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/library.h>

#include "shared/backends/libtorch/attention_schema.h"
#include "shared/backends/libtorch/seed.h"

namespace teletensor::libtorch {
namespace {

using at::Tensor;
using Wanted = std::array<bool, 4>;

// Kernels normally run below autograd. This lifts that.
class WithAutograd {
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set, c10::default_excluded_set};
  at::AutoGradMode grad_mode_{true};
};

struct Graph {
  Tensor output;
  std::array<Tensor, 4> leaves;  // Those of the inputs whose gradients are wanted.
  Tensor seed;                   // Owns the state's memory.
};

void delete_graph(void* graph) { delete static_cast<Graph*>(graph); }

Graph attend(std::array<Tensor, 4> inputs, double dropout, bool causal, std::optional<double> scale,
             Wanted wanted) {
  const WithAutograd autograd;
  Graph graph;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (wanted[i]) graph.leaves[i] = inputs[i] = inputs[i].detach().requires_grad_();
  }
  const auto& [query, key, value, bias] = inputs;
  graph.output = at::scaled_dot_product_attention(
      query, key, value, bias.defined() ? std::optional(bias) : std::nullopt, dropout, causal,
      scale, /*enable_gqa=*/query.size(1) != key.size(1));
  return graph;
}

std::tuple<Tensor, Tensor> forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const std::optional<Tensor>& bias, double dropout, bool causal,
                                   std::optional<double> scale, Wanted wanted) {
  const auto seed = static_cast<std::int64_t>(last_seed(query.device()));
  auto graph = std::make_unique<Graph>(
      attend({query, key, value, bias.value_or(Tensor())}, dropout, causal, scale, wanted));
  const Tensor output = graph->output.detach();
  if (wanted == Wanted{}) return {output, Tensor()};

  const Tensor state = at::scalar_tensor(seed, query.options().dtype(at::kLong));
  graph->seed = state;
  c10::DataPtr memory(state.data_ptr(), graph.release(), delete_graph, state.device());
  c10::Storage storage(c10::Storage::use_byte_size_t(), state.nbytes(), std::move(memory));
  Tensor carrier =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), state.key_set(), state.dtype());
  carrier.unsafeGetTensorImpl()->set_sizes_contiguous({});
  return {output, carrier};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward(const Tensor& query, const Tensor& key,
                                                    const Tensor& value,
                                                    const std::optional<Tensor>& bias,
                                                    double dropout, bool causal,
                                                    std::optional<double> scale, Wanted wanted,
                                                    const Tensor& state, const Tensor& grad) {
  const std::array inputs = {query, key, value, bias.value_or(Tensor())};
  Graph graph;
  if (const auto* kept = state.storage().data_ptr().cast_context<Graph>(delete_graph)) {
    graph = *kept;
  } else {
    // A copy of the state, as activation offloading makes, has only the seed.
    seed_device(query.device(), state.item<std::int64_t>());
    graph = attend(inputs, dropout, causal, scale, wanted);
  }
  const WithAutograd autograd;
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  // One backward pass may want fewer gradients than the forward pass allowed for.
  std::vector<Tensor> leaves;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i]) leaves.push_back(graph.leaves[i]);
  }
  const std::vector<Tensor> found =
      torch::autograd::grad({graph.output}, leaves, {grad}, /*retain_graph=*/true);
  std::array<Tensor, 4> grads;
  for (std::size_t i = 0, next = 0; i < grads.size(); ++i) {
    if (wanted[i]) grads[i] = found.at(next++);
  }
  return {grads[0], grads[1], grads[2], grads[3]};
}

}  // namespace

TORCH_LIBRARY(teletensor, library) {
  for (const char* schema : kAttentionSchemas) library.def(schema);
  library.impl("attention", c10::DispatchKey::CompositeExplicitAutograd, forward);
  library.impl("attention_backward", c10::DispatchKey::CompositeExplicitAutograd, backward);
}

}  // namespace teletensor::libtorch
