#include "client/python/device/rnn.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "client/python/device/forward.h"
#include "client/python/device/python.h"
#include "client/python/device/transforms.h"
#include "shared/backends/libtorch/portable_kernels.h"
#include "shared/backends/libtorch/rnn_schema.h"

namespace teletensor::device {
namespace {

using at::Tensor;
using libtorch::RnnCell;
using libtorch::RnnOptions;
using torch::autograd::AutogradContext;
using Tensors = std::vector<Tensor>;
using Wanted = std::vector<std::int64_t>;

torch::jit::Stack arguments_of(const RnnOptions& options, at::TensorList tensors,
                               const Wanted& wanted) {
  return {
      std::int64_t(options.cell), tensors, options.batch_sizes, options.has_biases, options.layers,
      options.bidirectional,      wanted};
}

// For a backward pass that is itself differentiated or transformed, which no fused kernel allows.
Tensors gradients_step_by_step(const RnnOptions& options, Tensors tensors, const Wanted& wanted,
                               const Tensors& grads) {
  const bool creates_graph = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  // By way of aliases, since one input may have been computed from another.
  Tensors leaves;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (wanted[i] != 0) leaves.push_back(tensors[i] = tensors[i].alias());
  }
  const Tensors outputs = libtorch::run_rnn(options, tensors, /*trains=*/true);
  Tensors roots;
  Tensors root_grads;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!grads[i].defined()) continue;
    roots.push_back(outputs[i]);
    root_grads.push_back(grads[i]);
  }
  return torch::autograd::grad(roots, leaves, root_grads, /*retain_graph=*/true, creates_graph,
                               /*allow_unused=*/true);
}

struct Rnn : torch::autograd::Function<Rnn> {
  static Tensors forward(AutogradContext* context, at::TensorList tensors,
                         const RnnOptions& options, const Wanted& wanted) {
    static const Op kForward("teletensor::rnn");
    torch::jit::Stack stack = arguments_of(options, tensors, wanted);
    device::forward(kForward, stack);
    Tensors saved = tensors.vec();
    saved.push_back(stack[1].toTensor());
    context->save_for_backward(std::move(saved));
    context->saved_data["options"] =
        std::tuple(std::int64_t(options.cell), options.batch_sizes, options.has_biases,
                   options.layers, options.bidirectional);
    context->set_materialize_grads(false);
    return stack[0].toTensorVector();
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    static const Op kBackward("teletensor::rnn_backward");
    const auto saved = context->saved_data["options"].toTupleRef().elements().asArrayRef();
    const RnnOptions options{RnnCell(saved[0].toInt()), saved[1].toTensor(), saved[2].toBool(),
                             saved[3].toInt(), saved[4].toBool()};
    Tensors tensors = context->get_saved_variables();
    const Tensor state = tensors.back();
    tensors.pop_back();
    Wanted wanted;
    for (std::size_t i = 0; i < tensors.size(); ++i)
      wanted.push_back(context->needs_input_grad(i) ? 1 : 0);
    Tensors results(tensors.size() + 2);  // With `options` and `wanted`.
    if (std::ranges::none_of(grads, &Tensor::defined)) return results;

    Tensors found;
    if (at::GradMode::is_enabled() || is_transformed(grads) || c10::impl::dispatch_mode_enabled()) {
      found = gradients_step_by_step(options, tensors, wanted, grads);
    } else {
      torch::jit::Stack stack = arguments_of(options, tensors, wanted);
      torch::jit::push(stack, state, grads, torch::autograd::get_current_graph_task_keep_graph());
      device::forward(kBackward, stack);
      found = stack[0].toTensorVector();
    }
    for (std::size_t i = 0, next = 0; i < tensors.size(); ++i) {
      if (wanted[i] != 0) results[i] = found.at(next++);
    }
    return results;
  }
};

Tensors run_layers(const RnnOptions& options, const Tensors& tensors) {
  const auto is_served = [](const Tensor& input) {
    return input.is_privateuseone() &&
           raising_in_python([&] { return device_at(input.device().index())->protocol() >= 2; });
  };
  if (is_transformed(tensors) || c10::impl::dispatch_mode_enabled() || !is_served(tensors[0]))
    return libtorch::run_rnn(options, tensors, /*trains=*/true);
  Wanted wanted;
  for (const Tensor& tensor : tensors)
    wanted.push_back(at::GradMode::is_enabled() && tensor.requires_grad() ? 1 : 0);
  return Rnn::apply(at::TensorList(tensors), options, wanted);
}

// cuDNN would take milliseconds to seed its own dropout, and each random op has a new seed.
Tensors run_with_dropout(RnnOptions options, const Tensors& tensors, double dropout) {
  const std::int64_t layers = std::exchange(options.layers, 1);
  const std::int64_t directions = options.bidirectional ? 2 : 1;
  const at::TensorList states = at::TensorList(tensors).slice(1, options.state_count());
  const at::TensorList weights = at::TensorList(tensors).slice(1 + states.size());
  const std::size_t count = weights.size() / layers;
  Tensor sequence = tensors[0];
  std::vector<Tensors> final_states(states.size());
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    Tensors own = {layer == 0 ? sequence : at::dropout(sequence, dropout, /*train=*/true)};
    for (const Tensor& state : states)
      own.push_back(state.narrow(0, layer * directions, directions));
    std::ranges::copy(weights.slice(layer * count, count), std::back_inserter(own));
    const Tensors outputs = run_layers(options, own);
    sequence = outputs[0];
    for (std::size_t i = 0; i < states.size(); ++i) final_states[i].push_back(outputs.at(i + 1));
  }
  Tensors outputs = {sequence};
  for (const Tensors& by_layer : final_states) outputs.push_back(at::cat(by_layer));
  return outputs;
}

// For both the overload that takes a batch and the one that takes a packed sequence.
template <RnnCell kCell>
void run_network(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const torch::jit::Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const auto argument = [&](const char* name) -> const c10::IValue& {
    return arguments.at(schema.argumentIndexWithName(name).value_or(-1));
  };
  const bool is_packed = schema.overload_name() == "data";
  const bool batch_first = !is_packed && argument("batch_first").toBool();
  const RnnOptions options{kCell, is_packed ? argument("batch_sizes").toTensor() : Tensor(),
                           argument("has_biases").toBool(), argument("num_layers").toInt(),
                           argument("bidirectional").toBool()};
  Tensors tensors = {batch_first ? arguments[0].toTensor().transpose(0, 1)
                                 : arguments[0].toTensor()};
  for (const char* const name : {"hx", "params"})
    for_each_tensor(argument(name), [&](const Tensor& tensor) { tensors.push_back(tensor); });

  const double dropout = argument("train").toBool() ? argument("dropout").toDouble() : 0;
  Tensors outputs = dropout != 0 && options.layers > 1 ? run_with_dropout(options, tensors, dropout)
                                                       : run_layers(options, tensors);
  if (batch_first) outputs[0] = outputs[0].transpose(0, 1);
  stack->insert(stack->end(), outputs.begin(), outputs.end());
}

// PyTorch has no forward-mode rule for a fused cell, but it has for the ops that one is made of.
void run_cell(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  bool has_tangents = false;
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size()))
    for_each_tensor(argument, [&](const Tensor& tensor) { has_tangents |= has_tangent(tensor); });
  if (has_tangents) {
    libtorch::find_portable_kernel(op.schema().name())->callBoxed(op, keys, stack);
  } else {
    op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);  // PyTorch's own rule.
  }
}

template <RnnCell kCell>
void add_network(torch::Library& library, const std::string& name) {
  for (const char* const overload : {".input", ".data"}) {
    library.impl((name + overload).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<run_network<kCell>>());
  }
}

}  // namespace

void register_rnn(torch::Library& aten, torch::Library& autograd, torch::Library& own) {
  for (const char* schema : libtorch::kRnnSchemas) own.def(schema);
  for (torch::Library* const library : {&aten, &autograd}) {
    add_network<RnnCell::kLstm>(*library, "lstm");
    add_network<RnnCell::kGru>(*library, "gru");
    add_network<RnnCell::kTanh>(*library, "rnn_tanh");
    add_network<RnnCell::kRelu>(*library, "rnn_relu");
  }
  for (const char* const name : {"_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"})
    autograd.impl(name, torch::CppFunction::makeFromBoxedFunction<run_cell>());
}

}  // namespace teletensor::device
