// What the rewrites of repairs.py use.
#pragma once
namespace __jk {
template <class _Tp> using __alias = _Tp;
template <class _Tp> __device__ _Tp __class_of(const volatile _Tp&);
}  // namespace __jk
#define __JK_CLASS_OF(__object) decltype(::__jk::__class_of(__object))
