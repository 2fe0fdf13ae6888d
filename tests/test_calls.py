"""A call means what it means in C++: default arguments, overloads and deduced pointers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import cuda_hlo

import jaxkern as jk

X = np.float32([1, 2, 3, 4])

defaults = jk.Module(r"""
#define HALF 0.5f
namespace lib {
constexpr int WIDTH = 8;
enum class Mode : short { off, on = -2 };
struct Pair { char a = 1; double b = 2.5; };
__global__ void many(float* y, int n = WIDTH < 4 ? 1 : WIDTH >> 1, const float* bias = nullptr,
                     Mode mode = Mode::on, Pair pair = {}, float2 v = make_float2(1, HALF)) {
  y[0] = n, y[1] = bias ? *bias : -1, y[2] = (int)mode, y[3] = pair.a + pair.b, y[4] = v.y;
}
}
template <class T> __global__ void scale(const T* x, T* y, T by = T(1.5), int size = sizeof(T));
template <class U> __global__ void scale(const U* x, U* y, U by, int size) {
  *y = (float)*x * (float)by + size;
}
int setting();
__global__ void hosted(int* y, int a = setting(), int b = 2) { *y = a + b; }
""")


def test_defaults_are_evaluated_in_the_kernels_own_scope():
    assert defaults.many(1, 1)(jk.out(5)).tolist() == [4, -1, -2, 3.5, 0.5]
    assert defaults.many(1, 1)(jk.out(5), 9, mode=0, bias=X).tolist() == [9, 1, 0, 3.5, 0.5]
    assert defaults.many(1, 1)(jk.out(5)).tolist() == [4, -1, -2, 3.5, 0.5]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_a_default_may_be_on_a_prototype_and_depend_on_the_template(dtype):
    x = jnp.full(1, 2, dtype)
    assert defaults.scale(1, 1)(x, jk.out(x)) == 3 + x.itemsize


def test_a_default_holds_under_vmap_and_grad():
    gradient = jax.grad(lambda x: defaults.scale(1, 1)(x, jk.out(())))
    assert jax.vmap(gradient)(X).tolist() == [1.5] * 4


def test_a_default_that_only_the_host_knows_must_be_given():
    assert defaults.hosted(1, 1)(jk.out(()), 1) == 3
    with pytest.raises(jk.ArgumentError, match=r"default of `a`, setting\(\), cannot be evaluated"):
        defaults.hosted(1, 1)(jk.out(()))
    with pytest.raises(jk.ArgumentError, match=r"missing: `y`\."):
        defaults.hosted(1, 1)(a=1)


overloads = jk.Module(r"""
namespace lib {
struct Floats { const float* p; };
struct Ints { const int* p; };
__global__ void k(const float* __restrict__ x, float* y, float by = 1) { *y = by * *x; }
__global__ void k(const int*, float* y) { *y = 2; }
__global__ void k(const float4*, float* y) { *y = 3; }
template <class T> __global__ void k(const T*, float* y) { *y = 10 + sizeof(T); }
__global__ void k(Floats, float* y) { *y = 5; }
__global__ void k(Ints, float* y) { *y = 6; }
}
__global__ void number(int* y, int) { *y = 1; }
__global__ void number(int* y, long long) { *y = 2; }
__global__ void number(int* y, float) { *y = 3; }
__global__ void number(int* y, double) { *y = 4; }
template <int N> __global__ void mixed(int* y) { *y = N; }
template <class T> __global__ void mixed(T* y) { *y = -1; }
__global__ void access(const int*, int* y, int value = 1);
__global__ void access(int*, int* y, int value = 2);
__global__ void access(const int*, int* y, int value) { *y = value; }
__global__ void access(int*, int* y, int value) { *y = value; }
""")


def test_an_overload_is_chosen_by_the_dtypes_of_arrays():
    values = X, X.astype("i4"), X.astype("i2"), {"p": X}, {"p": X.astype("i4")}, X
    assert [overloads.k(1, 1)(x, jk.out(())) for x in values] == [1, 2, 12, 5, 6, 1]


def test_an_overload_is_chosen_by_the_types_of_numbers():
    values = 1, np.int8(1), np.int64(1), np.uint32(1), np.float32(1), np.float64(1)
    assert [overloads.number(1, 1)(jk.out(()), x) for x in values] == [1, 1, 2, 2, 3, 4]
    traced = jax.jit(lambda x: overloads.number(1, 1)(jk.out(()), x))
    assert [traced(1), traced(jnp.float32(1))] == [1, 3]


def test_template_arguments_choose_an_overload():
    assert overloads.mixed[7](1, 1)(jk.out(())) == 7
    assert overloads.mixed(1, 1)(jk.out((), jnp.int32)) == -1


def test_each_overload_has_its_own_defaults():
    assert overloads.access(1, 1)(np.int32([0]), jk.out(())) == 1
    assert overloads.access(1, 1)(jk.scratch(1, jnp.int32), jk.out(())) == 2


def test_an_overload_is_batched_and_derived():
    gradient = jax.grad(lambda x: overloads.k(1, 1)(x, by=3.0, y=jk.out(())))
    assert jax.vmap(gradient)(X[:, None]).tolist() == [[3]] * 4


def test_a_call_that_fits_two_overloads_or_none_is_refused():
    with pytest.raises(jk.ArgumentError, match=r"equally well:\n.*y, float\)\n.*y, double\)\n"):
        overloads.number(1, 1)(jk.out(()), 0.1)
    with pytest.raises(jk.ArgumentError, match=r"(?s)none takes.*is long long, but got float32\[4"):
        overloads.number(1, 1)(jk.out(()), X)


def test_overloads_are_those_of_the_target():
    cu = jk.Module(r"""
    __global__ void k(const void*, float* y) { *y = 1; }
    #if __CUDA_ARCH__ >= 900
    __global__ void k(const float*, float* y) { *y = 2; }
    #endif""")

    def launch(x):
        return cu.k(1, 1)(x, jk.out(()))

    assert "_Z1kPKfPf" in cuda_hlo(launch, X, arch="sm_90a")
    assert "_Z1kPKvPf" in cuda_hlo(launch, X, arch="sm_80")


pointers = jk.Module(r"""
template <class In, class Out, class Scale = float>
__global__ void copy(In x, Out y, Scale by) { y[threadIdx.x] = by * x[threadIdx.x]; }
template <class It> __global__ void same(It x, It y) { *y = *x; }
template <class T> __global__ void value(const T* x, T by, T* y) { *y = *x * by; }
""")


def test_an_array_makes_a_bare_type_parameter_a_pointer():
    copy = jax.jit(lambda x, by: pointers.copy(1, 4)(x, jk.out(x, jnp.int32), by))
    assert copy(X, 2.0).tolist() == [2, 4, 6, 8]
    assert pointers.same(1, 1)(jk.const(X), jk.out((), X.dtype)) == 1


def test_a_deduced_pointer_is_const_unless_it_is_written():
    with pytest.raises(jk.CompileError, match="modifiable lvalue"):
        pointers.same(1, 1)(X, X)
    with pytest.raises(jk.ArgumentError, match="`x`, is not const"):
        pointers.same(1, 1)(X, jk.out(X))


def test_a_number_never_makes_a_pointer():
    assert pointers.value(1, 1)(X, jnp.float32(3), jk.out(())) == 3
    with pytest.raises(jk.ArgumentError, match="Pass one number"):
        pointers.value(1, 1)(X, X, jk.out(()))


bounded = jk.Module(r"""
template <int MOST> __global__ void __launch_bounds__(MOST) k(int* y) {
  atomicAdd(y, 1);
  atomicMax(y + 1, blockDim.x), atomicMax(y + 2, blockDim.y), atomicMax(y + 3, blockDim.z);
}""")


@pytest.mark.parametrize(
    ("most", "threads", "expected"),
    [
        (96, 100, [192, 96, 1, 1]),
        (96, (9, 9), [256, 8, 8, 1]),
        (96, (8, 8, 3), [192, 8, 8, 1]),
        (1024, 300, [512, 256, 1, 1]),
    ],
)
def test_threads_picks_a_block_within_the_launch_bounds(most, threads, expected):
    assert bounded.k[most](threads=threads)(jk.out(4, fill=0)).tolist() == expected


def test_a_block_that_is_given_is_never_changed():
    with pytest.raises(jk.LaunchError, match="__launch_bounds__ allow 96"):
        bounded.k[96](threads=512, block=256)(jk.out(4, fill=0))


def test_threads_rounds_up_to_the_clusters_that_a_kernel_declares():
    cu = jk.Module("__global__ void __cluster_dims__(2) k(int* y) { *y = 1; }")
    with jk.options(arch="sm_90a"):
        jaxpr = jax.make_jaxpr(lambda: cu.k(threads=600)(jk.out(())))()
    assert "<<<(4, 1, 1), (256, 1, 1)" in str(jaxpr)


def test_defaults_and_overloads_follow_a_condition_that_only_the_compiler_can_decide():
    cu = jk.Module(r"""
    #include <cuda_fp16.h>
    #ifdef __CUDA_FP16_TYPES_EXIST__
    #define VALUE 1
    __global__ void either(const float*, int* y) { *y = 1; }
    #else
    #define VALUE 2
    #endif
    __global__ void either(const void*, int* y) { *y = 2; }
    __global__ void either(const int*, int* y) { *y = 3; }
    __global__ void put(int* y, int value = VALUE) { *y = value; }""")
    assert cu.either(1, 1)(X, jk.out(())) == cu.put(1, 1)(jk.out(())) == 1


def test_a_binary_takes_defaults_and_overloads_from_its_declarations():
    cu = jk.Module("__global__ void k(const int* x, int* y, int by) { *y = *x * by; }")
    declarations = """
    __global__ void k(const float* x, int* y);
    __global__ void k(const int* x, int* y, int by = 3);"""
    binary = jk.load(cu.k.ptx.encode(), declarations=declarations)
    assert binary.k(1, 1)(np.int32([2]), jk.out(())) == 6
