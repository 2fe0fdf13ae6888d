// Opens cuFFT and explains its errors.
#include "cuda/fft_library.h"

#include <dlfcn.h>

#include <atomic>

#include "error.h"

namespace jaxkern::cuda {
namespace {

void* Loaded() {
  void* library = dlopen("libcufft.so.12", RTLD_NOW | RTLD_NOLOAD);
  return library ? library : dlopen("libcufft.so.11", RTLD_NOW | RTLD_NOLOAD);
}

CufftApi Open(void* library) {
  Check(library, "found no cuFFT. Install it with jaxkern's extra `cuda13` or `cuda12`.");
  CufftApi api;
  auto find = [&]<class F>(F*& function, const char* name) {
    return (function = reinterpret_cast<F*>(dlsym(library, name))) != nullptr;
  };
#define JAXKERN_FIND(name) Check(find(api.name, "cufft" #name), "this cuFFT lacks cufft" #name ".")
  JAXKERN_FIND(GetVersion);
  JAXKERN_FIND(Create);
  JAXKERN_FIND(Destroy);
  JAXKERN_FIND(SetAutoAllocation);
  JAXKERN_FIND(MakePlanMany64);
  JAXKERN_FIND(SetStream);
  JAXKERN_FIND(SetWorkArea);
  JAXKERN_FIND(XtExec);
  int version = 0;
  api.GetVersion(&version);
  find(api.XtSetJITCallback,
       version >= 12000 ? "cufftXtSetJITCallback" : "__cufftXtSetJITCallback_12_7");
  return api;
}

const char* Meaning(int status) {
  switch (status) {
    case 0x2:
      return "The GPU is out of memory. Lower XLA_PYTHON_CLIENT_MEM_FRACTION to leave cuFFT some.";
    case 0x6:
      return "Its kernel did not start. An earlier kernel or callback may have faulted.";
    case 0x8:
    case 0xE:
    case 0x10:
      return "It does not support this transform. Trace the function on this machine, where "
             "jaxkern then runs the callbacks unfused.";
    case 0x5:
    case 0x11:
    case 0x12:
    case 0x13:
      return "It could not link the callbacks. Its nvJitLink must be no older than the NVRTC that "
             "compiled them: upgrade nvidia-nvjitlink.";
    default:
      return "It refused the call.";
  }
}

}  // namespace

const CufftApi& Cufft() {
  // Outside the initialiser's lock, since loading takes the GIL.
  static std::atomic<bool> opened = false;
  if (!opened && !Loaded() && load_cufft) load_cufft();
  static const CufftApi api = Open(Loaded());
  opened = true;
  return api;
}

CufftError::CufftError(int status, const char* doing)
    : std::runtime_error(
          Concat("cuFFT failed while ", doing, " (cufftResult ", status, "). ", Meaning(status))),
      status(status) {}

}  // namespace jaxkern::cuda
