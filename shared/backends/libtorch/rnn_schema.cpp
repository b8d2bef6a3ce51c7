#include "shared/backends/libtorch/rnn_schema.h"

#include <ATen/ops/gru_native.h>
#include <ATen/ops/lstm_native.h>
#include <ATen/ops/rnn_relu_native.h>
#include <ATen/ops/rnn_tanh_native.h>

namespace teletensor::libtorch {

std::vector<at::Tensor> run_rnn(const RnnOptions& options, at::TensorList tensors, bool trains) {
  TORCH_CHECK(tensors.size() > 1 + options.state_count(), "a recurrent network needs weights");
  const at::TensorList weights = tensors.slice(1 + options.state_count());
  const auto run = [&](const auto& function, const auto& states) {
    constexpr double kNoDropout = 0;
    const auto results =
        options.batch_sizes.defined()
            ? function(tensors[0], options.batch_sizes, states, weights, options.has_biases,
                       options.layers, kNoDropout, trains, options.bidirectional)
            : function(tensors[0], states, weights, options.has_biases, options.layers, kNoDropout,
                       trains, options.bidirectional, /*batch_first=*/false);
    return std::apply([](const auto&... each) { return std::vector<at::Tensor>{each...}; },
                      results);
  };
  switch (options.cell) {
    case RnnCell::kLstm:
      return run([](const auto&... all) { return at::native::lstm(all...); }, tensors.slice(1, 2));
    case RnnCell::kGru:
      return run([](const auto&... all) { return at::native::gru(all...); }, tensors[1]);
    case RnnCell::kTanh:
      return run([](const auto&... all) { return at::native::rnn_tanh(all...); }, tensors[1]);
    default:
      return run([](const auto&... all) { return at::native::rnn_relu(all...); }, tensors[1]);
  }
}

}  // namespace teletensor::libtorch
