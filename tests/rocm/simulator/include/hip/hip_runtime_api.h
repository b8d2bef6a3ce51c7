// These are the parts of HIP that we use, so that the simulator needs no ROCm. `./dev test rocm`
// compiles the same code against the real header. The constants here have other values.
#pragma once

#include <cstddef>

enum [[nodiscard]] hipError_t {
  hipSuccess,
  hipErrorAssert,
  hipErrorECCNotCorrectable,
  hipErrorIllegalAddress,
  hipErrorInvalidDevice,
  hipErrorInvalidResourceHandle,
  hipErrorLaunchFailure,
  hipErrorLaunchTimeOut,
  hipErrorMemoryAllocation,
  hipErrorNoDevice,
  hipErrorNotReady,
  hipErrorStreamCaptureInvalidated
};
enum hipGraphNodeType {
  hipGraphNodeTypeKernel,
  hipGraphNodeTypeMemcpy,
  hipGraphNodeTypeMemset,
  hipGraphNodeTypeEmpty
};
enum hipMemcpyKind { hipMemcpyHostToDevice, hipMemcpyDeviceToHost, hipMemcpyDeviceToDevice };
enum hipMemoryType { hipMemoryTypeHost, hipMemoryTypeDevice };
enum hipStreamCaptureMode { hipStreamCaptureModeRelaxed };

#define hipEventDefault 0
#define hipEventDisableTiming 1
#define hipHostMallocDefault 0
#define hipStreamNonBlocking 1

using hipEvent_t = struct ihipEvent_t*;
using hipGraph_t = struct ihipGraph*;
using hipGraphExec_t = struct hipGraphExec*;
using hipGraphNode_t = struct hipGraphNode*;
using hipStream_t = struct ihipStream_t*;

struct hipPointerAttribute_t {
  hipMemoryType type;
};

struct hipMemcpy3DParms {
  struct {
    void* ptr;
  } srcPtr, dstPtr;
};

struct hipDeviceProp_t {
  char name[256], gcnArchName[256];
  size_t totalGlobalMem, sharedMemPerBlock;
  int major, minor, warpSize, multiProcessorCount, maxThreadsPerBlock, maxThreadsPerMultiProcessor;
  int l2CacheSize, clockRate, integrated, pciDomainID, pciBusID, pciDeviceID;
};

extern "C" {
const char* hipGetErrorString(hipError_t);
hipError_t hipDeviceGetPCIBusId(char*, int, int);
hipError_t hipDeviceGetStreamPriorityRange(int*, int*);
hipError_t hipEventCreateWithFlags(hipEvent_t*, unsigned);
hipError_t hipEventDestroy(hipEvent_t);
hipError_t hipEventElapsedTime(float*, hipEvent_t, hipEvent_t);
hipError_t hipEventQuery(hipEvent_t);
hipError_t hipEventRecord(hipEvent_t, hipStream_t);
hipError_t hipEventSynchronize(hipEvent_t);
hipError_t hipFree(void*);
hipError_t hipGetDevice(int*);
hipError_t hipGetDeviceCount(int*);
hipError_t hipGetDeviceProperties(hipDeviceProp_t*, int);
hipError_t hipGetLastError();
hipError_t hipGraphDestroy(hipGraph_t);
hipError_t hipGraphExecDestroy(hipGraphExec_t);
hipError_t hipGraphGetNodes(hipGraph_t, hipGraphNode_t*, size_t*);
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t*, hipGraph_t, unsigned long long);
hipError_t hipGraphLaunch(hipGraphExec_t, hipStream_t);
hipError_t hipGraphMemcpyNodeGetParams(hipGraphNode_t, hipMemcpy3DParms*);
hipError_t hipGraphNodeGetType(hipGraphNode_t, hipGraphNodeType*);
hipError_t hipHostFree(void*);
hipError_t hipHostMalloc(void**, size_t, unsigned);
hipError_t hipMalloc(void**, size_t);
hipError_t hipMemGetInfo(size_t*, size_t*);
hipError_t hipMemcpyAsync(void*, const void*, size_t, hipMemcpyKind, hipStream_t);
hipError_t hipMemcpyPeerAsync(void*, int, const void*, int, size_t, hipStream_t);
hipError_t hipMemsetAsync(void*, int, size_t, hipStream_t);
hipError_t hipPointerGetAttributes(hipPointerAttribute_t*, const void*);
hipError_t hipRuntimeGetVersion(int*);
hipError_t hipSetDevice(int);
hipError_t hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode);
hipError_t hipStreamCreateWithPriority(hipStream_t*, unsigned, int);
hipError_t hipStreamDestroy(hipStream_t);
hipError_t hipStreamEndCapture(hipStream_t, hipGraph_t*);
hipError_t hipStreamQuery(hipStream_t);
hipError_t hipStreamWaitEvent(hipStream_t, hipEvent_t, unsigned);
}
