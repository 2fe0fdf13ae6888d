// The FFI handler that launches kernels on the GPU. Executing takes no GIL, allocates no device
// memory and, but for uneven shards, never synchronises, so XLA can capture it in a CUDA graph.
#include <alloca.h>

#include <cstring>

#include "cuda/handlers.h"
#include "cuda/kernel.h"
#include "cuda/record.h"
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
  std::mutex recording;
  std::map<int, LastNode> nodes;  // by device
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

// Calls `use` with a `Gpu` that is ready to follow the call's plan.
void WithGpu(const Site& site, CUstream stream, int device, ffi::RemainingArgs operands,
             ffi::RemainingRets results, const auto& use) {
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
  use(Gpu{plan, kernel, stream, parameters, operands, results});
}

void Run(const Site& site, CUstream stream, int device, ffi::RemainingArgs operands,
         ffi::RemainingRets results) {
  WithGpu(site, stream, device, operands, results, [](Gpu gpu) { Follow(gpu.plan, gpu); });
}

// Whether the call is one launch that needs nothing else. A recorded node has no attributes, and
// XLA may load a copy of the kernel for it, with variables of its own.
bool IsOneNode(const Site& site) {
  const Plan& plan = site.plan;
  return !plan.open && plan.examples <= plan.examples_per_launch && site.kernel->IsCubin() &&
         !plan.cooperative && !plan.cluster[0] && plan.attributes.empty() && plan.symbols.empty() &&
         !plan.writes_variables;
}

// Follows a plan as `Gpu` does, but its launch becomes a node of XLA's graph.
struct Graph : Gpu {
  void Launch(Dim3 grid) const {
    std::vector<abi::Argument> values;
    for (size_t i = 0; i < plan.parameters.size(); ++i) {
      values.push_back({parameters[i], std::ssize(plan.parameters[i])});
    }
    std::lock_guard lock(site.recording);
    auto cubin = [&] { return site.kernel->Lent(); };
    recorder.Launch(plan, {grid, values, kernel.function, cubin, waits}, site.nodes[device]);
    recorded_count.fetch_add(1, std::memory_order_relaxed);
  }

  const Recorder& recorder;
  Site& site;
  int device;
  bool waits;
};

// Only a call with the attribute `record` becomes a node. That says whether its kernel waits.
ffi::Error Record(Invocation invocation, Site* site, CUstream stream, int32_t device,
                  ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return Guard([&] {
    Recorder recorder(invocation);
    if (!attributes.contains("record") || !IsOneNode(*site)) return recorder.LeaveToCapture();
    ffi::ErrorOr<bool> waits = attributes.get<bool>("record");
    CheckIntact(waits.has_value());
    WithGpu(*site, stream, device, operands, results, [&](Gpu gpu) {
      Graph graph{gpu, recorder, *site, device, *waits};
      Follow(gpu.plan, graph);
    });
  });
}

XLA_FFI_DEFINE_HANDLER(kRecord, Record,
                       Handlers<Site>::BindCall(ffi::Ffi::Bind().Ctx<Invocation>()));
XLA_FFI_Handler* record = kRecord;

const bool kAdded = Handlers<Site>::Add(kLaunchTargets, InRecordStage<record>);

}  // namespace
}  // namespace jaxkern::cuda
