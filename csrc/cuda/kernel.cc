// Loads images, and resolves their kernels and variables on each device.
#include "cuda/kernel.h"

#include <cstring>

#include "images.h"
#include "weak_cache.h"

namespace jaxkern::cuda {
namespace {

void SetAttribute(const Plan& plan, CUfunction function, int attribute, int value) {
  CheckDriver(Driver().cuFuncSetAttribute(function, CUfunction_attribute(attribute), value),
              "setting function attribute ", attribute, " of ", plan.name, " to ", value);
}

}  // namespace

std::shared_ptr<LoadedKernel> LoadedKernel::For(const Plan& plan, std::string_view image) {
  auto load = [&] {
    return std::make_shared<LoadedKernel>(plan, FindImage(plan.image_key, image));
  };
  bool foreign = plan.symbol.empty();  // Its address may come to hold another function.
  if (foreign || plan.writes_variables || !plan.symbols.empty()) return load();
  static auto& kernels = *new WeakCache<LoadedKernel>;
  std::string key = Concat(plan.image_key, " ", plan.symbol);
  for (auto [attribute, value] : plan.attributes) key += Concat(" ", attribute, "=", value);
  return kernels.Get(key, load);
}

LoadedKernel::LoadedKernel(const Plan& plan, std::shared_ptr<const std::string> image)
    : image_(std::move(image)) {
  if (plan.symbol.empty()) return;
  CheckDriver(Driver().cuLibraryLoadData(&library_, image_->data(), nullptr, nullptr, 0, nullptr,
                                         nullptr, 0),
              "loading ", plan.name);
}

LoadedKernel::~LoadedKernel() {
  if (library_) Driver().cuLibraryUnload(library_);  // Fails harmlessly at exit, or after a fault.
}

LoadedKernel::OnDevice& LoadedKernel::On(int device, CUstream stream, const Plan& plan) {
  std::lock_guard lock(mutex_);
  if (auto found = devices_.find(device); found != devices_.end()) return *found->second;
  ContextScope context(stream);
  auto resolved = std::make_unique<OnDevice>();
  resolved->function = library_ ? OwnFunction(plan) : ForeignFunction(plan);
  for (const Symbol& symbol : plan.symbols) {
    size_t bytes;
    CheckDriver(Driver().cuLibraryGetGlobal(&resolved->symbols.emplace_back(), &bytes, library_,
                                            symbol.name.c_str()),
                "finding the variable ", symbol.name, " of ", plan.name);
    CheckIntact(bytes == size_t(plan.buffers[symbol.buffer].bytes));
  }
  return *(devices_[device] = std::move(resolved));
}

CUfunction LoadedKernel::OwnFunction(const Plan& plan) const {
  CUkernel kernel;
  CUfunction function;
  CheckDriver(Driver().cuLibraryGetKernel(&kernel, library_, plan.symbol.c_str()), "loading ",
              plan.name);
  CheckDriver(Driver().cuKernelGetFunction(&function, kernel), "loading ", plan.name);
  for (auto [attribute, value] : plan.attributes) SetAttribute(plan, function, attribute, value);
  return function;
}

// The function belongs to someone else, so its limit on shared memory is only ever raised.
CUfunction LoadedKernel::ForeignFunction(const Plan& plan) const {
  CUfunction function;
  CheckIntact(image_->size() >= sizeof function);
  std::memcpy(&function, image_->data(), sizeof function);
  constexpr auto kLimit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  int limit;
  CheckDriver(Driver().cuFuncGetAttribute(&limit, kLimit, function), "inspecting ", plan.name);
  if (limit < int(plan.shared)) SetAttribute(plan, function, kLimit, plan.shared);
  return function;
}

}  // namespace jaxkern::cuda
