// This sends nn.LSTM, nn.GRU and nn.RNN as one op each way, or with dropout as one for each layer.
// Where one of PyTorch's transforms must see inside them, they run step by step.
#pragma once

#include <torch/library.h>

namespace teletensor::device {

// `own` is the library that defines the `teletensor` namespace.
void register_rnn(torch::Library& aten, torch::Library& autograd, torch::Library& own);

}  // namespace teletensor::device
