// What CUDA and HIP have in common: streams, events, memory and graphs.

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

#include "tests/gpu/simulator/machine.h"

namespace teletensor::simulator {
namespace {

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
  std::array<std::size_t, 64> used_bytes{};
  std::map<int, std::shared_ptr<Queue>> default_streams;
  std::map<const char*, Allocation> allocations;
  Status sticky = VENDOR(Success);
};

Machine& machine() {
  static Machine& own = *new Machine;
  return own;
}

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

}  // namespace

std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(machine().mutex); }

Status allocate(void** data, int gpu, std::size_t size_bytes) {
  const auto held = lock();
  if (machine().sticky != VENDOR(Success)) return machine().sticky;
  if (gpu != kPinned) {
    if (size_bytes > kMemoryBytes - machine().used_bytes.at(gpu))
      return VENDOR(ErrorMemoryAllocation);
    machine().used_bytes.at(gpu) += size_bytes;
  }
  void* block = nullptr;
  require(posix_memalign(&block, kGuardBytes, size_bytes + (2 * kGuardBytes)) == 0, "memory");
  char* const start = static_cast<char*>(block) + kGuardBytes;
  std::memset(block, kGuard, kGuardBytes);
  std::memset(start + size_bytes, kGuard, kGuardBytes);
  machine().allocations[start] = {gpu, size_bytes};
  *data = start;
  return VENDOR(Success);
}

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

}  // namespace teletensor::simulator

using namespace teletensor::simulator;

// NOLINTBEGIN(readability-*): the names are the vendors'
#ifdef TELETENSOR_HIP
#define CUgraphNode_st hipGraphNode
#define CUgraph_st ihipGraph
#define CUgraphExec_st hipGraphExec
#define CUstream_st ihipStream_t
#define CUevent_st ihipEvent_t
#define cudaPointerAttributes hipPointerAttribute_t
#endif

struct CUgraphNode_st {
  std::function<bool()> task;
  VENDOR(GraphNodeType) type = VENDOR(GraphNodeTypeKernel);
  VENDOR(Memcpy3DParms) copy {};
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

namespace teletensor::simulator {
namespace {

std::shared_ptr<Queue> queue_of(Stream stream) {
  if (!is_default(stream)) {
    require(stream->queue->gpu == current_gpu(), "a stream's GPU must be current");
    return stream->queue;
  }
  std::shared_ptr<Queue>& own = machine().default_streams[current_gpu()];
  if (!own) own = std::make_shared<Queue>(Queue{current_gpu()});
  return own;
}

// Null unless the stream is being captured.
CUgraph_st* capture_of(Stream stream) {
  return is_default(stream) ? nullptr : stream->capture.get();
}

// A line for each launch, with its count of nodes, goes to the file $SIMULATED_GRAPH_LOG.
void log_launch(const CUgraph_st& graph) {
  if (const char* const path = std::getenv("SIMULATED_GRAPH_LOG"))
    std::ofstream(path, std::ios::app) << graph.nodes.size() << '\n';
}

Status status_of(bool complete) {
  return machine().sticky != VENDOR(Success) ? machine().sticky
         : complete                          ? VENDOR(Success)
                                             : VENDOR(ErrorNotReady);
}

}  // namespace

void require(bool condition, std::string_view rule) {
  if (condition) return;
  std::cerr << "the simulated GPU's rule is broken: " << rule << '\n';
  std::abort();
}

void require_on_gpu(const void* data, std::size_t size_bytes) {
  require_in(current_gpu(), data, size_bytes);
}

bool is_captured(Stream stream) {
  const auto held = lock();
  return capture_of(stream) != nullptr;
}

bool invalidate_capture(Stream stream) {
  const auto held = lock();
  CUgraph_st* const graph = capture_of(stream);
  return graph != nullptr && (graph->is_invalid = true);
}

Status enqueue_task(Stream stream, std::function<bool()> task) {
  const auto held = lock();
  if (machine().sticky != VENDOR(Success)) return machine().sticky;
  const std::shared_ptr<Queue> queue = queue_of(stream);
  if (CUgraph_st* const graph = capture_of(stream)) {
    graph->nodes.push_back({std::move(task)});
    return graph->is_invalid ? VENDOR(ErrorStreamCaptureInvalidated) : VENDOR(Success);
  }
  queue->tasks.push_back(std::move(task));
  if (queue->tasks.size() > kLongestQueue) queue->advance(queue->done + 1);
  return VENDOR(Success);
}

}  // namespace teletensor::simulator

extern "C" {

Status VENDOR(GetLastError)() { return VENDOR(Success); }

const char* VENDOR(GetErrorString)(Status status) {
  return status == VENDOR(ErrorIllegalAddress) ? "an illegal memory access was encountered"
                                               : "a simulated failure";
}

Status VENDOR(StreamCreateWithPriority)(Stream* stream, unsigned flags, int priority) {
  require(priority <= 0, "no stream of ours should go after those of other programs");
  require(flags == VENDOR(StreamNonBlocking), "a stream must not wait for the default one");
  *stream = new CUstream_st{std::make_shared<Queue>(Queue{current_gpu()})};
  return VENDOR(Success);
}

Status VENDOR(StreamDestroy)(Stream stream) {
  const auto held = lock();
  delete stream;
  return VENDOR(Success);
}

Status VENDOR(StreamQuery)(Stream stream) {
  const auto held = lock();
  return status_of(queue_of(stream)->tasks.empty());
}

Status VENDOR(EventCreateWithFlags)(VENDOR(Event_t) * event, unsigned flags) {
  *event = new CUevent_st;
  if ((flags & VENDOR(EventDisableTiming)) == 0)
    (*event)->time = std::make_shared<std::chrono::steady_clock::time_point>();
  return VENDOR(Success);
}

Status VENDOR(EventDestroy)(VENDOR(Event_t) event) {
  const auto held = lock();
  delete event;
  return VENDOR(Success);
}

Status VENDOR(EventRecord)(VENDOR(Event_t) event, Stream stream) {
  if (event->time)
    std::ignore =
        enqueue(stream, [time = event->time] { *time = std::chrono::steady_clock::now(); });
  const auto held = lock();
  require(capture_of(stream) == nullptr, "an event of a capture can't be waited for");
  event->queue = queue_of(stream);
  event->count = event->queue->end();
  require(event->gpu == event->queue->gpu, "an event is recorded on its own GPU");
  return machine().sticky;
}

// The first query finds the work not yet started.
Status VENDOR(EventQuery)(VENDOR(Event_t) event) {
  const auto held = lock();
  const bool runs = std::exchange(event->was_asked, true) || event->queue->done >= event->count;
  return status_of(runs && event->queue->advance(event->count));
}

Status VENDOR(EventSynchronize)(VENDOR(Event_t) event) {
  for (;; std::this_thread::yield()) {
    if (const Status status = VENDOR(EventQuery)(event); status != VENDOR(ErrorNotReady))
      return status;
  }
}

Status VENDOR(EventElapsedTime)(float* milliseconds, VENDOR(Event_t) start, VENDOR(Event_t) end) {
  const auto held = lock();
  if (!start->time || !end->time || start->gpu != end->gpu)
    return VENDOR(ErrorInvalidResourceHandle);
  if (start->queue->done < start->count || end->queue->done < end->count)
    return VENDOR(ErrorNotReady);
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return machine().sticky;
}

Status VENDOR(StreamWaitEvent)(Stream stream, VENDOR(Event_t) event, unsigned /*flags*/) {
  return enqueue_task(
      stream, [queue = event->queue, count = event->count] { return queue->advance(count); });
}

Status VENDOR(Malloc)(void** data, std::size_t size_bytes) {
  note_blocking_call();
  const Status status = allocate(data, current_gpu(), size_bytes);
  if (status == VENDOR(Success)) std::memset(*data, 0xff, size_bytes);
  return status;
}

Status VENDOR(Free)(void* data) {
  const auto held = lock();
  retire(data)();
  return VENDOR(Success);
}

Status VENDOR(MemGetInfo)(std::size_t* free_bytes, std::size_t* total_bytes) {
  const auto held = lock();
  *total_bytes = kMemoryBytes;
  *free_bytes = kMemoryBytes - machine().used_bytes.at(current_gpu());
  return VENDOR(Success);
}

Status VENDOR(MemsetAsync)(void* data, int value, std::size_t size_bytes, Stream stream) {
  require_on_gpu(data, size_bytes);
  const auto held = lock();
  const Status status = enqueue(stream, [=] { std::memset(data, value, size_bytes); });
  if (CUgraph_st* const graph = capture_of(stream); graph != nullptr && status == VENDOR(Success))
    graph->nodes.back().type = VENDOR(GraphNodeTypeMemset);
  return status;
}

Status VENDOR(MemcpyAsync)(void* to, const void* from, std::size_t size_bytes,
                           VENDOR(MemcpyKind) kind, Stream stream) {
  require_in(kind == VENDOR(MemcpyDeviceToHost) ? kPinned : current_gpu(), to, size_bytes);
  require_in(kind == VENDOR(MemcpyHostToDevice) ? kPinned : current_gpu(), from, size_bytes);
  const std::string_view bytes(static_cast<const char*>(from), size_bytes);
  require(std::size_t(std::abs(static_cast<char*>(to) - bytes.data())) >= size_bytes,
          "the ends of a copy must not overlap");
  const auto held = lock();
  const Status status = enqueue(stream, [=] {
    std::memcpy(to, from, size_bytes);
    if (bytes.starts_with(kRuinousBytes)) machine().sticky = VENDOR(ErrorIllegalAddress);
  });
  if (CUgraph_st* const graph = capture_of(stream); graph != nullptr && status == VENDOR(Success)) {
    CUgraphNode_st& node = graph->nodes.back();
    node.type = VENDOR(GraphNodeTypeMemcpy);
    node.copy.srcPtr.ptr = const_cast<void*>(from);  // NOLINT(*-const-cast)
    node.copy.dstPtr.ptr = to;
  }
  return status;
}

Status VENDOR(PointerGetAttributes)(cudaPointerAttributes* attributes, const void* data) {
  const auto held = lock();
  const auto after = machine().allocations.upper_bound(static_cast<const char*>(data));
  require(after != machine().allocations.begin(), "an address must be allocated");
  attributes->type =
      std::prev(after)->second.gpu == kPinned ? VENDOR(MemoryTypeHost) : VENDOR(MemoryTypeDevice);
  return VENDOR(Success);
}

Status VENDOR(StreamBeginCapture)(Stream stream, VENDOR(StreamCaptureMode) mode) {
  const auto held = lock();
  require(!is_default(stream) && !stream->capture, "a stream has one capture at a time");
  require(mode == VENDOR(StreamCaptureModeRelaxed), "other calls must be allowed during a capture");
  stream->capture = std::make_unique<CUgraph_st>();
  return VENDOR(Success);
}

Status VENDOR(StreamEndCapture)(Stream stream, VENDOR(Graph_t) * graph) {
  const auto held = lock();
  require(capture_of(stream) != nullptr, "a capture must have begun");
  std::unique_ptr<CUgraph_st> captured = std::move(stream->capture);
  *graph = captured->is_invalid ? nullptr : captured.release();
  return *graph != nullptr ? VENDOR(Success) : VENDOR(ErrorStreamCaptureInvalidated);
}

Status VENDOR(GraphGetNodes)(VENDOR(Graph_t) graph, VENDOR(GraphNode_t) * nodes,
                             std::size_t* count) {
  for (std::size_t i = 0; nodes != nullptr && i < *count; ++i) nodes[i] = &graph->nodes.at(i);
  *count = graph->nodes.size();
  return VENDOR(Success);
}

Status VENDOR(GraphNodeGetType)(VENDOR(GraphNode_t) node, VENDOR(GraphNodeType) * type) {
  *type = node->type;
  return VENDOR(Success);
}

Status VENDOR(GraphMemcpyNodeGetParams)(VENDOR(GraphNode_t) node, VENDOR(Memcpy3DParms) * copy) {
  *copy = node->copy;
  return VENDOR(Success);
}

Status VENDOR(GraphDestroy)(VENDOR(Graph_t) graph) {
  delete graph;
  return VENDOR(Success);
}

Status VENDOR(GraphInstantiateWithFlags)(VENDOR(GraphExec_t) * executable, VENDOR(Graph_t) graph,
                                         unsigned long long /*flags*/) {
  for (const CUgraphNode_st& node : graph->nodes) {
    require(node.type == VENDOR(GraphNodeTypeKernel) || has_full_graphs(),
            "this version's graphs can be trusted only with kernels");
  }
  *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  return VENDOR(Success);
}

Status VENDOR(GraphExecDestroy)(VENDOR(GraphExec_t) executable) {
  const auto held = lock();
  require(has_full_graphs() || executable->graph.use_count() == 1,
          "this version's graphs must outlast their launches");
  delete executable;
  return VENDOR(Success);
}

Status VENDOR(GraphLaunch)(VENDOR(GraphExec_t) executable, Stream stream) {
  require(executable->graph->gpu == current_gpu(), "a graph runs on the GPU of its capture");
  log_launch(*executable->graph);
  return enqueue(stream, [graph = executable->graph] {
    for (const CUgraphNode_st& node : graph->nodes) require(node.task(), "a graph never waits");
  });
}

Status VENDOR(MemcpyPeerAsync)(void* to, int to_gpu, const void* from, int from_gpu,
                               std::size_t size_bytes, Stream stream) {
  require_in(to_gpu, to, size_bytes);
  require_in(from_gpu, from, size_bytes);
  return enqueue(stream, [=] { std::memcpy(to, from, size_bytes); });
}
}
// NOLINTEND(readability-*)
