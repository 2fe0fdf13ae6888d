"""A source computes what it does when nvcc compiles it."""

import pytest
from against_nvcc import Case, differences, random_case

from jaxkern._toolchain import toolkit

pytestmark = pytest.mark.skipif(toolkit.major_version() < 13, reason="its wheel has no nvcc")

CASES = {
    "macros": Case(
        r"""
        #include <assert.h>
        __device__ int counted() { int n = 0; assert(++n); return n; }
        #define NDEBUG
        #include <cassert>
        __device__ int silent() { int n = 0; assert(++n); return n; }
        #undef NDEBUG
        #include <assert.h>
        __device__ int again() { int n = 0; assert(++n); return n; }
        #define STEP 1
        #pragma push_macro("STEP")
        #undef STEP
        #define STEP 2
        #pragma pop_macro("STEP")
        #define fabsf(x) fabsf((x) + STEP)
        #define BOTH __device__ float shifted(float x) { return fabsf(x); } \
          void go() { cudaFree(0); }
        BOTH
        """,
        [
            "counted()",
            "silent()",
            "again()",
            "shifted(f)",
            "A + B + C",
            "signbit(-d)",
            "isinf(-1 / (d - d))",
        ],
        ("-DA=2,B", "-D", "C=4"),
    ),
    "includes": Case(
        '#include <config.h>\n#include "lib/a.h"\n#include "torch/own.h"\n#include <order.h>',
        ["ANGLED", "QUOTED", "OWN", "ORDER"],
        ("-isystem", "FOLDER/system", "-IFOLDER/inc"),
        {
            "config.h": "#define ANGLED 1",
            "inc/config.h": "#define ANGLED 2",
            "inner.h": "#define QUOTED 1",
            "inc/inner.h": "#define QUOTED 2",
            "inc/lib/a.h": '#include "inner.h"',
            "torch/own.h": "#define OWN 3",
            "system/order.h": "#define ORDER 1",
            "inc/order.h": "#define ORDER 2",
        },
    ),
    "dialect": Case(
        """
        #include <cwchar>
        #include <libgen.h>
        #include <cuda.h>
        #include <cstdio>
        #include <string>
        #include <stdint.h>
        __device__ uint32_t early() { return -1; }
        typedef unsigned int uint32_t;
        #define UNROLL #pragma unroll
        const float kHalf = 0.1f;
        static const double kTwice = 2 * kHalf, kMore = kTwice / 3;
        struct Point { int a, b; };
        struct Job { char c; std::string* name; CUstream stream; FILE* log = nullptr; int n; };
        struct Law { virtual void load(std::string& name) = 0; int n; };
        struct Spring : Law { void load(std::string& name) override; float k; };
        __host__ __device__ int both(int n);
        __host__ int both(int n) { return n + 1; }
        __device__ Point moved(int n) { return (Point){n, n + 1}; }
        __device__ int total(size_t n) {
          register int sum = 0;
          dim3 size{n};
          UNROLL
          for (int j = 0; j < 3; ++j) sum += size.x;
          __typeof__((sum)) copy = sum++;
          return copy;
        }
        """,
        [
            *["early()", "kTwice", "kMore", "moved(i).b", "total(u)"],
            *["offsetof(Job, n)", "sizeof(Job)", "sizeof(Spring)", "both(i)"],
            *["__builtin_sqrt(f)", "__builtin_sqrtf(d)", "sizeof(u_long) + sizeof(__uint32_t)"],
        ],
    ),
    "thrust": Case(
        """
        #include <thrust/random.h>
        __device__ thrust::default_random_engine after(unsigned seed, int n) {
          thrust::default_random_engine engine(seed);
          engine.discard(n);
          return engine;
        }
        template <class Law> __device__ double draw(Law law, unsigned seed, int n) {
          auto engine = after(seed, n);
          return law(engine);
        }
        """,
        [
            *["after(0, 0)()", "after(~u, 12345)()", "thrust::minstd_rand0(u)()"],
            "draw(thrust::uniform_real_distribution<float>(0, 1), u, 7)",
            "draw(thrust::uniform_int_distribution<int>(-5, 900), u, 8)",
        ],
    ),
    "libraries": Case(
        """
        #include <algorithm>
        #include <complex>
        #include <cstdint>
        #include <cuda/std/cstdint>
        #include <cuda_pipeline.h>
        #include <limits>
        struct Sample { float weight; std::complex<float> z; };
        __device__ int kind(long) { return 1; }
        __device__ int kind(long long) { return 2; }
        """,
        [
            *["sizeof(Sample)", "alignof(std::complex<double>)", "kind(int64_t())"],
            *["kind(cuda::std::int64_t())", "std::min(int64_t(i), 1L)", "sizeof(int_fast32_t)"],
            *["std::numeric_limits<long double>::is_signed", "sqrt(pow(f * 1e20f, 2))"],
        ],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_collected_sources(name, tmp_path):
    assert differences(CASES[name], tmp_path) == {}


@pytest.mark.parametrize("seed", range(3))
def test_random_sources(seed, tmp_path):
    assert differences(random_case(seed), tmp_path) == {}
