// A whole recurrent network crosses the wire as two ops that mean the same on every device, so that
// the server's PyTorch can pick cuDNN or oneDNN. As for attention, `state` stands for whatever that
// saves.
//
// `tensors` is the input with time first, the initial states, and then the weights in PyTorch's
// order. With `batch_sizes` the input is a packed sequence. The outputs are the sequence and the
// final states. There is no dropout, which a client puts between ops of one layer each. The
// backward op returns the gradients that are wanted, in order.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

namespace teletensor::libtorch {

inline constexpr std::array kRnnSchemas = {
    "teletensor::rnn(int cell, Tensor[] tensors, Tensor? batch_sizes, bool has_biases, int layers, "
    "bool bidirectional, int[] wants_grad) -> (Tensor[] outputs, Tensor state)",
    "teletensor::rnn_backward(int cell, Tensor[] tensors, Tensor? batch_sizes, bool has_biases, "
    "int layers, bool bidirectional, int[] wants_grad, Tensor state, Tensor?[] grads, "
    "bool keep_graph) -> Tensor[]",
};

// Numbered as in `cell`.
enum class RnnCell : std::uint8_t { kLstm, kGru, kTanh, kRelu };

struct RnnOptions {
  std::size_t state_count() const { return cell == RnnCell::kLstm ? 2 : 1; }

  RnnCell cell{};
  at::Tensor batch_sizes;
  bool has_biases = false;
  std::int64_t layers = 1;
  bool bidirectional = false;
};

// Calls PyTorch's own composite function for those tensors, without going through the dispatcher.
// cuDNN saves what its backward pass needs only if it `trains`.
std::vector<at::Tensor> run_rnn(const RnnOptions& options, at::TensorList tensors, bool trains);

}  // namespace teletensor::libtorch
