// A cuFFT plan with its callbacks linked in, and the device block that carries their arguments.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "cuda/driver.h"
#include "cuda/fft_library.h"
#include "reader.h"

namespace jaxkern::cuda {

inline std::atomic<int64_t> live_fft_plans = 0;

// All that decides a plan. jaxkern/fft/_fused.py writes it, as the image of the custom call.
struct FftRecipe {
  explicit FftRecipe(std::string_view record);

  // The recipe for so many examples of an open batch.
  FftRecipe Times(int64_t examples) const;

  bool is_open;  // whether `batch` and the bytes are those of one example
  FftType type;
  bool inverse;
  std::vector<long long> lengths;
  int64_t batch;
  int64_t block_bytes;
  std::string load, store;  // LTO IR that defines cuFFT's entry point, or empty

  int64_t input_bytes, output_bytes;
};

class FftPlan {
 public:
  // Plans in the current context. `recipe` must outlive the plan.
  explicit FftPlan(const FftRecipe& recipe);
  FftPlan(const FftPlan&) = delete;
  ~FftPlan() { Release(); }

  size_t work_bytes() const { return work_bytes_; }

  // Whether the transform is one kernel. Only then does cuFFT keep no intermediate values in its
  // output, or in the input of a complex-to-real transform, whatever the callbacks do.
  bool single_pass() const { return single_pass_; }

  // Device memory that lives as long as the plan.
  char* Allocate(size_t bytes);

  // Queues the filling of the block, and then the transform. Calls must not overlap.
  void Run(CUstream stream, const char* block, void* input, void* output, void* work);

 private:
  void Make();
  bool IsOneKernel();
  void Transform(CUstream stream, void* input, void* output, void* work);
  void Release();

  const FftRecipe& recipe_;
  CUcontext context_ = nullptr;
  CUfunction fill_ = nullptr;
  std::vector<CUdeviceptr> memory_;
  void* block_ = nullptr;
  int handle_ = -1;
  size_t work_bytes_ = 0;
  bool single_pass_ = false;
};

}  // namespace jaxkern::cuda
