#include "client/python/device/local_backward.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/to_native.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>

#include "client/python/device/devices.h"

namespace teletensor::device {
namespace {

using torch::autograd::InputMetadata;
using torch::autograd::Node;

// What a relabelled node says that it is on. No real device has this index.
c10::Device label() { return {kRemote, std::numeric_limits<c10::DeviceIndex>::max()}; }

bool is_local_accelerator(c10::Device device) {
  return device.type() == kRemote ? device == label()
                                  : at::accelerator::isAccelerator(device.type());
}

// Without one, walking the graph would only slow every backward pass down.
bool may_have_local_gpu() {
  return std::ranges::any_of(std::array{at::kCUDA, at::kMPS, at::kXPU}, [](c10::DeviceType type) {
    return c10::impl::hasDeviceGuardImpl(type) &&
           c10::impl::getDeviceGuardImpl(type)->deviceCount() > 0;
  });
}

// Autograd moves a scalar gradient to its node's device. One that is for the label is already
// there.
at::Tensor convert(const at::Tensor& self, std::optional<at::ScalarType> dtype,
                   std::optional<at::Layout> layout, std::optional<at::Device> device,
                   std::optional<bool> pin_memory, bool non_blocking, bool copy,
                   std::optional<at::MemoryFormat> format) {
  if (device == label()) return self;
  return at::native::to(self, dtype, layout, device, pin_memory, non_blocking, copy, format);
}

std::vector<Node*> nodes_behind(const std::vector<at::Tensor>& roots) {
  std::vector<Node*> nodes;
  ska::flat_hash_set<Node*> seen = {nullptr};
  const auto add = [&](Node* node) {
    if (seen.insert(node).second) nodes.push_back(node);
  };
  for (const at::Tensor& root : roots) add(root.grad_fn().get());
  // NOLINTNEXTLINE(modernize-loop-convert): the list grows
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    for (const torch::autograd::Edge& edge : nodes[i]->next_edges()) add(edge.function.get());
  }
  return nodes;
}

// Autograd lets any other gradient of a tensor subclass be on any device.
void relabel(InputMetadata& input) {
  const bool is_local = is_local_accelerator(input.device());
  if ((!is_local && input.device().type() != kRemote) || input.is_cpp_nested_tensor()) return;
  const InputMetadata relabelled(is_local ? input.options().device(label()) : input.options(),
                                 input.mutable_shape_as_dim_vector(),
                                 is_local || input.is_tensor_subclass(), input.is_nested_tensor(),
                                 input.grad_dtype());
  std::destroy_at(&input);  // It can't be assigned to.
  std::construct_at(&input, relabelled);
}

}  // namespace

bool& shares_one_stream() {
  thread_local bool shares = false;
  return shares;
}

void register_local_backward(torch::Library& local_autograd) {
  local_autograd.impl("to.dtype_layout", TORCH_FN(convert));
}

bool adopt_local_nodes(const std::vector<at::Tensor>& roots) {
  if (!may_have_local_gpu()) return false;
  const std::vector<Node*> nodes = nodes_behind(roots);
  bool has_local = std::ranges::any_of(roots, is_local_accelerator, &at::Tensor::device);
  for (const Node* const node : nodes) {
    for (std::uint32_t i = 0; i < node->num_inputs(); ++i)
      has_local |= is_local_accelerator(node->input_metadata(i).device());
  }
  if (!has_local) return false;
  const bool shared = std::exchange(shares_one_stream(), true);
  for (Node* const node : nodes) {
    for (std::uint32_t i = 0; i < node->num_inputs(); ++i) relabel(node->mutable_input_metadata(i));
  }
  shares_one_stream() = shared;
  return true;
}

}  // namespace teletensor::device
