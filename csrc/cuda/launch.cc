// The FFI handler that launches kernels on the GPU. Executing takes no GIL, allocates nothing and
// never synchronises, so XLA can capture it in a CUDA graph.
#include "cuda/launch.h"

#include <alloca.h>

#include <algorithm>
#include <cstring>

#include "cuda/handlers.h"
#include "cuda/kernel.h"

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

  Plan plan;
  std::string packed;           // all parameters
  std::vector<size_t> offsets;  // of each in `packed`
  std::shared_ptr<LoadedKernel> kernel;
};

CUtensorMap Encode(const Plan& plan, const TensorMap& map, char* address) {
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

void Launch(const Plan& plan, CUfunction function, Dim3 grid, CUstream stream, void** parameters) {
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
  CheckDriver(Driver().cuLaunchKernelEx(&config, function, parameters, nullptr), "launching ",
              plan.name);
  launch_count.fetch_add(1, std::memory_order_relaxed);
}

void Run(const Site& site, CUstream stream, int device, ffi::RemainingArgs operands,
         ffi::RemainingRets results) {
  const Plan& plan = site.plan;
  LoadedKernel::OnDevice& kernel = site.On(device, stream);
  auto* packed = static_cast<char*>(alloca(site.packed.size() + 1));
  auto** parameters = static_cast<void**>(alloca((site.offsets.size() + 1) * sizeof(void*)));
  std::memcpy(packed, site.packed.data(), site.packed.size());
  for (size_t i = 0; i < site.offsets.size(); ++i) parameters[i] = packed + site.offsets[i];

  auto put = [&](const Slot& slot, const auto& value) {
    std::memcpy(packed + site.offsets[slot.parameter] + slot.offset, &value, sizeof value);
  };
  auto aim_at = [&](int64_t example) {
    auto address = [&](int64_t buffer) {
      return plan.Address(plan.buffers[buffer], example, operands, results);
    };
    for (const Slot& slot : plan.slots) put(slot, address(slot.buffer));
    for (const TensorMap& map : plan.tensor_maps) {
      put(map.slot, Encode(plan, map, address(map.slot.buffer)));
    }
    for (size_t i = 0; i < plan.symbols.size(); ++i) {
      int64_t buffer = plan.symbols[i].buffer;
      CheckDriver(Driver().cuMemcpyDtoDAsync(kernel.symbols[i], CUdeviceptr(address(buffer)),
                                             plan.buffers[buffer].bytes, stream),
                  "filling `", plan.buffers[buffer].name, "` of ", plan.name);
    }
  };

  std::unique_lock lock(kernel.variables, std::defer_lock);
  if (!plan.symbols.empty()) lock.lock();
  if (plan.batch_dimension == Plan::kLoop) {
    for (int64_t example = 0; example < plan.examples; ++example) {
      aim_at(example);
      Launch(plan, kernel.function, plan.grid, stream, parameters);
    }
    return;
  }
  aim_at(0);
  const int64_t limit = plan.batch_dimension == 0 ? 0x7fffffff : 0xffff;
  for (int64_t first = 0; first < plan.examples; first += limit) {
    Dim3 grid = plan.grid;
    grid[plan.batch_dimension] = std::min(limit, plan.examples - first);
    put(Slot{0, std::ssize(site.offsets) - 1, 0}, first);
    Launch(plan, kernel.function, grid, stream, parameters);
  }
}

const bool kAdded = Handlers<Site>::Add("jaxkern_launch_v1");

}  // namespace
}  // namespace jaxkern::cuda
