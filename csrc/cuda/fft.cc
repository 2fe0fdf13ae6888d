// The FFI handler that runs cuFFT with callbacks. Plans are made before the program starts, so
// executing allocates nothing and XLA can capture it in a CUDA graph.
#include <alloca.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "cuda/fft_plan.h"
#include "cuda/handlers.h"
#include "cuda/transfers.h"
#include "images.h"

namespace jaxkern::cuda {
namespace {

constexpr int64_t kAlignment = 256;

// An operand or a result of the custom call, and the bytes that it must have.
struct Array {
  explicit Array(Reader& in) : place{in.Bool(), in.Int()}, bytes(in.Int()) {}

  char* Address(ffi::RemainingArgs operands, ffi::RemainingRets results) const {
    ffi::AnyBuffer memory = place.In(operands, results);
    CheckIntact(size_t(bytes) <= memory.size_bytes());
    return static_cast<char*>(memory.untyped_data());
  }

  Place place;
  int64_t bytes;  // in an open batch, of one example
};

// Words of the callbacks' argument block that receive what is found of an open batch.
struct SizeWord {
  int64_t offset, level;
  bool is_real;  // or else it counts padding too
};
struct StrideWord {
  int64_t offset;
  Array array;
  int64_t level;
};

// Where cuFFT's own buffers lie in the scratch memory. One that it never touches still needs an
// address of its own, since equal addresses mean a transform in place.
struct Scratch {
  int64_t input, output, work, bytes;
};

// What a call site holds on one device. No other site shares the plan, or its argument block.
struct OnDevice {
  explicit OnDevice(FftRecipe sized) : recipe(std::move(sized)), plan(recipe) {}

  const FftRecipe recipe;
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
    if (recipe.is_open) ReadOpenBatch(in);
    in.Finish();
    CheckIntact(scratch.place.is_result);
    CheckIntact(!recipe.load.empty() || (input && input->bytes == recipe.input_bytes));
    CheckIntact(!recipe.store.empty() || (output && output->bytes == recipe.output_bytes));
    Cufft();
  }

  void ReadOpenBatch(Reader& in) {
    CheckIntact(in.Bool());
    int64_t last_level = open.emplace(in).levels() - 1, last_word = recipe.block_bytes - 8;
    sizes =
        in.List([&] { return SizeWord{in.Int(0, last_word), in.Int(0, last_level), in.Bool()}; });
    strides =
        in.List([&] { return StrideWord{in.Int(0, last_word), Array(in), in.Int(0, last_level)}; });
  }

  Scratch Arrange(const OnDevice& state) const {
    bool spills = !state.plan.single_pass(), to_real = recipe.type == kC2R || recipe.type == kZ2D;
    int64_t end = 0;
    auto take = [&](int64_t bytes) {
      return std::exchange(end, end + (bytes / kAlignment + 1) * kAlignment);
    };
    return {take(spills && to_real ? state.recipe.input_bytes : 0),
            take(spills && !output ? state.recipe.output_bytes : 0), take(state.plan.work_bytes()),
            end};
  }

  // Null if the batch is empty. The shapes of a site's buffers never change.
  OnDevice* Prepare(int device, CUstream stream, ffi::RemainingArgs operands,
                    ffi::RemainingRets results) {
    std::lock_guard lock(mutex);
    if (auto found = devices.find(device); found != devices.end()) return found->second.get();
    int64_t examples = 1, room = scratch.bytes;
    if (open) {
      for (int64_t size : open->Room(operands, results)) examples *= size;
      if (!examples) return nullptr;
      room = scratch.place.In(operands, results).size_bytes();
    }
    ContextScope context(stream);
    auto made = std::make_unique<OnDevice>(recipe.Times(examples));
    auto holds = [&](const std::optional<Array>& array, int64_t bytes) {
      return size_t(bytes) <= array->place.In(operands, results).size_bytes();
    };
    CheckIntact(!open || !recipe.load.empty() || holds(input, made->recipe.input_bytes));
    CheckIntact(!open || !recipe.store.empty() || holds(output, made->recipe.output_bytes));
    made->scratch = Arrange(*made);
    if (made->scratch.bytes > room) made->own_scratch = made->plan.Allocate(made->scratch.bytes);
    return (devices[device] = std::move(made)).get();
  }

  // Gives the results their starting values, and tells the callbacks of this device's examples.
  void Open(char* words, CUstream stream, ffi::RemainingArgs operands,
            ffi::RemainingRets results) const {
    StreamTransfers transfers(stream);
    open->Start(operands, results, transfers);
    OpenBatch::Sizes room = open->Room(operands, results), ones(room.size(), 1);
    bool counts = std::ranges::any_of(sizes, &SizeWord::is_real);
    OpenBatch::Sizes real = counts ? open->Real(room, operands, transfers) : room;
    auto put = [&](int64_t offset, int64_t value) { std::memcpy(words + offset, &value, 8); };
    for (const SizeWord& word : sizes) put(word.offset, (word.is_real ? real : room)[word.level]);
    for (const StrideWord& word : strides) {
      put(word.offset, open->Strides(word.array.place.In(operands, results), ones)[word.level]);
    }
  }

  FftRecipe recipe;
  std::string block;  // the callbacks' arguments, with the slots still empty
  Array scratch;
  std::vector<std::pair<int64_t, Array>> slots;  // offsets in the block that receive addresses
  std::optional<Array> input, output;            // what cuFFT's own pointers carry
  std::optional<OpenBatch> open;
  std::vector<SizeWord> sizes;
  std::vector<StrideWord> strides;

  std::mutex mutex;
  std::map<int, std::unique_ptr<OnDevice>> devices;
};

void Run(FftSite& site, CUstream stream, int device, ffi::RemainingArgs operands,
         ffi::RemainingRets results) {
  OnDevice* prepared = site.Prepare(device, stream, operands, results);
  if (!prepared) return;
  OnDevice& state = *prepared;
  auto* block = static_cast<char*>(alloca(site.block.size() + 1));
  std::memcpy(block, site.block.data(), site.block.size());
  for (const auto& [offset, array] : site.slots) {
    char* address = array.Address(operands, results);
    std::memcpy(block + offset, &address, sizeof address);
  }
  if (site.open) site.Open(block, stream, operands, results);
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
