// The FFI handler that launches kernels on the GPU. Executing takes no GIL, allocates no device
// memory and, but for uneven shards, never synchronises, so XLA can capture it in a CUDA graph.
#include <alloca.h>

#include <cstring>

#include "cuda/handlers.h"
#include "cuda/kernel.h"
#include "cuda/transfers.h"
#include "schedule.h"

namespace jaxkern::cuda {
namespace {

constexpr size_t kMaxParameterBytes = 32764;

// One call site.
struct Site {
  static inline ffi::TypeId id = {};

  Site(std::string_view record, std::string_view image) : plan(record) {
    for (const std::string& parameter : plan.parameters) {
      offsets.push_back(packed.size());
      packed += parameter;
    }
    CheckIntact(packed.size() <= kMaxParameterBytes && offsets.size() <= kMaxParameterBytes);
    kernel = LoadedKernel::For(plan, image);
  }

  LoadedKernel::OnDevice& On(int device, CUstream stream) const {
    return kernel->On(device, stream, plan);
  }

  void Prepare(int device, CUstream stream, ffi::RemainingArgs, ffi::RemainingRets) const {
    On(device, stream);
  }

  Plan plan;
  std::string packed;           // all parameters
  std::vector<size_t> offsets;  // of each in `packed`
  std::shared_ptr<LoadedKernel> kernel;
};

CUtensorMap Encode(const Plan& plan, const TensorMap& map, void* address) {
  const Buffer& buffer = plan.buffers[map.slot.buffer];
  cuuint64_t strides[5], stride = buffer.element_size;
  for (size_t axis = 0; axis < map.dims.size(); ++axis) strides[axis] = stride *= map.dims[axis];
  constexpr cuuint32_t kSteps[] = {1, 1, 1, 1, 1};
  CUtensorMap encoded;
  CheckDriver(Driver().cuTensorMapEncodeTiled(
                  &encoded, CUtensorMapDataType(map.data_type), map.dims.size(), address,
                  map.dims.data(), strides, map.box.data(), kSteps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  CUtensorMapSwizzle(map.swizzle), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
              "making the tensor map `", buffer.name, "` of ", plan.name);
  return encoded;
}

// What `Follow` drives.
struct Gpu {
  uint64_t Start(int64_t buffer) const {
    return uint64_t(plan.Find(plan.buffers[buffer], operands, results).data());
  }

  void Put(const Slot& slot, const auto& value) const {
    std::memcpy(static_cast<char*>(parameters[slot.parameter]) + slot.offset, &value, sizeof value);
  }

  void PutTensorMap(const TensorMap& map, uint64_t address) const {
    Put(map.slot, Encode(plan, map, reinterpret_cast<void*>(address)));
  }

  void ResetVariables() const {
    if (kernel.initial) kernel.initial->Restore(plan, stream);
  }

  void Fill(size_t symbol, uint64_t address) const {
    const Buffer& buffer = plan.buffers[plan.symbols[symbol].buffer];
    CheckDriver(Driver().cuMemcpyDtoDAsync(kernel.symbols[symbol], address, buffer.bytes, stream),
                "filling `", buffer.name, "` of ", plan.name);
  }

  void Launch(Dim3 grid) const {
    CUlaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (plan.cooperative) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
      attributes[count++].value.cooperative = 1;
    }
    if (plan.cluster[0]) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attributes[count++].value.clusterDim = {plan.cluster[0], plan.cluster[1], plan.cluster[2]};
    }
    CUlaunchConfig config{grid[0],       grid[1],     grid[2], plan.block[0], plan.block[1],
                          plan.block[2], plan.shared, stream,  attributes,    count};
    CheckDriver(Driver().cuLaunchKernelEx(&config, kernel.function, parameters, nullptr),
                "launching ", plan.name);
  }

  const Plan& plan;
  const LoadedKernel::OnDevice& kernel;
  CUstream stream;
  void** parameters;
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
};

void Run(const Site& site, CUstream stream, int device, ffi::RemainingArgs operands,
         ffi::RemainingRets results) {
  LoadedKernel::OnDevice& kernel = site.On(device, stream);
  std::optional<Plan> opened;
  if (site.plan.open) opened = site.plan.Opened(operands, results, StreamTransfers(stream));
  const Plan& plan = opened ? *opened : site.plan;
  auto* packed = static_cast<char*>(alloca(site.packed.size() + 1));
  auto** parameters = static_cast<void**>(alloca((site.offsets.size() + 1) * sizeof(void*)));
  std::memcpy(packed, site.packed.data(), site.packed.size());
  for (size_t i = 0; i < site.offsets.size(); ++i) parameters[i] = packed + site.offsets[i];

  // Runs of one executable on one device share a stream, so the order of queueing is all it takes.
  std::unique_lock lock(kernel.variables, std::defer_lock);
  if (plan.writes_variables || !plan.symbols.empty()) lock.lock();
  Gpu gpu{plan, kernel, stream, parameters, operands, results};
  Follow(plan, gpu);
}

const bool kAdded = Handlers<Site>::Add(kLaunchTargets);

}  // namespace
}  // namespace jaxkern::cuda
