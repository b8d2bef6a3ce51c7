// These convert between teletensor's dtypes, layouts and errors and ATen's. The LibTorch backend
// and the PyTorch device share them.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include "shared/base/error.h"
#include "shared/tensor/layout.h"

namespace teletensor::libtorch {

// In the order of DType.
inline constexpr std::array<at::ScalarType, kDTypes.size()> kScalarTypes = {
    at::kBool,          at::kByte,          at::kUInt16,     at::kUInt32,      at::kUInt64,
    at::kChar,          at::kShort,         at::kInt,        at::kLong,        at::kHalf,
    at::kBFloat16,      at::kFloat,         at::kDouble,     at::kComplexHalf, at::kComplexFloat,
    at::kComplexDouble, at::kFloat8_e4m3fn, at::kFloat8_e5m2};

inline at::ScalarType to_aten(DType dtype) { return kScalarTypes[static_cast<std::size_t>(dtype)]; }

inline DType from_aten(at::ScalarType type) {
  static constexpr auto kByScalarType = [] {
    std::array<std::size_t, 256> table{};
    table.fill(kScalarTypes.size());
    for (std::size_t i = 0; i < kScalarTypes.size(); ++i) table[std::uint8_t(kScalarTypes[i])] = i;
    return table;
  }();
  const std::size_t index = kByScalarType[std::uint8_t(type)];
  if (index == kScalarTypes.size()) {
    throw Error(ErrorKind::kUnsupported, "remote tensors can't have the dtype ", type,
                "; convert to another dtype first");
  }
  return DType(index);
}

// The layout that a result gets when it has a storage to itself: its own if that is dense.
inline Layout result_layout(const at::Tensor& tensor) {
  std::vector<std::int64_t> strides = tensor.strides().vec();
  if (!tensor.is_non_overlapping_and_dense()) {
    std::int64_t stride = 1;
    for (auto axis = strides.size(); axis-- > 0;) {
      strides[axis] = stride;
      stride *= std::max<std::int64_t>(tensor.sizes()[axis], 1);
    }
  }
  return {from_aten(tensor.scalar_type()), tensor.sizes().vec(), std::move(strides)};
}

// A tensor on `storage`, made without the dispatcher and without checks.
inline at::Tensor view_of(c10::Storage storage, const Layout& layout, std::int64_t offset = 0) {
  const c10::DispatchKey key =
      c10::computeDispatchKey(to_aten(layout.dtype()), at::kStrided, storage.device());
  at::Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key),
                                               c10::scalarTypeToTypeMeta(to_aten(layout.dtype())));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(layout.sizes()),
                                                      at::IntArrayRef(layout.strides()), offset);
  return tensor;
}

// Calls `action`, and turns what ATen throws into an Error of the matching kind.
template <class Action>
auto translating_errors(Action&& action) {
  try {
    return std::forward<Action>(action)();
  } catch (const c10::Error& error) {
    const std::string_view message = error.what_without_backtrace();
    const auto kind = [&] {
      if (dynamic_cast<const c10::IndexError*>(&error)) return ErrorKind::kIndex;
      if (dynamic_cast<const c10::ValueError*>(&error)) return ErrorKind::kValue;
      if (dynamic_cast<const c10::TypeError*>(&error)) return ErrorKind::kType;
      if (dynamic_cast<const c10::NotImplementedError*>(&error)) return ErrorKind::kUnsupported;
      if (dynamic_cast<const c10::LinAlgError*>(&error)) return ErrorKind::kLinearAlgebra;
      // The CPU's allocator throws a plain c10::Error.
      const bool no_memory = dynamic_cast<const c10::OutOfMemoryError*>(&error) ||
                             message.find("can't allocate memory") != std::string_view::npos;
      return no_memory ? ErrorKind::kOutOfMemory : ErrorKind::kRuntime;
    }();
    throw Error(kind, message);
  }
}

}  // namespace teletensor::libtorch
