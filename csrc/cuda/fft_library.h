// cuFFT, opened on first use. Its few types and functions are declared here, so that building
// needs none of its files.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <stdexcept>

namespace jaxkern::cuda {

// The values of cufftType.
enum FftType { kR2C = 0x2a, kC2R = 0x2c, kC2C = 0x29, kD2Z = 0x6a, kZ2D = 0x6c, kZ2Z = 0x69 };

// A plan is an int, and every function returns a cufftResult, which is 0 for success.
struct CufftApi {
  int (*GetVersion)(int* version);
  int (*Create)(int* plan);
  int (*Destroy)(int plan);
  int (*SetAutoAllocation)(int plan, int allocate);
  int (*XtSetJITCallback)(int plan, const char* name, const void* ir, size_t size, int type,
                          void** caller_info);  // null before CUDA 12.6
  int (*MakePlanMany64)(int plan, int rank, long long* n, long long* inembed, long long istride,
                        long long idist, long long* onembed, long long ostride, long long odist,
                        int type, long long batch, size_t* work_size);
  int (*SetStream)(int plan, CUstream stream);
  int (*SetWorkArea)(int plan, void* area);
  int (*XtExec)(int plan, void* input, void* output, int direction);
};

// Brings cuFFT into the process, or throws. It is called only if JAX has not done so already.
inline void (*load_cufft)() = nullptr;

const CufftApi& Cufft();

struct CufftError : std::runtime_error {
  CufftError(int status, const char* doing);
  int status;
};

inline void CheckCufft(int status, const char* doing) {
  if (status != 0) [[unlikely]] {
    throw CufftError(status, doing);
  }
}

}  // namespace jaxkern::cuda
