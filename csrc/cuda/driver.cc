// Opens the CUDA driver and explains its errors.
#include "cuda/driver.h"

#include <dlfcn.h>

namespace jaxkern::cuda {
namespace {

DriverApi Open() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) Fail("found no CUDA driver (", dlerror(), "). Install NVIDIA's driver.");
  auto find = [&](const char* name) {
    void* function = dlsym(library, name);
    Check(function, "the CUDA driver lacks ", name, ". Install one for CUDA 12 or later.");
    return function;
  };
  DriverApi api;
  // Two levels of macro, so that cuda.h's versioned names such as cuCtxPushCurrent_v2 apply.
#define JAXKERN_QUOTE(name) #name
#define JAXKERN_FIND(name) \
  api.name = reinterpret_cast<decltype(api.name)>(find(JAXKERN_QUOTE(name)));
  JAXKERN_DRIVER_FUNCTIONS(JAXKERN_FIND)
  return api;
}

const char* Advice(CUresult result) {
  switch (result) {
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
      return " It was compiled for another GPU: set jk.options(arch=...) to this one's.";
    case CUDA_ERROR_INVALID_IMAGE:
      return " The image is damaged, or needs a newer driver.";
    case CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES:
      return " The block needs more registers than the GPU has: use fewer threads.";
    case CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
      return " All blocks must be resident at once: use a smaller grid.";
    case CUDA_ERROR_INVALID_CLUSTER_SIZE:
      return " The cluster must be given if the kernel needs one, stay within the third argument of"
             " its __launch_bounds__, and fit this GPU: try a smaller one.";
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_LAUNCH_FAILED:
      return " A kernel has faulted, perhaps an earlier one, and this process can no longer use the"
             " GPU. To find it, run again with JAXKERN_CHECKED=1 or jk.options(checked=True).";
    default:
      return "";
  }
}

}  // namespace

const DriverApi& Driver() {
  static const DriverApi api = Open();
  return api;
}

std::string Explain(CUresult result) {
  const char *name = nullptr, *text = nullptr;
  Driver().cuGetErrorName(result, &name);
  Driver().cuGetErrorString(result, &text);
  if (!name || !text) return Concat("driver error ", result, ".");
  return Concat(name, ": ", text, ".", Advice(result));
}

ContextScope::ContextScope(CUstream stream) {
  CUcontext context;
  CheckDriver(Driver().cuStreamGetCtx(stream, &context), "finding the stream's context");
  CheckDriver(Driver().cuCtxPushCurrent(context), "entering the stream's context");
}

ContextScope::~ContextScope() {
  CUcontext context;
  Driver().cuCtxPopCurrent(&context);
}

}  // namespace jaxkern::cuda
