// A kernel loaded into the driver, with what each device needs in order to launch it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/driver.h"
#include "plan.h"

namespace jaxkern::cuda {

class LoadedKernel {
 public:
  struct OnDevice {
    CUfunction function;
    std::vector<CUdeviceptr> symbols;  // one for each of the plan's
    std::mutex variables;              // held from filling the symbols until the launch is queued
  };

  // Call sites share a loaded kernel, unless their attributes differ or variables are written:
  // both belong to the loaded image, and XLA may run independent calls at once.
  static std::shared_ptr<LoadedKernel> For(const Plan& plan, std::string_view image);

  LoadedKernel(const Plan& plan, std::shared_ptr<const std::string> image);
  LoadedKernel(const LoadedKernel&) = delete;
  ~LoadedKernel();

  // Resolves the kernel on the device of `stream`, the first time.
  OnDevice& On(int device, CUstream stream, const Plan& plan);

 private:
  CUfunction OwnFunction(const Plan& plan) const;
  CUfunction ForeignFunction(const Plan& plan) const;

  std::shared_ptr<const std::string> image_;  // the driver loads lazily from it
  CUlibrary library_ = nullptr;
  std::mutex mutex_;
  std::map<int, std::unique_ptr<OnDevice>> devices_;
};

}  // namespace jaxkern::cuda
