// Stands in for the traits, accessors and warp functions that kernels take from PyTorch's headers.
#pragma once

namespace c10 {
struct Half;
struct BFloat16;
template <class _Tp> struct complex;

template <class _Tp> struct scalar_value_type {
  using type = _Tp;
};
template <class _Tp> struct scalar_value_type<complex<_Tp>> : scalar_value_type<_Tp> {};

template <class _Tp> struct __counter {
  _Tp __at;
  __device__ constexpr _Tp operator*() const { return __at; }
  __device__ constexpr void operator++() { ++__at; }
  __device__ constexpr bool operator!=(__counter __end) const { return __at < __end.__at; }
};
template <class _Tp> struct integer_range {
  __counter<_Tp> __first, __last;
  __device__ constexpr __counter<_Tp> begin() const { return __first; }
  __device__ constexpr __counter<_Tp> end() const { return __last; }
};
template <class _Up, class _Tp> __device__ constexpr integer_range<_Tp> irange(_Up __a, _Tp __b) {
  return {{_Tp(__a)}, {__b}};
}
template <class _Tp> __device__ constexpr auto irange(_Tp __end) { return irange(0, __end); }
}  // namespace c10

namespace at {

using c10::scalar_value_type;

template <class _Tp> struct OpMathType {
  using type = _Tp;
};
template <> struct OpMathType<c10::Half> : OpMathType<float> {};
template <> struct OpMathType<c10::BFloat16> : OpMathType<float> {};
template <class _Tp> using opmath_type = typename OpMathType<_Tp>::type;

// Sums of integers are 64 bits wide.
template <class _Tp, bool _OnCuda> struct AccumulateType : OpMathType<_Tp> {};
template <> struct AccumulateType<float, false> : OpMathType<double> {};
#define __JK_WIDEN(_Tp) \
  template <bool _OnCuda> struct AccumulateType<_Tp, _OnCuda> : OpMathType<__JK_INT64> {};
__JK_WIDEN(char) __JK_WIDEN(signed char) __JK_WIDEN(unsigned char) __JK_WIDEN(short) __JK_WIDEN(int)
#undef __JK_WIDEN
template <class _Tp, bool _OnCuda> using acc_type = typename AccumulateType<_Tp, _OnCuda>::type;

template <class _Tp> __host__ __device__ constexpr _Tp ceil_div(_Tp __a, _Tp __b) {
  return (__a + __b - 1) / __b;
}
template <class _Tp> __host__ __device__ constexpr _Tp round_up(_Tp __a, _Tp __b) {
  return ceil_div(__a, __b) * __b;
}

namespace cuda {
template <class _Tp> __host__ __device__ constexpr _Tp ATenCeilDiv(_Tp __a, _Tp __b) {
  return ceil_div(__a, __b);
}
}  // namespace cuda

template <class _Tp> struct DefaultPtrTraits {
  using PtrType = _Tp*;
};
template <class _Tp> struct RestrictPtrTraits {
  using PtrType = _Tp* __restrict__;
};

template <class _Tp, size_t _Rank, template <class> class _Traits = DefaultPtrTraits,
          class _Index = __JK_INT64>
struct TensorAccessor {
  typename _Traits<_Tp>::PtrType data_;
  const _Index *sizes_, *strides_;

  __device__ _Index size(_Index __axis) const { return sizes_[__axis]; }
  __device__ _Index stride(_Index __axis) const { return strides_[__axis]; }
  __device__ _Tp* data() const { return data_; }
  __device__ decltype(auto) operator[](_Index __i) const {
    _Tp* __p = data_ + __i * strides_[0];
    if constexpr (_Rank == 1) return *__p;
    else return TensorAccessor<_Tp, _Rank - 1, _Traits, _Index>{__p, sizes_ + 1, strides_ + 1};
  }
};

template <class _Tp, size_t _Rank, template <class> class _Traits = DefaultPtrTraits,
          class _Index = __JK_INT64>
struct GenericPackedTensorAccessor {
  typename _Traits<_Tp>::PtrType data_;
  _Index sizes_[_Rank], strides_[_Rank];

  __device__ _Index size(_Index __axis) const { return sizes_[__axis]; }
  __device__ _Index stride(_Index __axis) const { return strides_[__axis]; }
  __device__ _Tp* data() const { return data_; }
  __device__ decltype(auto) operator[](_Index __i) const {
    return TensorAccessor<_Tp, _Rank, _Traits, _Index>{data_, sizes_, strides_}[__i];
  }
};

template <class _Tp, size_t _Rank, template <class> class _Traits = DefaultPtrTraits,
          class _Index = __JK_INT64>
using PackedTensorAccessor = GenericPackedTensorAccessor<_Tp, _Rank, _Traits, _Index>;
template <class _Tp, size_t _Rank, template <class> class _Traits = DefaultPtrTraits>
using PackedTensorAccessor32 = GenericPackedTensorAccessor<_Tp, _Rank, _Traits, int>;
template <class _Tp, size_t _Rank, template <class> class _Traits = DefaultPtrTraits>
using PackedTensorAccessor64 = GenericPackedTensorAccessor<_Tp, _Rank, _Traits, __JK_INT64>;

}  // namespace at

// Shuffles a value of any type, word by word. Many sources define WARP_SHFL and its kin themselves,
// so this macro is called only for those that are missing.
#define __JK_SHUFFLE(__name, __shuffle)                                                    \
  template <class _Tp>                                                                     \
  __device__ _Tp __name(_Tp __value, int __lane, int __width = 32, unsigned __mask = ~0u) { \
    unsigned __words[(sizeof(_Tp) + 3) / 4] = {};                                          \
    memcpy(__words, &__value, sizeof(_Tp));                                                \
    for (unsigned& __word : __words) __word = __shuffle(__mask, __word, __lane, __width);  \
    memcpy(&__value, __words, sizeof(_Tp));                                                \
    return __value;                                                                        \
  }
namespace __jk {
__JK_SHUFFLE(__down, __shfl_down_sync)
}

namespace at::native::memory {
template <class _Tp, int _Count> struct alignas(sizeof(_Tp) * _Count) aligned_vector {
  _Tp val[_Count];
};
}  // namespace at::native::memory

namespace at::native::cuda_utils {

// The results are in the first thread of the warp or of the block.
template <class _Tp> __device__ _Tp WarpReduceSum(_Tp __value) {
  for (int __by = 16; __by; __by /= 2) __value += ::__jk::__down(__value, __by);
  return __value;
}
template <class _Tp> __device__ _Tp WarpReduceMax(_Tp __value) {
  for (int __by = 16; __by; __by /= 2) {
    const _Tp __other = ::__jk::__down(__value, __by);
    if (__other != __other || __value < __other) __value = __other;  // A NaN wins.
  }
  return __value;
}
template <class _Tp> __device__ _Tp BlockReduceSum(_Tp __value, _Tp* __shared) {
  __value = WarpReduceSum(__value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) __shared[threadIdx.x / 32] = __value;
  __syncthreads();
  __value = threadIdx.x < blockDim.x / 32 ? __shared[threadIdx.x] : _Tp(0);
  return threadIdx.x < 32 ? WarpReduceSum(__value) : __value;
}

}  // namespace at::native::cuda_utils

namespace torch {
using namespace at;
struct CustomClassHolder {};  // On the host it counts references.
}
