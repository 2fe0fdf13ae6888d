// Stands in for thrust/complex.h with CUDA's own complex number.
#pragma once
#include <cuda/std/complex>
namespace thrust {
using ::cuda::std::complex;
using ::cuda::std::abs, ::cuda::std::arg, ::cuda::std::norm, ::cuda::std::conj, ::cuda::std::polar;
using ::cuda::std::proj, ::cuda::std::exp, ::cuda::std::log, ::cuda::std::log10;
#ifdef pow
using ::cuda::std::__jk_pow;
#else
using ::cuda::std::pow;
#endif
using ::cuda::std::sqrt, ::cuda::std::sin, ::cuda::std::cos, ::cuda::std::tan, ::cuda::std::sinh;
using ::cuda::std::cosh, ::cuda::std::tanh, ::cuda::std::asin, ::cuda::std::acos, ::cuda::std::atan;
using ::cuda::std::asinh, ::cuda::std::acosh, ::cuda::std::atanh;
}  // namespace thrust
