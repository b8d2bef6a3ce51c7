#include "teletensor/dlpack.h"

#include <dlpack/dlpack.h>

#include "client/cpp/ops/checks.h"
#include "client/cpp/transfer.h"

namespace teletensor {

using namespace detail;

namespace {

DLDataType to_dlpack(DType dtype) {
  const DLDataTypeCode code = dtype == DType::kBool     ? kDLBool
                              : dtype == DType::kBF16   ? kDLBfloat
                              : kFloats.contains(dtype) ? kDLFloat
                              : kSigned.contains(dtype) ? kDLInt
                                                        : kDLUInt;
  return {std::uint8_t(code), std::uint8_t(8 * info(dtype).size_bytes), 1};
}

DType from_dlpack(DLDataType type) {
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    const DLDataType ours = to_dlpack(DType(i));
    if (kCoreDTypes.contains(DType(i)) && ours.code == type.code && ours.bits == type.bits &&
        type.lanes == 1)
      return DType(i);
  }
  throw Error(ErrorKind::kType, "from_dlpack: there is no dtype for type code ", int(type.code),
              " with ", int(type.bits), " bits and ", type.lanes, " lanes");
}

struct Export {
  DLManagedTensorVersioned managed{.dl_tensor = {.device = {kDLCPU, 0}}};
  Tensor tensor;
  Shape shape;
  Shape strides;
};

}  // namespace

DLManagedTensorVersioned* to_dlpack(const Tensor& tensor) {
  require(!tensor.is_quantized(), "to_dlpack", "it can't take ", Described{tensor},
          "; use dequantize or quantized_parts");
  char* const data = host_address(tensor);
  require(data != nullptr || tensor.numel() == 0, "to_dlpack", Described{tensor}, " is on ",
          tensor.device(), ", not in this process's memory; move it to Device::host() first");
  auto* const owner =
      new Export{.tensor = tensor.detach(), .shape = tensor.shape(), .strides = tensor.strides()};
  owner->managed = {
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .manager_ctx = owner,
      .deleter =
          [](DLManagedTensorVersioned* self) { delete static_cast<Export*>(self->manager_ctx); },
      .dl_tensor = {data,
                    {kDLCPU, 0},
                    int(tensor.rank()),
                    to_dlpack(tensor.dtype()),
                    owner->shape.data(),
                    owner->strides.data(),
                    0}};
  return &owner->managed;
}

Tensor from_dlpack(DLManagedTensorVersioned* managed, const Device& device) {
  constexpr std::string_view kOp = "from_dlpack";
  require(managed != nullptr, kOp, "the pointer is null");
  const std::shared_ptr<void> owner(managed, [](DLManagedTensorVersioned* self) {
    if (self->deleter != nullptr) self->deleter(self);
  });
  require(managed->version.major == DLPACK_MAJOR_VERSION, kOp, "it reads DLPack 1, not ",
          managed->version.major);
  const DLTensor& in = managed->dl_tensor;
  require(in.device.device_type == kDLCPU || in.device.device_type == kDLCUDAHost, kOp,
          "the tensor is not in host memory; copy it there first");
  require(in.ndim >= 0, kOp, "the tensor has ", in.ndim, " axes");
  const DType dtype = from_dlpack(in.dtype);
  const Shape shape(in.shape, in.shape + in.ndim);
  if (count_elements(shape) == 0) return zeros(shape, device, dtype);

  // A negative stride becomes a positive one from the far end, and a flip.
  Shape strides =
      in.strides != nullptr ? Shape(in.strides, in.strides + in.ndim) : contiguous_strides(shape);
  char* start = static_cast<char*>(in.data) + in.byte_offset;
  Shape reversed;
  for (int axis = 0; axis < in.ndim; ++axis) {
    if (strides[axis] >= 0) continue;
    start +=
        checked_multiply(checked_multiply(strides[axis], shape[axis] - 1), info(dtype).size_bytes);
    strides[axis] = checked_multiply(strides[axis], -1);
    reversed.push_back(axis);
  }
  require(reinterpret_cast<std::uintptr_t>(start) % info(dtype).size_bytes == 0, kOp,
          "the data is not aligned for ", dtype);

  const Layout layout(dtype, shape, strides);
  std::unique_ptr<Buffer> buffer =
      Internals::state(device)->backend->borrow(start, layout.extent_bytes(), owner);
  const DevicePointer home = Internals::state(buffer ? device : Device::host());
  if (!buffer) buffer = home->backend->borrow(start, layout.extent_bytes(), owner);
  Tensor tensor = adopt(home, std::move(buffer), layout, device.context());
  if (!reversed.empty()) {
    tensor = flip(tensor, reversed);
  } else if ((managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0) {
    tensor = tensor.clone();
  }
  return tensor.to_device(device);
}

}  // namespace teletensor
