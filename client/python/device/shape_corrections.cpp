#include "client/python/device/shape_corrections.h"

#include <ATen/OpMathType.h>

#include <map>

#include "shared/backends/libtorch/types.h"
#include "shared/tensor/shape.h"

namespace teletensor::device {
namespace {

struct Call {
  const c10::IValue& operator[](std::string_view name) const {
    return arguments[op.handle.schema().argumentIndexWithName(name).value_or(0)];
  }

  void set_dtype(std::size_t place, at::ScalarType dtype) const {
    if (std::optional<Layout>& output = outputs.at(place))
      output = Layout(libtorch::from_aten(dtype), output->sizes(), output->strides());
  }

  const Op& op;
  Arguments arguments;
  bool on_gpu;
  Outputs& outputs;
};

// These losses don't promote their result when the target or the weight is wider.
void dtype_of_self(const Call& call) { call.set_dtype(0, call["self"].toTensor().scalar_type()); }

void drop_batch_axis(const Call& call) {
  if (std::optional<Layout>& loss = call.outputs.at(0)) loss = Layout(loss->dtype(), {}, {});
}

void margin_loss(const Call& call) {
  if (call["target"].toTensor().dim() == 0) drop_batch_axis(call);
}

void multilabel_margin_loss(const Call& call) {
  if (call["self"].toTensor().dim() <= 1) drop_batch_axis(call);
}

void weight_norm(const Call& call) {
  call.set_dtype(1, at::toOpMathType(call["g"].toTensor().scalar_type()));
}

void multi_head_attention(const Call& call) {
  if (!call["need_weights"].toBool()) call.outputs.at(1).reset();
}

// On the CPU the saved mean and deviation take the parameters' dtype, or else the input's.
void layer_norm(const Call& call) {
  if (call.on_gpu) return;
  at::ScalarType saved = call["input"].toTensor().scalar_type();
  for (const char* const name : {"bias", "weight"})
    for_each_tensor(call[name], [&](const at::Tensor& tensor) { saved = tensor.scalar_type(); });
  call.set_dtype(1, saved);
  call.set_dtype(2, saved);
}

// For an empty batch, its shape function gives the parameters' gradients the input's dtype.
void layer_norm_backward(const Call& call) {
  for_each_tensor(call["weight"],
                  [&](const at::Tensor& own) { call.set_dtype(1, own.scalar_type()); });
  for_each_tensor(call["bias"],
                  [&](const at::Tensor& own) { call.set_dtype(2, own.scalar_type()); });
}

// cuSOLVER returns the right singular vectors by rows.
void svd(const Call& call) {
  if (std::optional<Layout>& vectors = call.outputs.at(2); vectors && call.on_gpu)
    vectors = contiguous_layout(vectors->dtype(), vectors->sizes());
}

bool keeps_channels_last(const Op& op, Arguments arguments, const Device& device) {
  const auto is = [&](const char* name) { return op.name.starts_with(name); };
  if (is("aten::convolution") || is("aten::_convolution"))
    return !device.is_gpu() || arguments[0].toTensor().scalar_type() != at::kDouble;
  return !device.is_gpu() && (is("aten::reflection_pad") || is("aten::replication_pad") ||
                              is("aten::pixel_shuffle") || is("aten::pixel_unshuffle"));
}

// For the kernels that keep a channels-last layout, which their shape functions lose.
void keep_channels_last(Arguments arguments, Outputs& outputs) {
  auto format = at::MemoryFormat::Contiguous;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (format == at::MemoryFormat::Contiguous) format = tensor.suggest_memory_format();
    });
  }
  if (format == at::MemoryFormat::Contiguous) return;
  const std::size_t rank = format == at::MemoryFormat::ChannelsLast ? 4 : 5;
  for (auto& output : outputs) {
    if (!output || output->sizes().size() != rank) continue;
    const at::IntArrayRef sizes(output->sizes());
    output = Layout(output->dtype(), output->sizes(),
                    rank == 4 ? c10::get_channels_last_strides_2d(sizes)
                              : c10::get_channels_last_strides_3d(sizes));
  }
}

}  // namespace

void correct_outputs(const Op& op, Arguments arguments, const Device& device, Outputs& outputs) {
  static const std::map<std::string_view, void (*)(const Call&)> kCorrections = {
      {"aten::_linalg_svd", svd},
      {"aten::_native_multi_head_attention", multi_head_attention},
      {"aten::_weight_norm_interface", weight_norm},
      {"aten::binary_cross_entropy", dtype_of_self},
      {"aten::binary_cross_entropy_backward", dtype_of_self},
      {"aten::huber_loss", dtype_of_self},
      {"aten::huber_loss_backward", dtype_of_self},
      {"aten::mse_loss_backward", dtype_of_self},
      {"aten::multi_margin_loss", margin_loss},
      {"aten::multilabel_margin_loss_forward", multilabel_margin_loss},
      {"aten::native_layer_norm", layer_norm},
      {"aten::native_layer_norm_backward", layer_norm_backward},
      {"aten::smooth_l1_loss_backward", dtype_of_self},
      {"aten::soft_margin_loss", dtype_of_self},
      {"aten::soft_margin_loss_backward", dtype_of_self},
  };
  if (const auto found = kCorrections.find(op.name); found != kCorrections.end())
    found->second({op, arguments, device.is_gpu(), outputs});
  if (keeps_channels_last(op, arguments, device)) keep_channels_last(arguments, outputs);
}

}  // namespace teletensor::device
