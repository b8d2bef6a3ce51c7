// cuDNN's graphs, run op by op in double.

#include <cudnn.h>

#include <map>
#include <memory>

#include "tests/gpu/simulator/machine.h"
#include "tests/gpu/simulator/values.h"

using namespace teletensor;
using namespace teletensor::simulator;
using kernels::Index;

namespace {

constexpr Index kWorkspaceBytes = 1024;

struct Descriptor {
  Index number(int name) const { return numbers.at(name).front(); }
  const Descriptor& part(int name) const { return parts.at(name).front(); }
  const Shape& sizes() const { return numbers.at(CUDNN_ATTR_TENSOR_DIMENSIONS); }

  cudnnBackendDescriptorType_t type{};
  std::map<int, Shape> numbers;
  std::map<int, std::vector<Descriptor>> parts;
  bool finalized = false;
  bool exact = true;  // Of an engine.
};

Descriptor& descriptor(void* handle) { return *static_cast<Descriptor*>(handle); }

struct Tensor {
  // Axes of size 1 are broadcast.
  Index offset(const Shape& at) const {
    Index total = 0;
    for (std::size_t i = 0; i < at.size(); ++i) total += sizes[i] == 1 ? 0 : at[i] * strides[i];
    return total;
  }
  double operator[](const Shape& at) const { return values[offset(at)]; }

  Shape sizes, strides;
  Values values;
  std::shared_ptr<std::vector<double>> own;  // Unless it is in the GPU's memory.
};

using Tensors = std::map<Index, Tensor>;

Tensor tensor_of(const Descriptor& given, const std::map<Index, void*>& arguments) {
  Tensor tensor{given.sizes(), given.numbers.at(CUDNN_ATTR_TENSOR_STRIDES)};
  const bool is_virtual = given.number(CUDNN_ATTR_TENSOR_IS_VIRTUAL) != 0;
  void* const data = is_virtual ? nullptr : arguments.at(given.number(CUDNN_ATTR_TENSOR_UNIQUE_ID));
  if (is_virtual || given.number(CUDNN_ATTR_TENSOR_IS_BY_VALUE) != 0) {
    tensor.own = std::make_shared<std::vector<double>>(count_elements(tensor.sizes),
                                                       is_virtual ? 0 : *static_cast<float*>(data));
    tensor.values = {tensor.own->data(), DType::kF64};
    return tensor;
  }
  const Index type = given.number(CUDNN_ATTR_TENSOR_DATA_TYPE);
  tensor.values = {data, type == CUDNN_DATA_DOUBLE  ? DType::kF64
                         : type == CUDNN_DATA_FLOAT ? DType::kF32
                         : type == CUDNN_DATA_HALF  ? DType::kF16
                                                    : DType::kBF16};
  require(reinterpret_cast<Index>(data) % given.number(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT) == 0,
          "a tensor is as aligned as was promised");
  require_on_gpu(data, Layout(tensor.values.dtype, tensor.sizes, tensor.strides).extent_bytes());
  return tensor;
}

// `unknown` is 0, 1 or 2 for x, w or y.
void convolve(const Descriptor& window, const std::array<const Tensor*, 3>& tensors, int unknown) {
  const auto& [x, w, y] = tensors;
  const Shape& stride = window.numbers.at(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
  const Shape& padding = window.numbers.at(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
  const Shape& dilation = window.numbers.at(CUDNN_ATTR_CONVOLUTION_DILATIONS);
  const Index outputs_per_group = y->sizes[1] / (x->sizes[1] / w->sizes[1]);
  const Shape taps = with_axis(w->sizes, 0, 1);
  std::vector<double> sums(count_elements(tensors[unknown]->sizes));
  Shape in(x->sizes.size());
  each_position(y->sizes, [&](const Shape& out) {
    each_position(taps, [&](const Shape& tap) {
      in[0] = out[0];
      in[1] = (out[1] / outputs_per_group * w->sizes[1]) + tap[1];
      for (std::size_t i = 2; i < in.size(); ++i) {
        in[i] = (out[i] * stride[i - 2]) - padding[i - 2] + (tap[i] * dilation[i - 2]);
        if (in[i] < 0 || in[i] >= x->sizes[i]) return;
      }
      const std::array at = {x->offset(in), w->offset(tap) + (out[1] * w->strides[0]),
                             y->offset(out)};
      const auto known = [&](int i) { return tensors[i % 3]->values[at[i % 3]]; };
      sums[at[unknown]] += known(unknown + 1) * known(unknown + 2);
    });
  });
  for (Index i = 0; i < std::ssize(sums); ++i) tensors[unknown]->values.set(i, sums[i]);
}

double pointwise(Index mode, double x, double b, double t, Index position) {
  switch (mode) {
    case CUDNN_POINTWISE_MUL:
      return x * b;
    case CUDNN_POINTWISE_ADD:
      return x + b;
    case CUDNN_POINTWISE_LOG:
      return std::log(x);
    case CUDNN_POINTWISE_SUB:
      return x - b;
    case CUDNN_POINTWISE_DIV:
      return x / b;
    case CUDNN_POINTWISE_EXP:
      return std::exp(x);
    case CUDNN_POINTWISE_CMP_GE:
      return x >= b ? 1 : 0;
    case CUDNN_POINTWISE_BINARY_SELECT:
      return t != 0 ? x : b;
    default:
      require(mode == CUDNN_POINTWISE_GEN_INDEX, "a pointwise op is one that is simulated");
      return double(position);
  }
}

void run(const Descriptor& op, const Tensors& tensors) {
  const auto in = [&](int name) -> const Tensor* {
    if (!op.parts.contains(name)) return nullptr;
    return &tensors.at(op.part(name).number(CUDNN_ATTR_TENSOR_UNIQUE_ID));
  };
  if (op.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR) {
    convolve(op.part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC),
             {in(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X),
              in(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W),
              in(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y)},
             2);
  } else if (op.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR) {
    convolve(op.part(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC),
             {in(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX),
              in(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W),
              in(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY)},
             0);
  } else if (op.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR) {
    convolve(op.part(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC),
             {in(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X),
              in(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW),
              in(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY)},
             1);
  } else if (const Tensor* const c = in(CUDNN_ATTR_OPERATION_MATMUL_CDESC)) {
    const Tensor& a = *in(CUDNN_ATTR_OPERATION_MATMUL_ADESC);
    const Tensor& b = *in(CUDNN_ATTR_OPERATION_MATMUL_BDESC);
    each_position(c->sizes, [&](const Shape& at) {
      const Index row = a.offset(at) - (at[3] * a.strides[3]);
      const Index column = b.offset(at) - (at[2] * b.strides[2]);
      double total = 0;
      for (Index k = 0; k < a.sizes[3]; ++k)
        total += a.values[row + (k * a.strides[3])] * b.values[column + (k * b.strides[2])];
      c->values.set(c->offset(at), total);
    });
  } else if (const Tensor* const folded = in(CUDNN_ATTR_OPERATION_REDUCTION_YDESC)) {
    const Tensor& x = *in(CUDNN_ATTR_OPERATION_REDUCTION_XDESC);
    const bool adds =
        op.part(CUDNN_ATTR_OPERATION_REDUCTION_DESC).number(CUDNN_ATTR_REDUCTION_OPERATOR) ==
        CUDNN_REDUCE_TENSOR_ADD;
    each_position(x.sizes, [&](const Shape& at) {
      const double before = (*folded)[at];
      folded->values.set(folded->offset(at), at[3] == 0 ? x[at]
                                             : adds     ? before + x[at]
                                                        : std::max(before, x[at]));
    });
  } else {
    const Descriptor& function = op.part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
    const Index mode = function.number(CUDNN_ATTR_POINTWISE_MODE);
    const Index axis =
        mode == CUDNN_POINTWISE_GEN_INDEX ? function.number(CUDNN_ATTR_POINTWISE_AXIS) : 0;
    const Tensor& x = *in(CUDNN_ATTR_OPERATION_POINTWISE_XDESC);
    const Tensor& y = *in(CUDNN_ATTR_OPERATION_POINTWISE_YDESC);
    const Tensor* const b = in(CUDNN_ATTR_OPERATION_POINTWISE_BDESC);
    const Tensor* const t = in(CUDNN_ATTR_OPERATION_POINTWISE_TDESC);
    each_position(y.sizes, [&](const Shape& at) {
      y.values.set(y.offset(at),
                   pointwise(mode, x[at], b ? (*b)[at] : 0, t ? (*t)[at] : 0, at[axis]));
    });
  }
}

}  // namespace

// NOLINTBEGIN(readability-*): the names are NVIDIA's
struct cudnnContext {
  cudaStream_t stream = nullptr;
};

extern "C" {

const char* cudnnGetErrorString(cudnnStatus_t) { return "a simulated failure"; }
void cudnnGetLastErrorString(char*, std::size_t) {}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new cudnnContext;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* made) {
  *made = new Descriptor{type};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t own) {
  delete &descriptor(own);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t own,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, Index count,
                                       const void* values) {
  for (Index i = 0; i < count; ++i) {
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      const Descriptor& part = descriptor(static_cast<void* const*>(values)[i]);
      require(part.finalized, "a descriptor is finalized before another takes it");
      descriptor(own).parts[name].push_back(part);
      continue;
    }
    const bool wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR ||
                      type == CUDNN_TYPE_HANDLE || type == CUDNN_TYPE_DOUBLE;
    const std::size_t size = wide ? 8 : type == CUDNN_TYPE_BOOLEAN ? 1 : 4;
    std::memcpy(&descriptor(own).numbers[name].emplace_back(),
                static_cast<const char*>(values) + (i * size), size);
  }
  return CUDNN_STATUS_SUCCESS;
}

// It lacks some ops, as the real one does.
cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  Descriptor& own = descriptor(handle);
  if (own.type == CUDNN_BACKEND_TENSOR_DESCRIPTOR && own.sizes().size() == 5 &&
      own.number(CUDNN_ATTR_TENSOR_DATA_TYPE) == CUDNN_DATA_BFLOAT16) {
    return CUDNN_STATUS_NOT_SUPPORTED;
  }
  own.finalized = true;
  return CUDNN_STATUS_SUCCESS;
}

// The engine that it likes best is not deterministic.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t, Index, Index* count,
                                       void* values) {
  const Descriptor& own = descriptor(handle);
  *count = name == CUDNN_ATTR_ENGINEHEUR_RESULTS ? 2 : 1;
  if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    *static_cast<Index*>(values) = kWorkspaceBytes;
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    *static_cast<int*>(values) =
        own.exact ? CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP : CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
  } else {
    for (Index i = 0; i < *count; ++i) {
      Descriptor& found = descriptor(static_cast<void**>(values)[i]) = own;
      if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) found.exact = i == 1;
    }
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variant) {
  const Descriptor& config = descriptor(plan).part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  require(config.exact, "an engine is deterministic");
  const Descriptor& pack = descriptor(variant);
  require_on_gpu(same_bits<void*>(pack.number(CUDNN_ATTR_VARIANT_PACK_WORKSPACE)), kWorkspaceBytes);
  std::map<Index, void*> arguments;
  for (const Index id : pack.numbers.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS)) {
    const Index address =
        pack.numbers.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(arguments.size());
    arguments[id] = same_bits<void*>(address);
  }
  const std::vector<Descriptor>& ops =
      config.part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH).parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  Tensors tensors;
  for (const Descriptor& op : ops) {
    for (const auto& [name, parts] : op.parts) {
      if (parts.front().type != CUDNN_BACKEND_TENSOR_DESCRIPTOR) continue;
      const Index id = parts.front().number(CUDNN_ATTR_TENSOR_UNIQUE_ID);
      if (!tensors.contains(id)) tensors[id] = tensor_of(parts.front(), arguments);
    }
  }
  const auto work = [ops, tensors] {
    for (const Descriptor& op : ops) run(op, tensors);
  };
  return enqueue(handle->stream, work) == cudaSuccess ? CUDNN_STATUS_SUCCESS
                                                      : CUDNN_STATUS_EXECUTION_FAILED;
}
}
// NOLINTEND(readability-*)
