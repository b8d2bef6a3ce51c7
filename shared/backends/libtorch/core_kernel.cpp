#include "shared/backends/libtorch/core_kernel.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>

#include "shared/backends/host/host_backend.h"
#include "shared/backends/libtorch/core_ops.h"
#include "shared/backends/libtorch/types.h"

namespace teletensor::libtorch {
namespace {

class CoreKernel final : public Kernel {
 public:
  CoreKernel(const Signature& signature, c10::Device device)
      : signature_(signature),
        device_(device),
        checked_(ops::check(signature)),
        op_(find_core_op(checked_, signature)) {
    if (!op_) shared_kernel_ = host_.prepare(signature);
  }

  void run(Call& call) override {
    translating_errors([&] { op_ ? run_aten(call) : run_shared(call); });
  }

 private:
  at::TensorOptions options(DType dtype) const { return at::device(device_).dtype(to_aten(dtype)); }

  at::Tensor tensor_of(const Layout& layout, View view) const {
    if (view.buffer == nullptr) return at::empty(layout.sizes(), options(layout.dtype()));
    return view_of(static_cast<TorchBuffer*>(view.buffer)->storage, layout,
                   static_cast<std::int64_t>(view.offset));
  }

  void add_argument(CoreCall& to, const Argument& argument, const Operand*& operand) const {
    at::Tensor& tensor = to.tensors.emplace_back();
    at::Scalar& number = to.numbers.emplace_back();
    if (argument.tensor) {
      tensor = tensor_of(*argument.tensor, std::get<View>(*operand++));
    } else if (takes_operand(argument)) {
      number = argument.kind == ArgumentKind::kReal
                   ? at::Scalar(std::get<double>(*operand++))
                   : at::Scalar(std::get<std::int64_t>(*operand++));
      // Wide, and converted by a copy, which saturates or wraps where a Scalar would refuse.
      const DType computed = kHalves.contains(checked_.dtype) ? DType::kF32 : checked_.dtype;
      tensor =
          at::scalar_tensor(number, at::device(device_).dtype(number.type())).to(to_aten(computed));
    }
  }

  void run_aten(Call& call) const {
    CoreCall arguments{ops::Arguments(signature_.arguments)};
    arguments.options =
        options(checked_.outputs.empty() ? checked_.dtype : checked_.outputs.front().dtype());
    const Operand* operand = call.operands.data();
    for (const Argument& argument : signature_.arguments) {
      if (argument.kind != ArgumentKind::kList) add_argument(arguments, argument, operand);
      for (const Argument& element : argument.elements) add_argument(arguments, element, operand);
    }
    const std::vector<at::Tensor> results = op_(arguments);
    for (std::size_t i = 0; i < checked_.outputs.size(); ++i)
      call.outputs.push_back(adopt(results.at(i), checked_.outputs[i]));
  }

  // By way of host memory, if the device is a GPU.
  void run_shared(Call& call) {
    Call on_host{call.operands, call.seed};
    std::vector<std::unique_ptr<Buffer>> inputs;
    const std::vector<const Argument*> arguments = signature_.operand_arguments();
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      View* const view = std::get_if<View>(&on_host.operands[i]);
      if (view == nullptr || view->buffer == nullptr) continue;
      const Layout& layout = arguments[i]->layout();
      const Layout extent(layout.dtype(),
                          {std::int64_t(layout.extent_bytes() / info(layout.dtype()).size_bytes)},
                          {1});
      const auto copy = std::make_shared<at::Tensor>(tensor_of(extent, *view).cpu());
      *view = {
          inputs.emplace_back(host_.borrow(copy->data_ptr(), extent.extent_bytes(), copy)).get(),
          0};
    }
    shared_kernel_->run(on_host);
    for (std::size_t i = 0; i < checked_.outputs.size(); ++i) {
      const Layout& layout = checked_.outputs[i];
      const at::Tensor result = at::empty(layout.sizes(), options(layout.dtype()));
      if (on_host.outputs[i])
        result.copy_(at::from_blob(host_.host_address(*on_host.outputs[i]), layout.sizes(),
                                   result.scalar_type()));
      call.outputs.push_back(std::make_unique<TorchBuffer>(result.storage()));
    }
  }

  std::unique_ptr<Buffer> adopt(const at::Tensor& result, const Layout& layout) const {
    if (result.sizes() != at::IntArrayRef(layout.sizes())) {
      throw Error(ErrorKind::kRuntime, checked_.info().name, ": ATen returned ",
                  result_layout(result), " in place of ", layout);
    }
    // Memory that is already a buffer is not resizable.
    const bool usable = result.device() == device_ &&
                        result.scalar_type() == to_aten(layout.dtype()) && result.is_contiguous() &&
                        result.storage().resizable() &&
                        result.storage().nbytes() == layout.extent_bytes();
    return std::make_unique<TorchBuffer>(
        usable ? result.storage()
               : at::empty(layout.sizes(), options(layout.dtype())).copy_(result).storage());
  }

  const Signature& signature_;
  c10::Device device_;
  ops::CheckedCall checked_;
  CoreOp op_;
  host::HostBackend host_;
  std::unique_ptr<Kernel> shared_kernel_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_core_kernel(const Signature& signature, c10::Device device) {
  return translating_errors([&] { return std::make_unique<CoreKernel>(signature, device); });
}

}  // namespace teletensor::libtorch
