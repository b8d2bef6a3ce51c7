// A DnnGraph describes some ops and their tensors to cuDNN, which finds and compiles an engine.
// Making a graph needs no GPU.
//
// NVIDIA's cudnn-frontend does the same for many more graphs. It is not used, since it takes over a
// minute to compile, and would make this plugin need NVRTC in order to load.
#pragma once

#include <cudnn.h>

#include "shared/backends/cuda/plan/layouts.h"
#include "shared/backends/gpu/runtime/handles.h"

namespace teletensor::gpu {

void check(cudnnStatus_t status, std::string_view doing);

// Every address that a plan is given must be aligned to this.
inline constexpr std::int64_t kDnnAlignment = 16;

class DnnDescriptor {
 public:
  explicit DnnDescriptor(cudnnBackendDescriptorType_t type);

  cudnnBackendDescriptor_t get() const { return owned_.get(); }

  DnnDescriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                     std::int64_t count, const void* values);
  template <class T>
  DnnDescriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, T value) {
    return set(name, type, 1, static_cast<const void*>(&value));
  }
  DnnDescriptor& set(cudnnBackendAttributeName_t name, Sizes values) {
    return set(name, CUDNN_TYPE_INT64, std::ssize(values), values.data());
  }
  DnnDescriptor& set(cudnnBackendAttributeName_t name, const DnnDescriptor& other) {
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, other.get());
  }

  // False if cuDNN doesn't support what it describes.
  [[nodiscard]] bool finalize();

 private:
  Owned<cudnnBackendDescriptor_t, cudnnBackendDestroyDescriptor> owned_;
};

// The GPU to plan for: a handle's, or one that is only described.
struct DnnTarget {
  cudnnHandle_t handle = nullptr;
  const DnnDescriptor* description = nullptr;
};

class DnnGraph {
 public:
  enum class Tensor : std::uint8_t {};
  enum class Unknown : std::uint8_t { kY, kX, kW };

  // These two are the arguments of `execute`, in the order that they are added.
  Tensor tensor(DType dtype, const DnnLayout& layout);
  Tensor host_float();
  // One that never reaches memory.
  Tensor intermediate(DType dtype, const Shape& sizes);

  void convolution(Unknown unknown, const DnnConvolution& geometry, DType dtype, Tensor x, Tensor w,
                   Tensor y);
  void matmul(Tensor a, Tensor b, Tensor result);
  void reduce(cudnnReduceTensorOp_t how, Tensor x, Tensor result);
  // Up to three inputs. The axis is for generating indices.
  void pointwise(cudnnPointwiseMode_t mode, std::initializer_list<Tensor> inputs, Tensor result,
                 DType computed = DType::kF32, std::int64_t axis = -1);

  // Finds an engine that is deterministic, and as exact as a direct sum. False if there is none.
  // Tensor cores would take float32 as TF32.
  bool plan(DnnTarget target, bool allow_tensor_cores, std::int64_t max_workspace_bytes);

  std::int64_t workspace_bytes() const { return workspace_bytes_; }
  void execute(cudnnHandle_t handle, std::span<void* const> arguments, void* workspace) const;

 private:
  Tensor add_tensor(DType dtype, const DnnLayout& layout, bool is_virtual, bool by_value);
  const DnnDescriptor& at(Tensor tensor) const { return tensors_[std::size_t(tensor)]; }
  const DnnDescriptor& keep(std::vector<DnnDescriptor>& list, DnnDescriptor&& descriptor);
  bool try_engine(DnnDescriptor config, DnnTarget target, std::int64_t max_workspace_bytes);

  bool supported_ = true;
  std::vector<DnnDescriptor> tensors_;
  std::vector<DnnDescriptor> operations_;
  std::vector<DnnDescriptor> parts_;  // What else the plan was made from.
  Shape argument_ids_;
  std::optional<DnnDescriptor> plan_;
  std::int64_t workspace_bytes_ = 0;
};

// The arguments are x, w and y, whichever is unknown.
DnnGraph convolution_graph(DnnGraph::Unknown unknown, const DnnConvolution& geometry, DType dtype);

// The layouts are those of the queries, keys, values and result. Those are also the arguments,
// followed by the scale and, if it is causal, by minus infinity.
DnnGraph attention_graph(const std::array<DnnLayout, 4>& layouts, DType dtype, bool causal);

}  // namespace teletensor::gpu
