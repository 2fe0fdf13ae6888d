"""jk.fft says what is wrong with a call or a callback, in the user's terms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fft_support import light

import jaxkern as jk
from jaxkern.fft import Load, Store

cu = jk.Module(r"""
__global__ void kernel(float* y) {}
__device__ float nothing() { return 0; }
__device__ float by_float(float t) { return t; }
__device__ void silent(size_t i) {}
__device__ float4 quad(size_t i) { return {}; }
__device__ float three(void* data, size_t offset, void* info) { return 0; }
__device__ float four(void* data, size_t offset, void* info, void* shared) { return 0; }
__device__ float by_reference(size_t i, int& n) { return n; }
__device__ float narrow(int i) { return i; }
__device__ double wide(size_t i) { return i; }
__device__ float counting(size_t i, int* calls) { return ++*calls; }
__device__ float2 returning(size_t i, float2 v) { return v; }
__device__ void reading(size_t i, float2 v, const float* x) {}
__device__ void in_double(size_t i, double2 v, float* y) { y[i] = v.x; }
""")
X = np.ones((2, 8), np.float32)
Y = jk.out((2, 5), jnp.float32)


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda: Load(cu.kernel), "takes a __device__ function.*got a __global__"),
        (lambda: Load("code"), "takes a __device__ function of a jk.Module"),
        (
            lambda: Load(cu.nothing),
            r"float nothing\(\)\n  has too few.*`T load\(size_t i, \.\.\.\)`",
        ),
        (lambda: Load(cu.by_float), "has float where a load has its integer index"),
        (lambda: Load(cu.silent), "returns void, but T must be float, double, float2"),
        (lambda: Load(cu.quad), "returns float4"),
        (lambda: Load(cu.three, X), "lacks the parameters of a load for cuFFT"),
        (lambda: Load(cu.four, X, X, X), "takes its data and optionally `callerInfo`"),
        (lambda: Load(cu.by_reference, 1), "`int& n`, which is no pointer, number or struct"),
        (lambda: Load(cu.narrow), r"no array to take the input's shape from.*shape="),
        (lambda: Load(cu.narrow, shape=(2**22, 1024)), "int, too narrow.*size_t"),
        (lambda: Load(cu.narrow, shape=(2.0, 8)), "shape of jk.fft.Load must be ints"),
        (lambda: Load(cu.wide, shape=8), "float64, which needs jax_enable_x64"),
        (lambda: Load(cu.counting, jk.out(1), shape=8), "output for `calls`.*must be pure"),
        (lambda: Load(light.scaled, X), "after its index, takes 2 arguments.*missing: `a`"),
        (lambda: Load(light.scaled, X, b=1), "no parameter `b`. The names are x, a"),
        (lambda: Load(light.real, X.astype("f2")), "parameter 2, `x`, points to float.*float16"),
        (lambda: Load(light.pair, X.astype("c8")), "rfft takes real input, but got complex64"),
    ],
)
def test_a_wrong_load_is_explained(load, message):
    with pytest.raises(jk.ArgumentError, match=f"(?s){message}"):
        jk.fft.rfft(load())


@pytest.mark.parametrize(
    ("store", "message"),
    [
        (lambda: light.power, "store takes a jk.fft.Store"),
        (lambda: Store(cu.silent), r"too few parameters for a store.*`void store\(size_t i, T"),
        (lambda: Store(cu.returning), "returns float2, but a store writes its outputs"),
        (lambda: Store(cu.reading, X), r"has no output.*jk.out"),
        (lambda: Store(cu.in_double, Y), "double2, but this rfft gives complex64.*as float2"),
        (lambda: Store(light.keep_real, Y), "values of float, but this rfft gives complex64"),
        (lambda: Store(light.power, X), "parameter 3, `y`, is not const.*jk.inout"),
    ],
)
def test_a_wrong_store_is_explained(store, message):
    with pytest.raises(jk.ArgumentError, match=f"(?s){message}"):
        jk.fft.rfft(X, store=store())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.fft.fft(X, norm="unit"), 'norm must be "backward", "ortho" or "forward"'),
        (lambda: jk.fft.fft(X, 0), r"lengths must be positive, but are \(0,\)"),
        (lambda: jk.fft.irfft(X[:, :1]), "lengths must be positive"),
        (lambda: jk.fft.fft(X, axis=2), r"shape \(2, 8\) has no axes \(2,\)"),
        (lambda: jk.fft.fftn(X, axes=(1, -1)), "repeat"),
        (lambda: jk.fft.fftn(X, (4,), (0, 1)), "Give one each"),
        (lambda: jk.fft.fft(Load(light.real, X), axis=0), "last one, two or three axes"),
        (lambda: jk.fft.rfftn(Load(light.real, X), axes=(1, 0)), "last one, two or three axes"),
        (lambda: jk.fft.fftn(Load(light.real, X, shape=(2,) * 4)), "last one, two or three axes"),
    ],
)
def test_wrong_lengths_axes_and_norms_are_value_errors_too(call, message):
    with pytest.raises(jk.ArgumentError, match=message) as caught:
        call()
    assert isinstance(caught.value, ValueError)


def test_the_input_is_an_array_and_lengths_are_static():
    with pytest.raises(jk.ArgumentError, match=r"array of numbers or a jk.fft.Load.*a list"):
        jk.fft.fft([1, 2])
    with pytest.raises(jk.ArgumentError, match="Pass it as store="):
        jk.fft.fft(Store(light.power, Y))
    with pytest.raises(jk.ArgumentError, match="lengths must be ints that are known when tracing"):
        jax.jit(jk.fft.fft)(X, 8)


def test_an_empty_transform_refuses_an_output_that_nothing_would_write():
    with pytest.raises(jk.LaunchError, match=r"(?s)nothing would write `y`.*fill"):
        jk.fft.rfft(X[:0], store=Store(light.power, Y))


def test_a_compile_error_shows_the_users_line():
    broken = jk.Module("__device__ float load(size_t i, const float* x) {\n  return x[j];\n}")
    with pytest.raises(jk.CompileError, match=r'(?s)"j" is undefined.*return x\[j\]') as caught:
        jk.fft.rfft(Load(broken.load, X))
    assert "jk_" not in str(caught.value)


def test_a_function_that_is_never_defined_is_a_compile_error():
    broken = jk.Module("""__device__ float elsewhere(float);
    __device__ float load(size_t i, const float* x) { return elsewhere(x[i]); }""")
    with pytest.raises(jk.CompileError, match="elsewhere"):
        jk.fft.rfft(Load(broken.load, X))


def test_types_that_depend_on_the_architecture_are_refused():
    module = jk.Module("""
    #if __CUDA_ARCH__ >= 900
    __device__ float load(size_t i, long long n) { return n; }
    #else
    __device__ float load(size_t i, int n) { return n; }
    #endif""")
    with jk.options(arch="sm_90a"):
        traced = jax.jit(lambda: jk.fft.rfft(Load(module.load, 1, shape=8))).trace()
    with pytest.raises(jk.CompileError, match="depend on the architecture"):
        traced.lower(lowering_platforms=("cpu",))
