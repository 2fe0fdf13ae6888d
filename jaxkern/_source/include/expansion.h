// Where part of a macro's expansion is dropped, the rest is written out as jaxkern expanded it.
// This holds that expansion to the compiler's own.
#pragma once
#define __JK_QUOTE(...) #__VA_ARGS__
#define __JK_EXPANDS_TO(__call, __tokens)                               \
  static_assert(::__jk::__alike(__JK_QUOTE(__call), __JK_QUOTE(__tokens)), \
                "jaxkern cannot take this macro's call apart. Declare its host code, and each of " \
                "its kernels, by a macro of its own.");
#define __JK_NOTHING

namespace __jk {
// Past spaces, and past strings, in which `assert` quotes its argument as it was written.
__host__ __device__ constexpr const char* __next(const char* __s) {
  for (bool __in_string = false; *__s && (__in_string || *__s == ' ' || *__s == '"'); ++__s) {
    if (*__s == '"') __in_string = !__in_string;
    else if (*__s == '\\' && __s[1]) ++__s;
  }
  return __s;
}
__host__ __device__ constexpr bool __alike(const char* __a, const char* __b) {
  while (*(__a = __next(__a)) == *(__b = __next(__b)) && *__a) ++__a, ++__b;
  return *__a == *__b;
}
}  // namespace __jk
