#include "shared/backends/gpu/runtime/graph.h"

#include <algorithm>
#include <shared_mutex>

#include "shared/backends/gpu/runtime/launch_order.h"

namespace teletensor::gpu {
namespace {

class Graph final : public Recording {
 public:
  Graph(cudaGraph_t captured, int gpu, cudaStream_t stream) : gpu_(gpu), stream_(stream) {
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiateWithFlags(&executable, captured, 0), "prepare a graph");
    executable_.reset(executable);
  }

  ~Graph() override {
    const std::shared_lock may_block(calls_);
    const OnGpu current(gpu_, std::nothrow);
    try {
      if (!has_full_graphs()) Event(stream_).wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a ruined context runs no graph
    }
    executable_ = nullptr;
  }

  void launch() override {
    const std::shared_lock may_block(calls_);
    const OnGpu current(gpu_);
    check(cudaGraphLaunch(executable_.get(), stream_), "launch a graph");
  }

 private:
  int gpu_;
  cudaStream_t stream_;
  BlockingCalls calls_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

bool is_on_gpu(const void* data) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, data), "examine a graph");
  return attributes.type == cudaMemoryTypeDevice;
}

bool stays_on_gpu(cudaGraphNode_t node) {
  cudaGraphNodeType type{};
  check(cudaGraphNodeGetType(node, &type), "examine a graph");
  if (type == cudaGraphNodeTypeKernel || type == cudaGraphNodeTypeEmpty) return true;
  if (!has_full_graphs()) return false;
  if (type != cudaGraphNodeTypeMemcpy) return type == cudaGraphNodeTypeMemset;
  cudaMemcpy3DParms copy{};
  check(cudaGraphMemcpyNodeGetParams(node, &copy), "examine a graph");
  return is_on_gpu(copy.srcPtr.ptr) && is_on_gpu(copy.dstPtr.ptr);
}

}  // namespace

// The stricter modes would forbid this thread to allocate, and to clear what it has allocated.
void begin_capture(cudaStream_t stream) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capture a graph");
}

std::unique_ptr<Recording> end_capture(cudaStream_t stream, int gpu, cudaStream_t target) {
  cudaGraph_t captured = nullptr;
  check(cudaStreamEndCapture(stream, &captured), "capture a graph");
  const Owned<cudaGraph_t, cudaGraphDestroy> owned(captured);
  std::size_t count = 0;
  check(cudaGraphGetNodes(captured, nullptr, &count), "examine a graph");
  std::vector<cudaGraphNode_t> nodes(count);
  if (count > 0) check(cudaGraphGetNodes(captured, nodes.data(), &count), "examine a graph");
  if (!std::ranges::all_of(nodes, stays_on_gpu))
    throw Error(ErrorKind::kUnsupported, "a graph can't repeat work that may involve the host");
  return std::make_unique<Graph>(captured, gpu, target);
}

}  // namespace teletensor::gpu
