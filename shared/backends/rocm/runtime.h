// This is AMD's runtime, HIP, under CUDA's names, and the names that messages give its parts.
#pragma once

#include <hip/hip_runtime_api.h>

namespace teletensor::gpu {

inline constexpr const char* kKind = "rocm";
inline constexpr const char* kRuntimeName = "HIP";
inline constexpr const char* kFftName = "hipFFT";
inline constexpr const char* kNcclName = "RCCL";

#define TT_SAME_TYPE(name) using cuda##name = hip##name
#define TT_SAME(name) inline constexpr auto cuda##name = hip##name

TT_SAME_TYPE(Error_t);
TT_SAME_TYPE(Event_t);
TT_SAME_TYPE(Graph_t);
TT_SAME_TYPE(GraphExec_t);
TT_SAME_TYPE(GraphNode_t);
TT_SAME_TYPE(GraphNodeType);
TT_SAME_TYPE(Memcpy3DParms);
TT_SAME_TYPE(MemcpyKind);
TT_SAME_TYPE(Stream_t);
TT_SAME(DeviceGetStreamPriorityRange);
TT_SAME(ErrorAssert);
TT_SAME(ErrorMemoryAllocation);
TT_SAME(ErrorNotReady);
TT_SAME(EventCreateWithFlags);
TT_SAME(EventDefault);
TT_SAME(EventDestroy);
TT_SAME(EventDisableTiming);
TT_SAME(EventElapsedTime);
TT_SAME(EventQuery);
TT_SAME(EventRecord);
TT_SAME(EventSynchronize);
TT_SAME(Free);
TT_SAME(GetErrorString);
TT_SAME(GetLastError);
TT_SAME(GraphDestroy);
TT_SAME(GraphExecDestroy);
TT_SAME(GraphGetNodes);
TT_SAME(GraphInstantiateWithFlags);
TT_SAME(GraphLaunch);
TT_SAME(GraphMemcpyNodeGetParams);
TT_SAME(GraphNodeGetType);
TT_SAME(GraphNodeTypeEmpty);
TT_SAME(GraphNodeTypeKernel);
TT_SAME(GraphNodeTypeMemcpy);
TT_SAME(GraphNodeTypeMemset);
TT_SAME(MemGetInfo);
TT_SAME(MemcpyAsync);
TT_SAME(MemcpyDeviceToDevice);
TT_SAME(MemcpyDeviceToHost);
TT_SAME(MemcpyHostToDevice);
TT_SAME(MemcpyPeerAsync);
TT_SAME(MemoryTypeDevice);
TT_SAME(MemsetAsync);
TT_SAME(PointerGetAttributes);
TT_SAME(SetDevice);
TT_SAME(StreamBeginCapture);
TT_SAME(StreamCaptureModeRelaxed);
TT_SAME(StreamCreateWithPriority);
TT_SAME(StreamDestroy);
TT_SAME(StreamEndCapture);
TT_SAME(StreamNonBlocking);
TT_SAME(StreamQuery);
TT_SAME(StreamWaitEvent);
TT_SAME(Success);

using cudaPointerAttributes = hipPointerAttribute_t;
inline constexpr auto cudaFreeHost = hipHostFree;
inline constexpr auto cudaHostAllocDefault = hipHostMallocDefault;
// These have templates of the same names.
inline constexpr hipError_t (*cudaMalloc)(void**, size_t) = hipMalloc;
inline constexpr hipError_t (*cudaHostAlloc)(void**, size_t, unsigned) = hipHostMalloc;

}  // namespace teletensor::gpu
