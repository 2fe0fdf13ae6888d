// The FFI handler that runs cuFFT with callbacks. Plans are made before the program starts, so
// executing allocates nothing and XLA can capture it in a CUDA graph.
#include <alloca.h>

#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "cuda/fft_plan.h"
#include "cuda/handlers.h"
#include "images.h"

namespace jaxkern::cuda {
namespace {

constexpr int64_t kAlignment = 256;

// An operand or a result of the custom call, and the bytes that it must have.
struct Array {
  explicit Array(Reader& in) : is_result(in.Bool()), index(in.Int()), bytes(in.Int()) {}

  char* Address(ffi::RemainingArgs operands, ffi::RemainingRets results) const {
    CheckIntact(size_t(index) < (is_result ? results.size() : operands.size()));
    ffi::AnyBuffer memory = is_result ? *results.get<ffi::AnyBuffer>(index).value()
                                      : operands.get<ffi::AnyBuffer>(index).value();
    CheckIntact(size_t(bytes) <= memory.size_bytes());
    return static_cast<char*>(memory.untyped_data());
  }

  bool is_result;
  int64_t index, bytes;
};

// Where cuFFT's own buffers lie in the scratch memory. One that it never touches still needs an
// address of its own, since equal addresses mean a transform in place.
struct Scratch {
  int64_t input, output, work, bytes;
};

// What a call site holds on one device. No other site shares the plan, or its argument block.
struct OnDevice {
  explicit OnDevice(const FftRecipe& recipe) : plan(recipe) {}

  FftPlan plan;
  Scratch scratch;
  char* own_scratch = nullptr;  // if XLA's is too small, as when exported without this GPU
  std::mutex running;           // held from filling the block until the transform is queued
};

// One call site. jaxkern/fft/_fused.py writes its record.
struct FftSite {
  static inline ffi::TypeId id = {};

  FftSite(std::string_view record, std::string_view image) : FftSite(Reader(record), image) {}
  FftSite(Reader in, std::string_view image)
      : recipe(*FindImage(in.Bytes(), image)), block(in.Bytes()), scratch(in) {
    CheckIntact(std::ssize(block) == recipe.block_bytes);
    slots = in.List([&] {
      int64_t offset = in.Int(0, recipe.block_bytes - 8);
      return std::pair(offset, Array(in));
    });
    if (in.Bool()) input.emplace(in);
    if (in.Bool()) output.emplace(in);
    in.Finish();
    CheckIntact(scratch.is_result);
    CheckIntact(!recipe.load.empty() || (input && input->bytes == recipe.input_bytes));
    CheckIntact(!recipe.store.empty() || (output && output->bytes == recipe.output_bytes));
    Cufft();
  }

  Scratch Arrange(const FftPlan& plan) const {
    bool spills = !plan.single_pass(), to_real = recipe.type == kC2R || recipe.type == kZ2D;
    int64_t end = 0;
    auto take = [&](int64_t bytes) {
      return std::exchange(end, end + (bytes / kAlignment + 1) * kAlignment);
    };
    return {take(spills && to_real ? recipe.input_bytes : 0),
            take(spills && !output ? recipe.output_bytes : 0), take(plan.work_bytes()), end};
  }

  OnDevice& On(int device, CUstream stream) {
    std::lock_guard lock(mutex);
    if (auto found = devices.find(device); found != devices.end()) return *found->second;
    ContextScope context(stream);
    auto made = std::make_unique<OnDevice>(recipe);
    made->scratch = Arrange(made->plan);
    if (made->scratch.bytes > scratch.bytes) {
      made->own_scratch = made->plan.Allocate(made->scratch.bytes);
    }
    return *(devices[device] = std::move(made));
  }

  FftRecipe recipe;
  std::string block;  // the callbacks' arguments, with the slots still empty
  Array scratch;
  std::vector<std::pair<int64_t, Array>> slots;  // offsets in the block that receive addresses
  std::optional<Array> input, output;            // what cuFFT's own pointers carry

  std::mutex mutex;
  std::map<int, std::unique_ptr<OnDevice>> devices;
};

void Run(FftSite& site, CUstream stream, int device, ffi::RemainingArgs operands,
         ffi::RemainingRets results) {
  OnDevice& state = site.On(device, stream);
  auto* block = static_cast<char*>(alloca(site.block.size() + 1));
  std::memcpy(block, site.block.data(), site.block.size());
  for (const auto& [offset, array] : site.slots) {
    char* address = array.Address(operands, results);
    std::memcpy(block + offset, &address, sizeof address);
  }
  char* scratch = state.own_scratch ? state.own_scratch : site.scratch.Address(operands, results);
  auto address = [&](const std::optional<Array>& array, int64_t offset) {
    return array ? array->Address(operands, results) : scratch + offset;
  };
  std::lock_guard lock(state.running);
  state.plan.Run(stream, block, address(site.input, state.scratch.input),
                 address(site.output, state.scratch.output), scratch + state.scratch.work);
}

const bool kAdded =
    Handlers<FftSite>::Add({"jaxkern_fft_v1", "jaxkern_fft_split_v1", "jaxkern_fft_uneven_v1"});

}  // namespace
}  // namespace jaxkern::cuda
