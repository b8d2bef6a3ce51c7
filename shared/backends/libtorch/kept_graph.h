// This runs one of PyTorch's composite functions under autograd on the server, so that PyTorch
// picks the kernels as it would for a local tensor. The client sees one op each way, and a small
// state tensor that stands for whatever those kernels have saved.
#pragma once

#include <ATen/core/Tensor.h>

namespace teletensor::libtorch {

using Tensors = std::vector<at::Tensor>;

struct Differentiable {
  std::function<Tensors(const Tensors&)> function;
  Tensors inputs;  // Some may be undefined.
  std::vector<bool> wants_grad;
};

// The outputs, and the state, which is undefined if no gradient is wanted.
std::pair<Tensors, at::Tensor> run_forward(const Differentiable& call);

// One gradient for each input, which is undefined unless it is wanted. An undefined one of `grads`
// counts as zero. If the state has lost its graph, the function runs again, with the same seed.
Tensors run_backward(const Differentiable& call, const at::Tensor& state, const Tensors& grads,
                     bool keep_graph);

}  // namespace teletensor::libtorch
