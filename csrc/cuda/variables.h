// A loaded image's variables. The driver keeps them from one launch to the next, but a launch is
// pure, so those that a kernel writes are put back before each.
#pragma once

#include <vector>

#include "cuda/driver.h"
#include "plan.h"

namespace jaxkern::cuda {

// The address in the current context of a variable that has so many bytes.
CUdeviceptr FindVariable(const Plan& plan, CUlibrary library, const std::string& name,
                         size_t bytes);

// What the variables that a plan resets hold before its first launch. The values are copied from
// the device and not from the cubin, since the loader fills in those that are addresses.
class InitialValues {
 public:
  InitialValues() = default;
  InitialValues(const InitialValues&) = delete;
  ~InitialValues();

  // The context of `stream` must be current. This waits for the stream.
  void Save(const Plan& plan, std::string_view cubin, CUlibrary library, CUstream stream);
  // This only queues work.
  void Restore(const Plan& plan, CUstream stream) const;

 private:
  struct Value {
    CUdeviceptr variable, copy;  // no copy of zeros
    size_t bytes;
  };

  CUcontext context_ = nullptr;
  std::vector<Value> values_;
};

}  // namespace jaxkern::cuda
