// The types that callbacks for cuFFT take from cufft.h and cufftXt.h.
#pragma once
#include <cuComplex.h>

typedef float cufftReal;
typedef double cufftDoubleReal;
typedef cuComplex cufftComplex;
typedef cuDoubleComplex cufftDoubleComplex;

#define __JK_CALLBACKS(_Letter, _Tp)                                               \
  typedef _Tp (*cufftCallbackLoad##_Letter)(void*, size_t, void*, void*);          \
  typedef void (*cufftCallbackStore##_Letter)(void*, size_t, _Tp, void*, void*);   \
  typedef _Tp (*cufftJITCallbackLoad##_Letter)(void*, unsigned long long, void*, void*); \
  typedef void (*cufftJITCallbackStore##_Letter)(void*, unsigned long long, _Tp, void*, void*);
__JK_CALLBACKS(C, cufftComplex)
__JK_CALLBACKS(Z, cufftDoubleComplex)
__JK_CALLBACKS(R, cufftReal)
__JK_CALLBACKS(D, cufftDoubleReal)
#undef __JK_CALLBACKS
