// Stands in for the state of PyTorch's generator, as a kernel gets it.
#pragma once
#include <cuda/std/tuple>
namespace at {

struct PhiloxCudaState {
  union Payload {
    unsigned __JK_INT64 val;
    __JK_INT64* ptr;
  };
  Payload seed_, offset_;
  unsigned __JK_INT64 offset_intragraph_;
  bool captured_;  // Whether the payloads are pointers.
};

namespace cuda::philox {
// The seed and the offset.
__device__ inline ::cuda::std::tuple<unsigned __JK_INT64, unsigned __JK_INT64> unpack(
    PhiloxCudaState __state) {
  if (!__state.captured_) return {__state.seed_.val, __state.offset_.val};
  return {*__state.seed_.ptr, *__state.offset_.ptr + __state.offset_intragraph_};
}
}  // namespace cuda::philox

}  // namespace at
