// Stands in for PyTorch's TensorInfo, a pointer with sizes and strides, and for its indexing.
#pragma once
#ifndef MAX_TENSORINFO_DIMS
#define MAX_TENSORINFO_DIMS 25
#endif
namespace at::cuda::detail {

template <class _Tp, class _Index> struct TensorInfo {
  _Tp* data;
  _Index sizes[MAX_TENSORINFO_DIMS], strides[MAX_TENSORINFO_DIMS];
  int dims;

  __device__ bool isContiguous() const { return dims == 1 && strides[0] == 1; }
};

// The place of the element that comes `__n`th in row-major order. A _Rank of -1 reads `dims`.
template <class _Tp, class _Index, int _Rank> struct IndexToOffset {
  __device__ static _Index get(_Index __n, const TensorInfo<_Tp, _Index>& __x) {
    _Index __place = 0;
    for (int __axis = (_Rank < 0 ? __x.dims : _Rank); --__axis > 0; __n /= __x.sizes[__axis])
      __place += __n % __x.sizes[__axis] * __x.strides[__axis];
    return __place + __n * __x.strides[0];
  }
};

}  // namespace at::cuda::detail
