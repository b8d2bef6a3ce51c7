#include "shared/backends/cuda/libraries/dnn_graph.h"

namespace teletensor::gpu {
namespace {

constexpr std::int64_t kMaxEngines = 32;

cudnnDataType_t type_of(DType dtype) {
  switch (dtype) {
    case DType::kF64:
      return CUDNN_DATA_DOUBLE;
    case DType::kF16:
      return CUDNN_DATA_HALF;
    case DType::kBF16:
      return CUDNN_DATA_BFLOAT16;
    case DType::kI32:
      return CUDNN_DATA_INT32;
    case DType::kBool:
      return CUDNN_DATA_BOOLEAN;
    default:
      return CUDNN_DATA_FLOAT;
  }
}

// It calls some of what it can't do, such as padding past 32 bits, a bad parameter.
bool is_refusal(cudnnStatus_t status) {
  const int category = CUDNN_STATUS_CATEGORY(status);
  return category == CUDNN_STATUS_NOT_SUPPORTED || category == CUDNN_STATUS_BAD_PARAM;
}

std::int64_t get(const DnnDescriptor& from, cudnnBackendAttributeName_t name,
                 cudnnBackendAttributeType_t type, std::int64_t room, void* values) {
  std::int64_t count = 0;
  check(cudnnBackendGetAttribute(from.get(), name, type, room, &count, values), "describe a plan");
  return std::min(count, room);
}

std::vector<cudnnBackendDescriptor_t> handles_of(const std::vector<DnnDescriptor>& descriptors) {
  std::vector<cudnnBackendDescriptor_t> handles(descriptors.size());
  std::ranges::transform(descriptors, handles.begin(), &DnnDescriptor::get);
  return handles;
}

// The best first.
std::vector<DnnDescriptor> engine_configs(const DnnDescriptor& graph, cudnnBackendHeurMode_t mode,
                                          DnnTarget target) {
  DnnDescriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristic.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
  if (target.description) heuristic.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, *target.description);
  std::vector<DnnDescriptor> configs;
  if (!heuristic.finalize()) return configs;
  while (std::ssize(configs) < kMaxEngines)
    configs.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  std::int64_t count = 0;
  const cudnnStatus_t status = cudnnBackendGetAttribute(
      heuristic.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, kMaxEngines,
      &count, static_cast<void*>(handles_of(configs).data()));
  if (is_refusal(status)) return {};
  check(status, "list its engines");
  configs.erase(configs.begin() + std::min(count, kMaxEngines), configs.end());
  return configs;
}

bool is_exact(const DnnDescriptor& config, bool allow_tensor_cores) {
  const DnnDescriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  cudnnBackendDescriptor_t handle = engine.get();
  get(config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
      static_cast<void*>(&handle));
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  notes.resize(get(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                   std::ssize(notes), notes.data()));
  return std::ranges::all_of(notes, [&](cudnnBackendNumericalNote_t note) {
    return note == CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP ||
           (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && allow_tensor_cores);
  });
}

}  // namespace

void check(cudnnStatus_t status, std::string_view doing) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 512> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size() - 1);
  fail("cuDNN", doing, concat(cudnnGetErrorString(status), " ", printable(detail.data())),
       status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED);
}

DnnDescriptor::DnnDescriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t made = nullptr;
  check(cudnnBackendCreateDescriptor(type, &made), "describe an op");
  owned_.reset(made);
}

DnnDescriptor& DnnDescriptor::set(cudnnBackendAttributeName_t name,
                                  cudnnBackendAttributeType_t type, std::int64_t count,
                                  const void* values) {
  check(cudnnBackendSetAttribute(get(), name, type, count, values), "describe an op");
  return *this;
}

bool DnnDescriptor::finalize() {
  const cudnnStatus_t status = cudnnBackendFinalize(get());
  if (is_refusal(status) || status == CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED) return false;
  check(status, "plan an op");
  return true;
}

const DnnDescriptor& DnnGraph::keep(std::vector<DnnDescriptor>& list, DnnDescriptor&& descriptor) {
  supported_ = supported_ && descriptor.finalize();
  return list.emplace_back(std::move(descriptor));
}

DnnGraph::Tensor DnnGraph::add_tensor(DType dtype, const DnnLayout& layout, bool is_virtual,
                                      bool by_value) {
  const std::int64_t id = std::ssize(tensors_) + 1;
  DnnDescriptor tensor(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  tensor.set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type_of(dtype))
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, layout.sizes)
      .set(CUDNN_ATTR_TENSOR_STRIDES, layout.strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, kDnnAlignment)
      .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, is_virtual)
      .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, by_value);
  keep(tensors_, std::move(tensor));
  if (!is_virtual) argument_ids_.push_back(id);
  return Tensor(id - 1);
}

DnnGraph::Tensor DnnGraph::tensor(DType dtype, const DnnLayout& layout) {
  return add_tensor(dtype, layout, false, false);
}

DnnGraph::Tensor DnnGraph::host_float() {
  return add_tensor(DType::kF32, {Shape(4, 1), Shape(4, 1)}, false, true);
}

DnnGraph::Tensor DnnGraph::intermediate(DType dtype, const Shape& sizes) {
  return add_tensor(dtype, {sizes, contiguous_strides(sizes)}, true, false);
}

void DnnGraph::convolution(Unknown unknown, const DnnConvolution& geometry, DType dtype, Tensor x,
                           Tensor w, Tensor y) {
  struct Names {
    cudnnBackendDescriptorType_t type;
    cudnnBackendAttributeName_t alpha, beta, convolution, x, w, y;
  };
  static constexpr std::array<Names, 3> kByUnknown = {{
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
       CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
       CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
       CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
       CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
       CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y},
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
      {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY},
  }};
  const bool wide = dtype == DType::kF64;
  // It finds the number of groups from the channels of x and w.
  DnnDescriptor window(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  window
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE,
           wide ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64,
           std::int64_t(geometry.stride.size()))
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, geometry.padding)
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, geometry.padding)
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, geometry.dilation)
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, geometry.stride);
  const DnnDescriptor& kept = keep(parts_, std::move(window));
  if (!supported_) return;
  const Names& names = kByUnknown[std::size_t(unknown)];
  DnnDescriptor operation(names.type);
  operation.set(names.convolution, kept)
      .set(names.x, at(x))
      .set(names.w, at(w))
      .set(names.y, at(y));
  if (wide) {
    operation.set(names.alpha, CUDNN_TYPE_DOUBLE, 1.0).set(names.beta, CUDNN_TYPE_DOUBLE, 0.0);
  } else {
    operation.set(names.alpha, CUDNN_TYPE_FLOAT, 1.0F).set(names.beta, CUDNN_TYPE_FLOAT, 0.0F);
  }
  keep(operations_, std::move(operation));
}

void DnnGraph::matmul(Tensor a, Tensor b, Tensor result) {
  DnnDescriptor product(CUDNN_BACKEND_MATMUL_DESCRIPTOR);
  product.set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT);
  const DnnDescriptor& kept = keep(parts_, std::move(product));
  if (!supported_) return;
  DnnDescriptor operation(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR);
  operation.set(CUDNN_ATTR_OPERATION_MATMUL_DESC, kept)
      .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, at(a))
      .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, at(b))
      .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, at(result));
  keep(operations_, std::move(operation));
}

void DnnGraph::reduce(cudnnReduceTensorOp_t how, Tensor x, Tensor result) {
  DnnDescriptor reduction(CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
  reduction.set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, how)
      .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT);
  const DnnDescriptor& kept = keep(parts_, std::move(reduction));
  if (!supported_) return;
  DnnDescriptor operation(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR);
  operation.set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, kept)
      .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, at(x))
      .set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, at(result));
  keep(operations_, std::move(operation));
}

void DnnGraph::pointwise(cudnnPointwiseMode_t mode, std::initializer_list<Tensor> inputs,
                         Tensor result, DType computed, std::int64_t axis) {
  static constexpr std::array kInputNames = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                             CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                             CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
  DnnDescriptor function(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  function.set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
      .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, type_of(computed));
  if (axis >= 0) function.set(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, axis);
  const DnnDescriptor& kept = keep(parts_, std::move(function));
  if (!supported_) return;
  DnnDescriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, kept)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, at(result));
  std::size_t next = 0;
  for (const Tensor input : inputs) operation.set(kInputNames.at(next++), at(input));
  keep(operations_, std::move(operation));
}

bool DnnGraph::plan(DnnTarget target, bool allow_tensor_cores, std::int64_t max_workspace_bytes) {
  if (!supported_) return false;
  DnnDescriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(operations_),
            static_cast<const void*>(handles_of(operations_).data()));
  if (target.handle) graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, target.handle);
  if (!graph.finalize()) return false;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (DnnDescriptor& config : engine_configs(graph, mode, target)) {
      if (!is_exact(config, allow_tensor_cores) ||
          !try_engine(std::move(config), target, max_workspace_bytes)) {
        continue;
      }
      parts_.push_back(std::move(graph));
      return true;
    }
  }
  return false;
}

bool DnnGraph::try_engine(DnnDescriptor config, DnnTarget target,
                          std::int64_t max_workspace_bytes) {
  DnnDescriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config);
  if (target.description) {
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, *target.description);
  } else {
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, target.handle);
  }
  if (!plan.finalize()) return false;
  get(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &workspace_bytes_);
  if (workspace_bytes_ > max_workspace_bytes) return false;
  parts_.push_back(std::move(config));
  plan_ = std::move(plan);
  return true;
}

void DnnGraph::execute(cudnnHandle_t handle, std::span<void* const> arguments,
                       void* workspace) const {
  DnnDescriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, argument_ids_)
      .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, std::ssize(argument_ids_),
           static_cast<const void*>(arguments.data()))
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace);
  check(cudnnBackendFinalize(pack.get()), "take an op's arguments");
  check(cudnnBackendExecute(handle, plan_ ? plan_->get() : nullptr, pack.get()), "run an op");
}

DnnGraph convolution_graph(DnnGraph::Unknown unknown, const DnnConvolution& geometry, DType dtype) {
  DnnGraph graph;
  const DnnGraph::Tensor x = graph.tensor(dtype, geometry.x);
  const DnnGraph::Tensor w = graph.tensor(dtype, geometry.w);
  graph.convolution(unknown, geometry, dtype, x, w, graph.tensor(dtype, geometry.y));
  return graph;
}

// cuDNN knows this pattern of ops, and runs it as one kernel.
DnnGraph attention_graph(const std::array<DnnLayout, 4>& layouts, DType dtype, bool causal) {
  using Tensor = DnnGraph::Tensor;
  DnnLayout transposed_keys = layouts[1];
  std::swap(transposed_keys.sizes[2], transposed_keys.sizes[3]);
  std::swap(transposed_keys.strides[2], transposed_keys.strides[3]);
  const Shape pairs = with_axis(layouts[0].sizes, 3, layouts[1].sizes[2]);

  DnnGraph graph;
  const auto each_pair = [&](cudnnPointwiseMode_t mode, std::initializer_list<Tensor> inputs,
                             DType result_dtype = DType::kF32, std::int64_t axis = -1) {
    const Tensor result = graph.intermediate(result_dtype, pairs);
    graph.pointwise(mode, inputs, result, result_dtype == DType::kBool ? DType::kBool : DType::kF32,
                    axis);
    return result;
  };
  const auto each_query = [&](cudnnReduceTensorOp_t how, Tensor x) {
    const Tensor result = graph.intermediate(DType::kF32, with_axis(pairs, 3, 1));
    graph.reduce(how, x, result);
    return result;
  };
  const Tensor queries = graph.tensor(dtype, layouts[0]);
  const Tensor keys = graph.tensor(dtype, transposed_keys);
  const Tensor values = graph.tensor(dtype, layouts[2]);
  const Tensor result = graph.tensor(dtype, layouts[3]);
  Tensor scores = graph.intermediate(DType::kF32, pairs);
  graph.matmul(queries, keys, scores);
  scores = each_pair(CUDNN_POINTWISE_MUL, {scores, graph.host_float()});
  if (causal) {
    const Tensor query = each_pair(CUDNN_POINTWISE_GEN_INDEX, {scores}, DType::kI32, 2);
    const Tensor key = each_pair(CUDNN_POINTWISE_GEN_INDEX, {scores}, DType::kI32, 3);
    const Tensor visible = each_pair(CUDNN_POINTWISE_CMP_GE, {query, key}, DType::kBool);
    scores = each_pair(CUDNN_POINTWISE_BINARY_SELECT, {scores, graph.host_float(), visible});
  }
  const Tensor top = each_query(CUDNN_REDUCE_TENSOR_MAX, scores);
  const Tensor shares =
      each_pair(CUDNN_POINTWISE_EXP, {each_pair(CUDNN_POINTWISE_SUB, {scores, top})});
  const Tensor total = each_query(CUDNN_REDUCE_TENSOR_ADD, shares);
  // Nothing reads the log of the sum, but it is part of the pattern.
  const Tensor logarithm = graph.intermediate(DType::kF32, with_axis(pairs, 3, 1));
  graph.pointwise(CUDNN_POINTWISE_LOG, {total}, logarithm);
  graph.pointwise(CUDNN_POINTWISE_ADD, {top, logarithm},
                  graph.intermediate(DType::kF32, with_axis(pairs, 3, 1)));
  graph.matmul(each_pair(CUDNN_POINTWISE_DIV, {shares, total}, dtype), values, result);
  return graph;
}

}  // namespace teletensor::gpu
