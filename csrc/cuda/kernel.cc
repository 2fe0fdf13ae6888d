// Loads images, and resolves their kernels and variables on each device.
#include "cuda/kernel.h"

#include <sys/mman.h>

#include <cstring>

#include "images.h"
#include "weak_cache.h"

namespace jaxkern::cuda {
namespace {

void SetAttribute(const Plan& plan, CUfunction function, int attribute, int value) {
  CheckDriver(Driver().cuFuncSetAttribute(function, CUfunction_attribute(attribute), value),
              "setting function attribute ", attribute, " of ", plan.name, " to ", value);
}

CUfunction OwnFunction(const Plan& plan, CUlibrary library) {
  CUkernel kernel;
  CUfunction function;
  CheckDriver(Driver().cuLibraryGetKernel(&kernel, library, plan.symbol.c_str()), "loading ",
              plan.name);
  CheckDriver(Driver().cuKernelGetFunction(&function, kernel), "loading ", plan.name);
  for (auto [attribute, value] : plan.attributes) SetAttribute(plan, function, attribute, value);
  return function;
}

// The limit belongs to the context, and other kernels rely on it, so it is only ever raised.
void ReserveStack(const Plan& plan) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  RelaxedCapture relaxed;
  size_t present;
  CheckDriver(Driver().cuCtxGetLimit(&present, CU_LIMIT_STACK_SIZE), "reading the stack's size");
  if (present >= size_t(plan.stack)) return;
  CheckDriver(Driver().cuCtxSetLimit(CU_LIMIT_STACK_SIZE, plan.stack), "reserving ", plan.stack,
              " bytes of stack (JAXKERN_STACK_BYTES) for every thread that the GPU can hold, for ",
              plan.name, ",");
}

}  // namespace

std::shared_ptr<LoadedKernel> LoadedKernel::For(const Plan& plan, std::string_view image) {
  auto load = [&] {
    return std::make_shared<LoadedKernel>(plan, FindImage(plan.image_key, image));
  };
  bool foreign = plan.symbol.empty();  // Its address may come to hold another function.
  if (foreign || plan.writes_variables || !plan.symbols.empty()) return load();
  static auto& kernels = *new WeakCache<LoadedKernel>;
  std::string key = Concat(plan.image_key, " ", plan.symbol, " ", plan.stack);
  for (auto [attribute, value] : plan.attributes) key += Concat(" ", attribute, "=", value);
  return kernels.Get(key, load);
}

LoadedKernel::LoadedKernel(const Plan& plan, std::shared_ptr<const std::string> image)
    : image_(std::move(image)), library_(plan.symbol.empty() ? nullptr : Load(plan)) {}

LoadedKernel::~LoadedKernel() {
  if (lent_) madvise(lent_, image_->size(), MADV_DONTNEED);  // The memory, but not its address.
}

std::string_view LoadedKernel::Lent() {
  std::lock_guard lock(mutex_);
  if (!lent_) {
    void* pages = mmap(nullptr, image_->size(), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    lent_ = static_cast<char*>(std::memcpy(pages, image_->data(), image_->size()));
  }
  return {lent_, image_->size()};
}

LoadedKernel::Library LoadedKernel::Load(const Plan& plan) const {
  CUlibrary library;
  CheckDriver(Driver().cuLibraryLoadData(&library, image_->data(), nullptr, nullptr, 0, nullptr,
                                         nullptr, 0),
              "loading ", plan.name);
  return {library, Driver().cuLibraryUnload};  // That fails harmlessly at exit, or after a fault.
}

LoadedKernel::OnDevice& LoadedKernel::On(int device, CUstream stream, const Plan& plan) {
  std::lock_guard lock(mutex_);
  if (auto found = devices_.find(device); found != devices_.end()) return *found->second;
  ContextScope context(stream);
  if (plan.stack) ReserveStack(plan);
  auto resolved = std::make_unique<OnDevice>();
  // The devices that share a library also share its __managed__ variables.
  bool sets_variables = plan.writes_variables || !plan.symbols.empty();
  resolved->library = library_ && sets_variables && !devices_.empty() ? Load(plan) : library_;
  CUlibrary library = resolved->library.get();
  resolved->function = library ? OwnFunction(plan, library) : ForeignFunction(plan);
  for (const Symbol& symbol : plan.symbols) {
    size_t bytes = plan.buffers[symbol.buffer].bytes;
    resolved->symbols.push_back(FindVariable(plan, library, symbol.name, bytes));
  }
  if (library && plan.writes_variables) {
    resolved->initial.emplace().Save(plan, *image_, library, stream);
  }
  return *(devices_[device] = std::move(resolved));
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
