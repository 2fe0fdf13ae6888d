// The CUDA driver, opened on first use so that the module loads on machines without one.
#pragma once

#include <cuda.h>

#include "error.h"

namespace jaxkern::cuda {

#define JAXKERN_DRIVER_FUNCTIONS(X) \
  X(cuCtxGetCurrent)                \
  X(cuCtxGetLimit)                  \
  X(cuCtxPopCurrent)                \
  X(cuCtxPushCurrent)               \
  X(cuCtxSetLimit)                  \
  X(cuFuncGetAttribute)             \
  X(cuFuncSetAttribute)             \
  X(cuGetErrorName)                 \
  X(cuGetErrorString)               \
  X(cuGraphDestroy)                 \
  X(cuGraphGetNodes)                \
  X(cuKernelGetFunction)            \
  X(cuLaunchKernelEx)               \
  X(cuLibraryGetGlobal)             \
  X(cuLibraryGetKernel)             \
  X(cuLibraryGetManaged)            \
  X(cuLibraryLoadData)              \
  X(cuLibraryUnload)                \
  X(cuMemAlloc)                     \
  X(cuMemFree)                      \
  X(cuMemcpyDtoDAsync)              \
  X(cuMemcpyDtoHAsync)              \
  X(cuMemsetD8Async)                \
  X(cuStreamBeginCapture)           \
  X(cuStreamCreate)                 \
  X(cuStreamDestroy)                \
  X(cuStreamEndCapture)             \
  X(cuStreamGetCtx)                 \
  X(cuStreamSynchronize)            \
  X(cuTensorMapEncodeTiled)         \
  X(cuThreadExchangeStreamCaptureMode)

struct DriverApi {
#define JAXKERN_DECLARE(name) decltype(&::name) name;
  JAXKERN_DRIVER_FUNCTIONS(JAXKERN_DECLARE)
#undef JAXKERN_DECLARE
};

// Throws if there is no driver, or one older than CUDA 12.
const DriverApi& Driver();

std::string Explain(CUresult result);

// Throws unless `result` is success. `doing` says what failed.
template <class... Parts>
void CheckDriver(CUresult result, const Parts&... doing) {
  if (result != CUDA_SUCCESS) [[unlikely]] {
    Fail(doing..., " failed with ", Explain(result));
  }
}

// Makes the context of a stream current, for a scope.
class ContextScope {
 public:
  explicit ContextScope(CUstream stream);
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();
};

// Lets this thread allocate and free while it, or another, captures a graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { Driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { Driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace jaxkern::cuda
