// The functions of programmatic dependent launch, which nvcc declares without an include.
#pragma once
namespace __jk {
__device__ inline void __await_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ inline void __release_grid() { asm volatile("griddepcontrol.launch_dependents;"); }
}  // namespace __jk
// As templates, these give way to CUDA's own where a header has declared them.
template <int = 0> __device__ void cudaGridDependencySynchronize() { __jk::__await_grid(); }
template <int = 0> __device__ void cudaTriggerProgrammaticLaunchCompletion() {
  __jk::__release_grid();
}
