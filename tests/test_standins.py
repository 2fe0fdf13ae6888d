"""What stands in for the standard library, CUB, Thrust and PyTorch gives their values."""

import cmath
import concurrent.futures
import math

import jax.numpy as jnp
import numpy as np
import pytest
from source_support import compute

import jaxkern as jk

HEADERS = "stdio.h cstdint math.h cfloat limits limits.h assert.h type_traits algorithm utility"
STANDARD = "".join(f"#include <{name}>\n" for name in HEADERS.split(" "))
TORCH = "#include <torch/extension.h>\n"


def check(cases, before, ctype="double", rtol=0):
    np.testing.assert_allclose(compute(list(cases), before, ctype), list(cases.values()), rtol=rtol)


def test_the_c_librarys_constants_and_types(x64):
    cases = {"M_PI": math.pi, "M_SQRT1_2": 0.5**0.5, "-INFINITY": -np.inf, "NAN": np.nan}
    for name, info in [("FLT", np.finfo("float32")), ("DBL", np.finfo("float64"))]:
        cases |= {f"{name}_MAX": info.max, f"{name}_MIN": info.tiny, f"{name}_EPSILON": info.eps}
    cases |= {"INT_MIN": -(2**31), "UINT32_MAX": 2**32 - 1, "INT8_MIN": -128, "USHRT_MAX": 65535}
    cases |= {"UINT64_C(1) << 40": 2**40, "uint8_t(257)": 1, "sizeof(uintptr_t)": 8, "uint(3)": 3}
    cases |= {"std::int16_t(-5)": -5, "offsetof(float4, z)": 8, "sizeof(std::size_t)": 8}
    check(cases, STANDARD)
    check(cases, "")


def test_numeric_limits(x64):
    cases = {}
    for ctype, dtype in [
        *[("float", "float32"), ("double", "float64")],
        *[("at::Half", "float16"), ("at::BFloat16", "bfloat16")],
    ]:
        info, limits = jnp.finfo(dtype), f"std::numeric_limits<{ctype}>::"
        known = {"max": info.max, "lowest": info.min, "min": info.tiny, "epsilon": info.eps}
        known |= {"infinity": np.inf, "quiet_NaN": np.nan}
        cases |= {f"1. * {limits}{name}()": float(value) for name, value in known.items()}
    for name in ("int8", "uint16", "int32", "int64", "uint64"):
        cases[f"std::numeric_limits<{name}_t>::max()"] = float(np.iinfo(name).max)
        cases[f"std::numeric_limits<{name}_t>::lowest()"] = float(np.iinfo(name).min)
    check(cases, STANDARD + TORCH)


def test_math_algorithms_and_traits(x64):
    before = """__device__ int sorted() {
          int a[] = {5, 3, 1}; std::reverse(a, a + 3); std::swap(a[0], a[1]); std::swap(a[1], a[0]);
          return 10 * (std::lower_bound(a, a + 3, 3) - a) + (std::upper_bound(a, a + 3, 3) - a); }
        using namespace std;"""
    cases = {"std::exp(1.)": math.e, "std::abs(-1.5f)": 1.5, "std::isnan(NAN)": 1, "sorted()": 12}
    cases |= {"sqrt(2)": 2**0.5, "std::pow(2, 10)": 1024, "pow(2.f, .5)": 2**0.5, "max(1, 2)": 2}
    cases |= {"sizeof(std::sqrt(2.f))": 4, "std::min({3, 1, 2})": 1, "std::clamp(9, 0, 4)": 4}
    cases |= {"std::is_same_v<int32_t, int>": 1, "std::is_signed<unsigned>::value": 0}
    cases |= {"sizeof(conditional_t<is_floating_point_v<const float>, short, int>)": 2}
    check(cases, STANDARD + before, rtol=1e-15)


def test_a_source_may_define_the_librarys_names_itself():
    before = """#include <stdint.h>
        typedef unsigned long uint64_t; typedef int uint;
        #define M_PI 3
        constexpr float INFINITY = 5;
        namespace std { template <class, class> struct is_same { enum { value = 7 }; }; }"""
    cases = {"sizeof(uint64_t)": 8, "uint(-1)": -1, "M_PI": 3, "INFINITY": 5, "INT8_MAX": 127}
    check(cases | {"std::is_same<int, int>::value": 7}, before, "float")


def test_a_kernel_may_have_its_own_constants_and_ask_for_nvcc():
    before = """#if defined(__NVCC__) && CUDART_VERSION >= 12000
        __device__ float f() { const float M_E = 3; return M_E + ::std::min(1, 2) + sizeof(half); }
        #endif"""
    assert compute(["f()"], before) == [6]


def test_headers_override_the_stand_ins():
    headers = {"math.h": "#define M_PI 3", "torch/extension.h": "constexpr int mine = 4;"}
    assert compute(["M_PI", "mine"], "#include <math.h>\n" + TORCH, headers=headers) == [3, 4]


COMPLEX = {
    "z * w / (z - 1.f)": lambda z, w: z * w / (z - 1),
    "NS::exp(z) + NS::conj(w)": lambda z, w: cmath.exp(z) + w.conjugate(),
    "NS::sqrt(w) * NS::abs(z)": lambda z, w: cmath.sqrt(w) * abs(z),
    "NS::pow(z, 2.f) - NS::log(w) * NS::sin(z)": lambda z, w: z**2 - cmath.log(w) * cmath.sin(z),
}


@pytest.mark.parametrize(
    ("header", "ctype", "space"),
    [
        ("complex", "std::complex", "std"),
        ("thrust/complex.h", "thrust::complex", "thrust"),
        ("c10/util/complex.h", "c10::complex", "std"),
    ],
)
def test_complex_numbers(header, ctype, space):
    body = "".join(f"y[{i}] = {text.replace('NS', space)};" for i, text in enumerate(COMPLEX))
    cu = jk.Module(f"""#include <{header}>
        struct Params {{ {ctype}<float> w; }};
        template <class T> __global__ void k(const {ctype}<T>* x, Params p, {ctype}<T>* y) {{
          auto z = *x, w = p.w; {body}
        }}""")
    z, w = 0.5 + 2j, -3 - 1j
    y = cu.k(1, 1)(np.complex64([z]), {"w": w}, jk.out((len(COMPLEX),)))
    np.testing.assert_allclose(y, [f(z, w) for f in COMPLEX.values()], rtol=1e-5)


def test_the_rest_of_the_library_is_cudas():
    cases = {"std::get<1>(std::make_tuple(1, 2))": 2, "std::array<int, 3>{4, 5, 6}[2]": 6}
    cases |= {"sizeof(std::make_unsigned_t<short>)": 2, "std::make_pair(1, 8).second": 8}
    check(cases, "#include <tuple>\n#include <array>", "float")


@pytest.mark.parametrize("half", ["at::Half", "at::BFloat16"])
def test_pytorchs_halves_mix_with_other_numbers(half):
    before = f"""{TORCH} using H = {half};
        __device__ H step(H a) {{
          a += 1; a *= 0.5f; float f = 1; f += a; return a < f ? -a : a; }}"""
    cases = {"H(3) * 2": 6, "2.5f + H(1)": 3.5, "H(1) / H(4)": 0.25, "H(1) > 0.9999f": 1}
    cases |= {"H(2) >= H(3)": 0, "step(4)": -2.5, "sizeof(H(1) + 1)": 2, "sizeof(H(1) + 1.f)": 4}
    cases |= {"std::exp(H(0))": 1, "max(H(1), H(2))": 2, "sizeof(at::acc_type<H, true>)": 4}
    cases |= {"int(H(7.5f))": 7, "H(1) == 1": 1, "fabs(H(-1))": 1, "H(4097) - 4096.f": 0}
    check(cases, before, "float")


def test_pytorchs_types_are_known_as_fields():
    cu = jk.Module(f"""{TORCH} struct P {{ const at::BFloat16* x; at::Half a; }};
        __global__ void k(P p, float* y) {{ *y = float(*p.x) * p.a; }}""")
    assert cu.k(1, 1)({"x": jnp.full(1, 3, jnp.bfloat16), "a": 0.5}, jk.out(1)).tolist() == [1.5]
    with pytest.raises(jk.ArgumentError, match="float16"):
        cu.k(1, 1)({"x": jnp.ones(1, jnp.float16)}, jk.out(1))


def test_pytorchs_half_converts_to_cudas():
    cases = {"__half2float(at::Half(2))": 2, "__half2float(__half(at::Half(3)))": 3}
    check(cases | {"at::Half(__float2half(4))": 4}, TORCH, "float")


ATOMICS = jk.Module("""
#include <ATen/cuda/Atomic.cuh>
template <class T>
__global__ void add(const T* x, T* sum) { gpuAtomicAdd(sum + threadIdx.x % 3, *x); }
template <class T>
__global__ void plain(const T* x, T* sum) { atomicAdd(sum + threadIdx.x % 3, *x); }
__global__ void largest(float* top) { gpuAtomicMax(top, threadIdx.x); }
""")


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("add", d) for d in ("float32", "float16", "bfloat16", "complex64", "int8", "int64")]
    + [("plain", "float16"), ("plain", "int64")],
)
def test_pytorchs_atomics_add_every_type(kernel, dtype, x64):
    sums = ATOMICS[kernel](2, 33)(jnp.full(1, -2, dtype), jk.out((4,), dtype, fill=1))
    assert sums.tolist() == [-43, -43, -43, 1]
    assert ATOMICS.largest(1, 40)(jk.out((1,), fill=0)).tolist() == [39]


def test_a_packed_accessor_takes_an_array_with_its_shape():
    cu = jk.Module(f"""{TORCH}
        template <class T> __global__ void rows(
            const torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits> x, T* y) {{
          y[threadIdx.x] = WARP_SHFL_XOR(x[threadIdx.x % x.size(0)][2], 1);
        }}""")
    x = jnp.arange(6, dtype=jnp.float16).reshape(2, 3)
    accessor = {"data_": jk.const(x), "sizes_": x.shape, "strides_": (3, 1)}
    assert cu.rows(1, 32)(accessor, jk.out((32,))).tolist() == [5, 2] * 16


def test_pytorchs_block_sum():
    cu = jk.Module("""#include <ATen/native/cuda/block_reduce.cuh>
        __global__ void k(float* y) {
          __shared__ float partial[32];
          float sum = at::native::cuda_utils::BlockReduceSum<float>(threadIdx.x, partial);
          if (threadIdx.x == 0) *y = sum;
        }""")
    assert cu.k(1, 96)(jk.out(1)).tolist() == [sum(range(96))]


def test_gnu_spellings_of_inline_assembly():
    before = """__device__ int seven() {
        int x; __asm__ __volatile__("mov.u32 %0, 7;" : "=r"(x)); return x; }"""
    assert compute(["seven()"], before) == [7]


def test_threads_use_precompiled_headers_side_by_side():
    cu = jk.Module("#include <cuda/std/complex>\nconstexpr cuda::std::complex<float> z(N, 1);")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda n: cu.define(N=n).evaluate("z.real()"), range(3))
    assert list(results) == [0, 1, 2]


def test_kernels_that_share_cubs_precompiled_headers_keep_their_own_meaning():
    cu = jk.Module("""
        #include <cub/cub.cuh>
        __global__ void k(const int* x, int* y) {
          using Reduce = cub::BlockReduce<int, THREADS>;
          __shared__ Reduce::TempStorage storage;
          int result = Reduce(storage).Reduce(x[threadIdx.x], cub::OP());
          if (threadIdx.x == 0) *y = result;
        }""").define(OP="Max", UNUSED="cub::Sum")
    x = np.arange(64, dtype=np.int32)
    assert cu.define(THREADS=64).k(1, 64)(x, jk.out((1,))).tolist() == [63]
    with pytest.raises(jk.CompileError, match=r"(?s)line 4 of the source.*nonsense"):
        cu.define(THREADS="nonsense").k.ptx  # noqa: B018
    kernel = cu.define(THREADS=32, OP="Sum").k
    assert kernel(1, 32)(x, jk.out((1,))).tolist() == [x[:32].sum()]
    assert kernel.log == ""


def test_thrusts_iterators_and_its_algorithms_for_one_thread():
    before = """#include <thrust/iterator/counting_iterator.h>
        #include <thrust/execution_policy.h>
        #include <thrust/scan.h>
        __device__ int f(int i) {
          int a[4], b[4];
          thrust::counting_iterator<int> from(1);
          thrust::inclusive_scan(thrust::seq, from, from + 4, a);
          thrust::copy(thrust::seq, a, a + 4, b);
          thrust::exclusive_scan(thrust::device, b, b + 4, b);
          return i < 4 ? 100 * a[i] + b[i] : thrust::reduce(thrust::seq, a, a + 4) +
                 100 * (thrust::upper_bound(thrust::seq, a, a + 4, 3) - a);
        }"""
    assert compute([f"f({i})" for i in range(5)], before) == [100, 301, 604, 1010, 220]


def test_thrust_sorts_and_searches_in_one_thread():
    before = """#include <thrust/sort.h>
        __device__ int f() {
          int a[] = {2, 9, 4, 1};
          auto at = thrust::make_pair(thrust::max_element(thrust::seq, a, a + 4) - a,
                                      thrust::min_element(thrust::seq, a, a + 4) - a);
          thrust::sort(thrust::seq, a, a + 4, thrust::greater<int>());
          return 1000 * at.first + 100 * at.second + 10 * a[0] +
                 (thrust::find(thrust::seq, a, a + 4, 2) - a);
        }"""
    assert compute(["f()"], before) == [1392]


def test_pytorchs_numeric_helpers():
    before = (
        TORCH
        + "__device__ int f() { int s = 0; for (int i : c10::irange(2, 5)) s += i; return s; }"
    )
    cases = {"f()": 9, "c10::cuda::compat::max(1.f, NAN)": 1, "at::_isnan(NAN)": 1}
    cases |= {
        "at::numeric_limits<float>::lower_bound()": -np.inf,
        "c10::pi<float>": np.float32(np.pi),
    }
    cases |= {"alignof(at::native::memory::aligned_vector<float, 4>)": 16}
    check(cases, before, "float")


def test_pytorchs_float8_is_deduced_where_the_source_names_it():
    cu = jk.Module(f"""{TORCH}
        template <class T> __global__ void k(const T* x, T* y) {{
          if constexpr (std::is_same_v<T, c10::Float8_e4m3fn>)
            y[0] = x[0] * 1.1f, y[1] = std::numeric_limits<T>::lowest();
        }}""")
    x = np.array([3, 0], jnp.float8_e4m3fn)
    assert np.asarray(cu.k(1, 1)(x, jk.out(x)), np.float32).tolist() == [3.25, -448]


def test_a_tuple_has_its_size_and_its_elements():
    before = "#include <tuple>\nusing Row = std::tuple<int, double, char>;"
    cases = {"std::tuple_size<Row>::value": 3, "sizeof(std::tuple_element<1, Row>::type)": 8}
    check(cases | {"std::tuple_size_v<Row>": 3}, before, "float")
