#include "client/python/device/encoded_call.h"

#include <c10/core/DefaultDtype.h>

#include "client/python/device/generator.h"
#include "client/python/device/storages.h"
#include "shared/backends/libtorch/settings.h"
#include "shared/backends/libtorch/types.h"

namespace teletensor::device {
namespace {

LayoutView layout_of(const at::Tensor& tensor) {
  const c10::IntArrayRef sizes = tensor.sizes();
  return {libtorch::from_aten(tensor.scalar_type()),
          {sizes.data(), sizes.size()},
          {tensor.strides().data(), sizes.size()}};
}

}  // namespace

std::shared_ptr<Device> device_of(Arguments arguments) {
  const RemoteStorage* first = nullptr;
  c10::DeviceIndex named = -1;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (first == nullptr && tensor.is_privateuseone()) first = &remote_storage(tensor.storage());
    });
    if (first != nullptr) return first->device;
    if (argument.isDevice()) named = argument.toDevice().index();
  }
  return device_at(named);
}

EncodedCall::EncodedCall(const Op& op, Arguments arguments, const Device& device, bool fresh_outs)
    : op_(op),
      device_(device),
      fresh_outs_(fresh_outs),
      writer_(op.name, device.id, libtorch::from_aten(c10::get_default_dtype_as_scalartype()),
              op.seeded, arguments.size(), libtorch::current_settings(device.is_gpu())) {
  writer_.set_schema_digest(op.schema_digest);
  for (std::size_t i = 0; i < arguments.size(); ++i) put(arguments[i], op.parameters[i]);
  if (!op.numbers_set_shapes) return;
  ByteWriter numbers;
  for (const c10::IValue& argument : arguments) {
    if (argument.isInt()) numbers.put_fixed(argument.toInt());
    if (argument.isDouble()) numbers.put_fixed(argument.toDouble());
    if (argument.isBool()) numbers.put_uint(argument.toBool() ? 1 : 0);
    if (!argument.isDoubleList()) continue;
    for (const double number : argument.toDoubleVector()) numbers.put_fixed(number);
  }
  longer_key_.append(writer_.head()).append(numbers.view());
}

const Operands& EncodedCall::finish_operands() {
  if (op_.seeded)
    writer_.seed(next_seed(generator_ ? *generator_ : default_generator(device_.index)));
  return writer_.operands();
}

void EncodedCall::put(const c10::IValue& value, const Parameter& parameter) {
  if (value.isTensor()) {
    put_tensor(value.toTensor(), parameter);
  } else if (value.isNone()) {
    writer_.none();
  } else if (value.isInt() && parameter.is_dtype) {
    writer_.dtype(libtorch::from_aten(value.toScalarType()));
  } else if (value.isInt()) {
    parameter.is_number ? writer_.int_scalar(value.toInt()) : writer_.integer(value.toInt());
  } else if (value.isBool()) {
    parameter.is_number ? writer_.bool_scalar(value.toBool()) : writer_.boolean(value.toBool());
  } else if (value.isDouble()) {
    writer_.real(value.toDouble());
  } else if (value.isComplexDouble()) {
    writer_.complex(std::complex<double>(value.toComplexDouble()));
  } else if (value.isIntList() || value.isSymIntList()) {
    const at::DimVector values = value.toDimVector();
    writer_.integers({values.data(), values.size()});
  } else if (value.isList()) {
    writer_.list(value.toListRef().size());
    for (const c10::IValue& element : value.toListRef()) put(element, parameter);
  } else if (value.isString()) {
    writer_.text(value.toStringView());
  } else if (value.isDevice()) {
    writer_.device();
  } else if (value.isGenerator()) {
    if (value.toGenerator().defined()) generator_ = value.toGenerator();
    writer_.none();
  } else {
    throw Error(ErrorKind::kUnsupported, op_.name, " takes a ", value.tagKind(),
                ", which can't be sent to a server; run it on the CPU");
  }
}

Error EncodedCall::wrong_device(c10::Device found) const {
  return Error(ErrorKind::kRuntime,
               "Expected all tensors to be on the same device, but found at least two devices, ",
               device_.torch_device(), " and ", found, ", in ", op_.name, "; move one with .to()");
}

void EncodedCall::put_tensor(const at::Tensor& tensor, const Parameter& parameter) {
  if (!tensor.defined()) {
    writer_.none();
    return;
  }
  if (!tensor.is_privateuseone()) {
    const bool accepted = tensor.is_cpu() && tensor.layout() == at::kStrided &&
                          parameter.access == Access::kRead &&
                          (tensor.dim() == 0 || parameter.stays_on_host);
    if (!accepted) throw wrong_device(tensor.device());
    put_host_tensor(tensor);
    return;
  }
  TORCH_CHECK(std::size_t(tensor.dim()) <= kMaxRank, "on a remote device only tensors with up to ",
              kMaxRank, " dims are supported");
  const RemoteStorage& storage = remote_storage(tensor.storage());
  if (storage.device.get() != &device_) {
    if (storage.device->index == device_.index) {
      throw Error(ErrorKind::kSessionEnded, op_.name, " got a tensor from an earlier session on ",
                  tensor.device(), ", which has ended; make that tensor again");
    }
    const bool copy_within_server = has_trait(op_.name, Trait::kCrossesDevices) &&
                                    storage.device->connection == device_.connection;
    if (!copy_within_server) throw wrong_device(tensor.device());
  }
  // A kernel may change a tensor without its schema saying so, but only ever one of floats.
  const bool is_exact = c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
  const StorageId id = storage.id(is_exact ? parameter.access : Access::kUpdate);
  TORCH_CHECK(storage.start_bytes % tensor.itemsize() == 0,
              "this tensor is not aligned for its dtype; clone it first");
  if (fresh_outs_ && parameter.is_out) {
    writer_.fresh(libtorch::from_aten(tensor.scalar_type()));
    return;
  }
  writer_.tensor(layout_of(tensor), {parameter.access, tensor.is_conj(), tensor.is_neg()}, id,
                 tensor.storage_offset() + (storage.start_bytes / tensor.itemsize()));
}

void EncodedCall::put_host_tensor(const at::Tensor& tensor) {
  const bool plain = tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
  const at::Tensor values = plain ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
  writer_.host_tensor(layout_of(values), tensor.unsafeGetTensorImpl()->is_wrapped_number(),
                      {static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
}

}  // namespace teletensor::device
