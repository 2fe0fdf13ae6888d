// A kernel loaded into the driver, with what each device needs in order to launch it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "cuda/driver.h"
#include "cuda/variables.h"
#include "plan.h"

namespace jaxkern::cuda {

class LoadedKernel {
 public:
  using Library = std::shared_ptr<std::remove_pointer_t<CUlibrary>>;

  struct OnDevice {
    Library library;  // null for a function that another has loaded
    CUfunction function;
    std::vector<CUdeviceptr> symbols;  // one for each of the plan's
    std::optional<InitialValues> initial;
    std::mutex variables;  // held from setting the variables until the launch is queued
  };

  // Call sites share a loaded kernel, unless their attributes differ or variables are written:
  // both belong to the loaded image, and XLA may run independent calls at once.
  static std::shared_ptr<LoadedKernel> For(const Plan& plan, std::string_view image);

  LoadedKernel(const Plan& plan, std::shared_ptr<const std::string> image);
  LoadedKernel(const LoadedKernel&) = delete;
  ~LoadedKernel();

  bool IsCubin() const { return library_ && image_->starts_with("\177ELF"); }
  // A copy of the image for XLA to load, which lives as long as this does. XLA knows a loaded image
  // by its address, and may forget it only later, so that address is never used again.
  std::string_view Lent();

  // Resolves the kernel on the device of `stream`, the first time.
  OnDevice& On(int device, CUstream stream, const Plan& plan);

 private:
  Library Load(const Plan& plan) const;
  CUfunction ForeignFunction(const Plan& plan) const;

  std::shared_ptr<const std::string> image_;  // the driver loads lazily from it
  Library library_;
  char* lent_ = nullptr;
  std::mutex mutex_;
  std::map<int, std::unique_ptr<OnDevice>> devices_;
};

}  // namespace jaxkern::cuda
