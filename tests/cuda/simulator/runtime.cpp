// The CUDA runtime: streams, events and memory.

#include <cuda.h>

#include <array>
#include <cstring>
#include <deque>
#include <fstream>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "tests/cuda/simulator/machine.h"

namespace teletensor::simulator {
namespace {

constexpr int kPinned = -1;
constexpr std::size_t kGuardBytes = 256;
constexpr char kGuard = '\x5a';
constexpr std::size_t kLongestQueue = 512;

struct Queue {
  // Runs its first `count` tasks, if it can.
  bool advance(std::uint64_t count) {
    for (; done < count; ++done, tasks.pop_front()) {
      if (!tasks.front()()) return false;
    }
    return true;
  }

  std::uint64_t end() const { return done + tasks.size(); }

  int gpu = 0;
  std::deque<std::function<bool()>> tasks;
  std::uint64_t done = 0;
};

struct Allocation {
  int gpu;
  std::size_t size_bytes;
};

struct Machine {
  std::recursive_mutex mutex;
  std::array<char, 64> contexts{};  // Only their addresses matter.
  std::array<std::size_t, 64> used_bytes{};
  std::map<int, std::shared_ptr<Queue>> default_streams;
  std::map<const char*, Allocation> allocations;
  std::map<const void*, cudaMemPool_t> pools;  // Of the allocations that have one.
  cudaError_t sticky = cudaSuccess;
};

Machine& machine() {
  static Machine& own = *new Machine;
  return own;
}

auto lock() { return std::unique_lock(machine().mutex); }

void require_in(int gpu, const void* data, std::size_t size_bytes) {
  const auto held = lock();
  const auto* const bytes = static_cast<const char*>(data);
  auto found = machine().allocations.upper_bound(bytes);
  require(found != machine().allocations.begin(), "an address must be allocated");
  --found;
  require(bytes + size_bytes <= found->first + found->second.size_bytes,
          "bytes must be within an allocation that is not freed");
  require(found->second.gpu == gpu, "memory must be on the right GPU, or pinned");
}

cudaError_t allocate(void** data, int gpu, std::size_t size_bytes) {
  const auto held = lock();
  if (machine().sticky != cudaSuccess) return machine().sticky;
  if (gpu != kPinned) {
    if (size_bytes > kMemoryBytes - machine().used_bytes.at(gpu)) return cudaErrorMemoryAllocation;
    machine().used_bytes.at(gpu) += size_bytes;
  }
  void* block = nullptr;
  require(posix_memalign(&block, kGuardBytes, size_bytes + (2 * kGuardBytes)) == 0, "memory");
  char* const start = static_cast<char*>(block) + kGuardBytes;
  std::memset(block, kGuard, kGuardBytes);
  std::memset(start + size_bytes, kGuard, kGuardBytes);
  machine().allocations[start] = {gpu, size_bytes};
  *data = start;
  return cudaSuccess;
}

// From now on no call may name the memory. What this returns frees it.
std::function<void()> retire(void* data) {
  const auto held = lock();
  auto* const start = static_cast<char*>(data);
  const auto node = machine().allocations.extract(start);
  require(!node.empty(), "memory is freed once");
  return [start, was = node.mapped()] {
    for (const char* const guard : {start - kGuardBytes, start + was.size_bytes}) {
      require(std::string_view(guard, kGuardBytes).find_first_not_of(kGuard) == std::string::npos,
              "a kernel must write only within its tensors");
    }
    explicit_bzero(start, was.size_bytes);
    std::free(start - kGuardBytes);
    if (was.gpu != kPinned) machine().used_bytes.at(was.gpu) -= was.size_bytes;
  };
}

}  // namespace
}  // namespace teletensor::simulator

using namespace teletensor::simulator;

// NOLINTBEGIN(readability-*): the names are NVIDIA's
struct CUgraphNode_st {
  std::function<bool()> task;
  cudaGraphNodeType type = cudaGraphNodeTypeKernel;
  cudaMemcpy3DParms copy{};
};

struct CUgraph_st {
  int gpu = current_gpu();
  std::deque<CUgraphNode_st> nodes;
  bool is_invalid = false;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
};

struct CUstream_st {
  std::shared_ptr<Queue> queue;
  std::unique_ptr<CUgraph_st> capture;
};

struct CUevent_st {
  int gpu = current_gpu();
  std::shared_ptr<Queue> queue;
  std::uint64_t count = 0;
  bool was_asked = false;
  // Of a timed event. It is set when its stream comes to it.
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

// It keeps all that is freed until it is trimmed.
struct CUmemPoolHandle_st {
  int gpu = 0;
  std::uint64_t used_bytes = 0;
  std::uint64_t reserved_bytes = 0;
  std::uint64_t peak_reserved_bytes = 0;
};

namespace teletensor::simulator {
namespace {

std::shared_ptr<Queue> queue_of(cudaStream_t stream) {
  require(stream != nullptr, "the stream must be named");
  if (stream != cudaStreamLegacy) {
    require(stream->queue->gpu == current_gpu(), "a stream's GPU must be current");
    return stream->queue;
  }
  std::shared_ptr<Queue>& own = machine().default_streams[current_gpu()];
  if (!own) own = std::make_shared<Queue>(Queue{current_gpu()});
  return own;
}

// Null unless the stream is being captured.
CUgraph_st* capture_of(cudaStream_t stream) {
  return stream != nullptr && stream != cudaStreamLegacy ? stream->capture.get() : nullptr;
}

// A line for each launch, with its count of nodes, goes to the file $SIMULATED_GRAPH_LOG.
void log_launch(const CUgraph_st& graph) {
  if (const char* const path = std::getenv("SIMULATED_GRAPH_LOG"))
    std::ofstream(path, std::ios::app) << graph.nodes.size() << '\n';
}

cudaError_t status_of(bool complete) {
  return machine().sticky != cudaSuccess ? machine().sticky
         : complete                      ? cudaSuccess
                                         : cudaErrorNotReady;
}

}  // namespace

void require(bool condition, std::string_view rule) {
  if (condition) return;
  std::cerr << "the simulated GPU's rule is broken: " << rule << '\n';
  std::abort();
}

int current_gpu() {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  require(context != nullptr, "a GPU must be current");
  return int(reinterpret_cast<char*>(context) - machine().contexts.data());
}

void require_on_gpu(const void* data, std::size_t size_bytes) {
  require_in(current_gpu(), data, size_bytes);
}

bool invalidate_capture(cudaStream_t stream) {
  const auto held = lock();
  CUgraph_st* const graph = capture_of(stream);
  return graph != nullptr && (graph->is_invalid = true);
}

cudaError_t enqueue_task(cudaStream_t stream, std::function<bool()> task) {
  const auto held = lock();
  if (machine().sticky != cudaSuccess) return machine().sticky;
  const std::shared_ptr<Queue> queue = queue_of(stream);
  if (CUgraph_st* const graph = capture_of(stream)) {
    graph->nodes.push_back({std::move(task)});
    return graph->is_invalid ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
  }
  queue->tasks.push_back(std::move(task));
  if (queue->tasks.size() > kLongestQueue) queue->advance(queue->done + 1);
  return cudaSuccess;
}

}  // namespace teletensor::simulator

extern "C" {

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorIllegalAddress ? "an illegal memory access was encountered"
                                           : "a simulated failure";
}

cudaError_t cudaSetDevice(int gpu) {
  cuCtxSetCurrent(reinterpret_cast<CUcontext>(&machine().contexts.at(gpu)));
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int gpu, int peer) {
  *can = gpu / 2 == peer / 2 ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  require(flags == cudaStreamNonBlocking, "a stream must not wait for the default one");
  *stream = new CUstream_st{std::make_shared<Queue>(Queue{current_gpu()})};
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto held = lock();
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const auto held = lock();
  return status_of(queue_of(stream)->tasks.empty());
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st;
  if ((flags & cudaEventDisableTiming) == 0)
    (*event)->time = std::make_shared<std::chrono::steady_clock::time_point>();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const auto held = lock();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->time)
    enqueue(stream, [time = event->time] { *time = std::chrono::steady_clock::now(); });
  const auto held = lock();
  require(capture_of(stream) == nullptr, "an event of a capture can't be waited for");
  event->queue = queue_of(stream);
  event->count = event->queue->end();
  require(event->gpu == event->queue->gpu, "an event is recorded on its own GPU");
  return machine().sticky;
}

// The first query finds the work not yet started.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto held = lock();
  const bool runs = std::exchange(event->was_asked, true) || event->queue->done >= event->count;
  return status_of(runs && event->queue->advance(event->count));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  for (;; std::this_thread::yield()) {
    if (const cudaError_t status = cudaEventQuery(event); status != cudaErrorNotReady)
      return status;
  }
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto held = lock();
  if (!start->time || !end->time || start->gpu != end->gpu) return cudaErrorInvalidResourceHandle;
  if (start->queue->done < start->count || end->queue->done < end->count) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return machine().sticky;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return enqueue_task(
      stream, [queue = event->queue, count = event->count] { return queue->advance(count); });
}

cudaError_t cudaHostAlloc(void** data, std::size_t size_bytes, unsigned /*flags*/) {
  return allocate(data, kPinned, size_bytes);
}

cudaError_t cudaMalloc(void** data, std::size_t size_bytes) {
  return allocate(data, current_gpu(), size_bytes);
}

cudaError_t cudaFree(void* data) {
  const auto held = lock();
  retire(data)();
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }

cudaError_t cudaMemGetInfo(std::size_t* free_bytes, std::size_t* total_bytes) {
  const auto held = lock();
  *total_bytes = kMemoryBytes;
  *free_bytes = kMemoryBytes - machine().used_bytes.at(current_gpu());
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  *pool = new CUmemPoolHandle_st{properties->location.id};
  return cudaSuccess;
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) {
  delete pool;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  const auto held = lock();
  if (attribute != cudaMemPoolAttrReservedMemHigh) return cudaSuccess;
  require(*static_cast<std::uint64_t*>(value) == 0, "a pool's peak can only be set to zero");
  pool->peak_reserved_bytes = 0;
  return cudaSuccess;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  const auto held = lock();
  *static_cast<std::uint64_t*>(value) = attribute == cudaMemPoolAttrReservedMemHigh
                                            ? pool->peak_reserved_bytes
                                            : pool->reserved_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, std::size_t) {
  const auto held = lock();
  pool->reserved_bytes = pool->used_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const cudaMemAccessDesc* access, std::size_t) {
  require(pool->gpu / 2 == access->location.id / 2, "only connected GPUs may have access");
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** data, std::size_t size_bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  note_blocking_call();
  const auto held = lock();
  require(capture_of(stream) == nullptr, "a graph must not own memory");
  if (const cudaError_t status = allocate(data, pool->gpu, size_bytes)) return status;
  machine().pools[*data] = pool;
  pool->used_bytes += size_bytes;
  pool->reserved_bytes = std::max(pool->reserved_bytes, pool->used_bytes);
  pool->peak_reserved_bytes = std::max(pool->peak_reserved_bytes, pool->reserved_bytes);
  return enqueue(stream, [start = *data, size_bytes] { std::memset(start, 0xff, size_bytes); });
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  const auto held = lock();
  require(capture_of(stream) == nullptr, "a graph must not free memory");
  machine().pools.extract(data).mapped()->used_bytes -=
      machine().allocations.at(static_cast<char*>(data)).size_bytes;
  return enqueue(stream, retire(data));
}

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t size_bytes, cudaStream_t stream) {
  require_on_gpu(data, size_bytes);
  return enqueue(stream, [=] { std::memset(data, value, size_bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t size_bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  require_in(kind == cudaMemcpyDeviceToHost ? kPinned : current_gpu(), to, size_bytes);
  require_in(kind == cudaMemcpyHostToDevice ? kPinned : current_gpu(), from, size_bytes);
  const std::string_view bytes(static_cast<const char*>(from), size_bytes);
  require(std::size_t(std::abs(static_cast<char*>(to) - bytes.data())) >= size_bytes,
          "the ends of a copy must not overlap");
  const auto held = lock();
  const cudaError_t status = enqueue(stream, [=] {
    std::memcpy(to, from, size_bytes);
    if (bytes.starts_with(kRuinousBytes)) machine().sticky = cudaErrorIllegalAddress;
  });
  if (CUgraph_st* const graph = capture_of(stream); graph != nullptr && status == cudaSuccess) {
    CUgraphNode_st& node = graph->nodes.back();
    node.type = cudaGraphNodeTypeMemcpy;
    node.copy.srcPtr.ptr = const_cast<void*>(from);  // NOLINT(*-const-cast)
    node.copy.dstPtr.ptr = to;
  }
  return status;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  const auto held = lock();
  const auto after = machine().allocations.upper_bound(static_cast<const char*>(data));
  require(after != machine().allocations.begin(), "an address must be allocated");
  attributes->type =
      std::prev(after)->second.gpu == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const auto held = lock();
  require(stream != cudaStreamLegacy && !stream->capture, "a stream has one capture at a time");
  require(mode == cudaStreamCaptureModeRelaxed, "other calls must be allowed during a capture");
  stream->capture = std::make_unique<CUgraph_st>();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto held = lock();
  require(capture_of(stream) != nullptr, "a capture must have begun");
  std::unique_ptr<CUgraph_st> captured = std::move(stream->capture);
  *graph = captured->is_invalid ? nullptr : captured.release();
  return *graph != nullptr ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, std::size_t* count) {
  for (std::size_t i = 0; nodes != nullptr && i < *count; ++i) nodes[i] = &graph->nodes.at(i);
  *count = graph->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, cudaGraphNodeType* type) {
  *type = node->type;
  return cudaSuccess;
}

cudaError_t cudaGraphMemcpyNodeGetParams(cudaGraphNode_t node, cudaMemcpy3DParms* copy) {
  *copy = node->copy;
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  require(executable->graph->gpu == current_gpu(), "a graph runs on the GPU of its capture");
  log_launch(*executable->graph);
  return enqueue(stream, [graph = executable->graph] {
    for (const CUgraphNode_st& node : graph->nodes) require(node.task(), "a graph never waits");
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_gpu, const void* from, int from_gpu,
                                std::size_t size_bytes, cudaStream_t stream) {
  require_in(to_gpu, to, size_bytes);
  require_in(from_gpu, from, size_bytes);
  return enqueue(stream, [=] { std::memcpy(to, from, size_bytes); });
}
}
// NOLINTEND(readability-*)
