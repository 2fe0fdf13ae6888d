// Makes, inspects and runs cuFFT plans.
#include "cuda/fft_plan.h"

#include <algorithm>
#include <cstring>

namespace jaxkern::cuda {
namespace {

constexpr int64_t kVersion = 2;
constexpr int64_t kMaxBlockBytes = 1 << 16;
constexpr int64_t kChunkBytes = 256;

// Copies its parameter to memory, a word for each thread. Unlike a copy from the host, that stays
// right when a CUDA graph replays it. Every driver compiles PTX this old, for every GPU.
constexpr char kFillPtx[] = R"(
.version 7.0
.target sm_52
.address_size 64
.visible .entry jaxkern_fft_arguments(.param .u64 block, .param .align 8 .b8 words[256]) {
  .reg .b32 thread;
  .reg .b64 offset, from, to, word;
  mov.u32 thread, %tid.x;
  mul.wide.u32 offset, thread, 8;
  mov.u64 from, words;
  add.u64 from, from, offset;
  ld.param.u64 word, [from];
  ld.param.u64 to, [block];
  add.u64 to, to, offset;
  st.u64 [to], word;
  ret;
})";

CUfunction FillFunction() {
  static const CUkernel kernel = [] {
    CUlibrary library;
    CUkernel found;
    CheckDriver(
        Driver().cuLibraryLoadData(&library, kFillPtx, nullptr, nullptr, 0, nullptr, nullptr, 0),
        "loading the kernel that passes arguments to callbacks");
    CheckDriver(Driver().cuLibraryGetKernel(&found, library, "jaxkern_fft_arguments"),
                "finding the kernel that passes arguments to callbacks");
    return found;
  }();
  CUfunction function;
  CheckDriver(Driver().cuKernelGetFunction(&function, kernel), "preparing the FFT's arguments");
  return function;
}

bool IsDouble(FftType type) { return type == kZ2Z || type == kD2Z || type == kZ2D; }
bool ReadsReals(FftType type) { return type == kR2C || type == kD2Z; }
bool WritesReals(FftType type) { return type == kC2R || type == kZ2D; }

}  // namespace

FftRecipe::FftRecipe(std::string_view record) {
  Reader in(record);
  int64_t version = in.Int();
  Check(version >= 1 && version <= kVersion, "this program holds an FFT plan of version ", version,
        ", and this release reads versions 1 to ", kVersion, ". Upgrade jaxkern.");
  is_open = version == 2;
  type = FftType(in.Int(kC2C, kZ2D));
  inverse = in.Bool();
  lengths = in.List([&] { return static_cast<long long>(in.Int(1)); });
  batch = in.Int(1);
  block_bytes = in.Int(0, kMaxBlockBytes);
  load = in.Bytes();
  store = in.Bytes();
  in.Finish();
  bool real = ReadsReals(type) || WritesReals(type);
  CheckIntact((real || type == kC2C || type == kZ2Z) && !lengths.empty() && lengths.size() <= 3 &&
              block_bytes % 8 == 0);

  auto bytes = [&](bool reals) {
    int64_t total = batch, last = reals ? lengths.back() : lengths.back() / (real ? 2 : 1) + real;
    auto times = [&](int64_t n) { CheckIntact(!__builtin_mul_overflow(total, n, &total)); };
    std::for_each(lengths.begin(), lengths.end() - 1, times);
    times(last);
    times((IsDouble(type) ? 8 : 4) * (reals ? 1 : 2));
    return total;
  };
  input_bytes = bytes(ReadsReals(type));
  output_bytes = bytes(WritesReals(type));
}

FftRecipe FftRecipe::Times(int64_t examples) const {
  FftRecipe all = *this;
  for (int64_t* count : {&all.batch, &all.input_bytes, &all.output_bytes}) {
    CheckIntact(!__builtin_mul_overflow(*count, examples, count));
  }
  return all;
}

FftPlan::FftPlan(const FftRecipe& recipe) : recipe_(recipe) {
  ++live_fft_plans;
  try {
    Make();
  } catch (...) {
    Release();
    throw;
  }
}

void FftPlan::Make() {
  const CufftApi& cufft = Cufft();
  RelaxedCapture relaxed;
  CheckDriver(Driver().cuCtxGetCurrent(&context_), "finding the context for an FFT");
  block_ = Allocate(recipe_.block_bytes + 3 * kChunkBytes);  // The rest is for IsOneKernel.
  if (recipe_.block_bytes) fill_ = FillFunction();
  CheckCufft(cufft.Create(&handle_), "starting");
  CheckCufft(cufft.SetAutoAllocation(handle_, 0), "starting");
  // Given a name, cuFFT calls the callback through a wrapper, and then cannot inline one that
  // takes or returns a complex value. Without one, it looks for names of its own.
  auto attach = [&](const std::string& ir, int first_type, bool reals) {
    if (ir.empty()) return;
    Check(cufft.XtSetJITCallback,
          "this cuFFT has no JIT callbacks. Install jaxkern's extra `cuda13` or `cuda12`.");
    int type = first_type + 2 * reals + IsDouble(recipe_.type);  // a cufftXtCallbackType
    CheckCufft(cufft.XtSetJITCallback(handle_, nullptr, ir.data(), ir.size(), type, &block_),
               "taking a callback");
  };
  attach(recipe_.load, 0, ReadsReals(recipe_.type));
  attach(recipe_.store, 4, WritesReals(recipe_.type));
  std::vector<long long> lengths = recipe_.lengths;
  CheckCufft(cufft.MakePlanMany64(handle_, lengths.size(), lengths.data(), nullptr, 1, 0, nullptr,
                                  1, 0, recipe_.type, recipe_.batch, &work_bytes_),
             "planning");
  single_pass_ = IsOneKernel();
}

// cuFFT has no call that tells, so this records the transform in a graph that never runs.
bool FftPlan::IsOneKernel() {
  const DriverApi& driver = Driver();
  CUstream stream;
  CheckDriver(driver.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "inspecting an FFT");
  size_t nodes = 0;
  if (driver.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED) == CUDA_SUCCESS) {
    char* unused = static_cast<char*>(block_);
    bool recorded = true;
    try {
      Transform(stream, unused, unused + kChunkBytes, unused + 2 * kChunkBytes);
    } catch (const CufftError&) {
      recorded = false;
    }
    CUgraph graph;
    if (driver.cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS) {
      if (recorded) driver.cuGraphGetNodes(graph, nullptr, &nodes);
      driver.cuGraphDestroy(graph);
    }
  }
  Cufft().SetStream(handle_, nullptr);
  driver.cuStreamDestroy(stream);
  return nodes == 1;
}

char* FftPlan::Allocate(size_t bytes) {
  RelaxedCapture relaxed;
  CUdeviceptr memory;
  CheckDriver(Driver().cuMemAlloc(&memory, bytes), "allocating ", bytes, " bytes for an FFT");
  memory_.push_back(memory);
  return reinterpret_cast<char*>(memory);
}

void FftPlan::Run(CUstream stream, const char* block, void* input, void* output, void* work) {
  for (int64_t done = 0; done < recipe_.block_bytes; done += kChunkBytes) {
    char chunk[kChunkBytes] = {};
    unsigned bytes = std::min(kChunkBytes, recipe_.block_bytes - done);
    std::memcpy(chunk, block + done, bytes);
    char* target = static_cast<char*>(block_) + done;
    void* parameters[] = {&target, chunk};
    CUlaunchConfig config{1, 1, 1, bytes / 8, 1, 1, 0, stream, nullptr, 0};
    CheckDriver(Driver().cuLaunchKernelEx(&config, fill_, parameters, nullptr),
                "passing arguments to the FFT's callbacks");
  }
  Transform(stream, input, output, work);
}

void FftPlan::Transform(CUstream stream, void* input, void* output, void* work) {
  const CufftApi& cufft = Cufft();
  CheckCufft(cufft.SetStream(handle_, stream), "taking the stream");
  if (work_bytes_) CheckCufft(cufft.SetWorkArea(handle_, work), "taking its work area");
  CheckCufft(cufft.XtExec(handle_, input, output, recipe_.inverse ? 1 : -1), "transforming");
}

// These calls fail harmlessly at exit, or after a fault.
void FftPlan::Release() {
  --live_fft_plans;
  if (!context_ || Driver().cuCtxPushCurrent(context_) != CUDA_SUCCESS) return;
  RelaxedCapture relaxed;
  for (CUdeviceptr memory : memory_) Driver().cuMemFree(memory);  // waits for queued transforms
  if (handle_ != -1) Cufft().Destroy(handle_);
  Driver().cuCtxPopCurrent(&context_);
}

}  // namespace jaxkern::cuda
