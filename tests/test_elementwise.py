"""`jk.elementwise` broadcasts, promotes and is mapped and sharded as a `jax.numpy` function is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal
from sample_ops import assert_trees_close, launches
from support import normal

import jaxkern as jk
from jaxkern._elementwise import function, kernel

cu = jk.Module(
    r"""
template <class T> __device__ T axpy(T a, const T& x, T y) { return a * x + y; }
template <class T> __device__ T halve(T x) { return x * 0.5f; }
template <class T> __device__ T gcd(T a, T b) { return b ? gcd(b, a % b) : a; }
template <class T> __device__ bool above(T x, T limit = 1) { return x > limit; }
template <class A, class B> __device__ auto sum(A a, B b) { return a + b + 0.0; }
template <class T> __device__ float as_float(T x) { return x; }
template <class T> __device__ T twice(T x) { return T::doubled_somehow(x); }
template <class T, int N> __device__ T power(T x) {
  T y = 1;
  for (int i = 0; i < N; ++i) y *= x;
  return y;
}
namespace fixed {
__device__ float shift(float x, int lambda) { return ldexpf(x, lambda) + OFFSET; }
}
__device__ double precise(double x) { return x; }
__device__ void split(float x, float& y) { y = x; }
__device__ float twin(float x) { return x; }
__device__ double twin(double x) { return x; }
__global__ void whole(float* x) {}
""",
    defines={"OFFSET": 1, "n": 0, "x0": 0, "value": 0},  # Such macros leave jaxkern's code alone.
)
axpy = jk.elementwise(cu.axpy)


def plain(a, x, y):
    return a * x + y


@pytest.fixture
def vectors(monkeypatch):
    """Gives small arrays the kernels of large ones."""
    monkeypatch.setattr(kernel, "SMALL", 0)


@pytest.mark.parametrize(
    "shapes",
    [
        [(), (1027,), (1027,)],
        [(5, 1), (5, 8), (8,)],
        [(5, 1), (5, 7), (7,)],
        [(3, 1, 4, 1), (2, 1, 1), (3, 1, 1, 6)],
        [(2, 1, 2, 4), (1, 3, 1, 4), (1, 1, 1, 1)],
        [(), (0, 3), (3,)],
    ],
)
def test_arguments_broadcast_as_in_numpy(shapes, vectors):
    args = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_trees_close(jk.elementwise(cu.axpy)(*args), plain(*args))


def test_a_large_array_is_loaded_in_vectors_and_a_broadcast_one_is_not_copied():
    x, row = normal(257, 256), normal(256)
    compiled = axpy.lower(2.0, x, row).compile()
    assert_trees_close(compiled(2.0, x, row), 2 * x + row)
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 16
    arrays = [jnp.ones((1, 1)), x, row[None]]
    instance = function._instance(cu.axpy._function, arrays)
    ptx = kernel.mapping(instance, arrays, (kernel.VALUE,)).kernel.ptx
    assert (ptx.count("ld.global.nc.v4"), ptx.count("st.global.v4")) == (2, 1)


@pytest.mark.parametrize(
    "dtypes",
    [
        (float, "bfloat16", "bfloat16"),
        (int, "float16", "int8"),
        ("float16", "bfloat16", "int32"),
        (int, "int16", "uint8"),
        (float, "int32", "bool"),
        ("complex64", "float32", int),
    ],
)
def test_dtypes_promote_as_in_jax(dtypes, vectors):
    values = np.arange(19) % 5
    args = [dtype(3) if callable(dtype) else jnp.asarray(values, dtype) for dtype in dtypes]
    assert_trees_close(jk.elementwise(cu.axpy)(*args), jax.jit(plain)(*args), 0)


def test_64_bit_types_are_kept_and_need_x64():
    with pytest.raises(jk.ArgumentError, match=r"precise returns double.*jax_enable_x64"):
        jk.elementwise(cu.precise)(1.0)
    with jax.enable_x64(True):
        assert axpy(1e-12, np.ones(1), 1.0)[0] == 1 + 1e-12
        assert axpy(2.0, normal(2), 1.0).dtype == jnp.float32


def test_integers_become_floats_only_for_a_template_that_needs_them():
    numbers = np.int32([3, 12, 2**30 + 1])
    assert_trees_close(jk.elementwise(cu.halve)(numbers), np.float32(numbers / 2))
    assert_trees_close(jk.elementwise(cu.gcd)(numbers, 18), np.gcd(numbers, 18), 0)
    assert_trees_close(axpy(1, numbers, 1), numbers + 1, 0)
    for body, dtype in [
        ("std::sqrt(x)", np.float32),
        ("pow(x, 2)", np.float32),
        ("max(abs(x), 2) / 2", np.int32),
        ("__popc(x)", np.int32),
    ]:
        module = jk.Module(
            f"#include <cmath>\ntemplate <class T> __device__ T f(T x) {{ return {body}; }}"
        )
        assert jk.elementwise(module.f).eval_shape(numbers).dtype == dtype


def test_the_result_has_the_type_that_the_function_declares():
    x = jnp.asarray([0.5, 2], jnp.float16)
    assert_trees_close(jk.elementwise(cu.above)(x, 0.75), np.array([False, True]))
    assert_trees_close(jk.elementwise(cu.as_float)(x), np.float32([0.5, 2]))
    assert_trees_close(jk.elementwise(cu.sum)(x, np.int8(1)), np.float16([1.5, 3]))


def test_names_defaults_template_arguments_and_fixed_types():
    x = np.float32([0.5, 2])
    assert_array_equal(jk.elementwise(cu.above)(x), [False, True])
    assert_array_equal(jk.elementwise(cu.above)(limit=x, x=1), [True, False])
    assert_array_equal(jk.elementwise(cu["fixed::shift"])(np.int32([1, 3]), lambda_=2), [5, 13])
    cube = jk.elementwise(cu.power[jnp.float32, 3])
    assert_allclose(jax.jvp(cube, (x,), (x,)), [x**3, 3 * x**3])


def test_a_function_may_be_written_for_half_precision_itself():
    half = jk.Module(r"""
    #include <cuda_fp16.h>
    template <class T> __device__ T raw(T x) { __half_raw r = x; r.x ^= 0x8000; return r; }
    __device__ __half add(__half x, __half y) { return __hadd(x, y); }
    """)
    x = np.float16([1, -2])
    assert_trees_close(jk.elementwise(half.raw)(x), -x)
    assert_trees_close(jk.elementwise(half.add)(x, 0.5), x + np.float16(0.5))


def test_vmap_along_any_axes_is_one_launch():
    a, x, y = normal(3), normal(4, 3, 5), normal(5, 2)

    def mapped(f):
        return jax.vmap(jax.vmap(f, (None, 1, 0), 1), (0, 1, None))

    assert_trees_close(mapped(axpy)(a, x, y[:, :1]), mapped(plain)(a, x, y[:, :1]))
    assert launches(mapped(axpy), a, x, y[:, :1]) == 1


@pytest.mark.cpu
@pytest.mark.parametrize("mode", ["explicit", "vmap", "shard_map", "automatic"])
def test_values_and_gradients_are_right_on_a_mesh(mode):
    kind = AxisType.Auto if mode == "automatic" else AxisType.Explicit
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    args, specs = (normal(4, 1), normal(4, 6), normal(6)), (P("a"), P("a", "b"), P("b"))

    def gradients(f):
        return jax.jit(jax.grad(lambda *args: (jnp.sin(y := f(*args)).sum(), y), (0, 1, 2), True))

    f = jax.vmap(axpy, (0, 0, None)) if mode == "vmap" else axpy
    if mode == "shard_map":
        f = jax.shard_map(axpy, mesh=mesh, in_specs=specs, out_specs=P("a", "b"))
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
    compiled = gradients(f).lower(*placed).compile()
    assert_trees_close(compiled(*placed), gradients(plain)(*args))
    assert mode == "automatic" or "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: jk.elementwise(cu.whole), "takes a __device__ function.*the kernel whole"),
        (lambda: jk.elementwise(jnp.sin), "takes a __device__ function"),
        (lambda: jk.elementwise(cu.split)(1.0, 1.0), "split has float& as its parameter `y`"),
        (lambda: jk.elementwise(cu.power)(1.0), "nothing gives `N`"),
        (lambda: jk.elementwise(cu.shift)(1.0, 1.0), r"`lambda` is int, but got float32\[\]"),
        (lambda: jk.elementwise(cu.shift)(1j, 1), "`x` is float, but got complex64"),
        (lambda: axpy(1, 2), "missing a required argument: 'y'"),
        (lambda: axpy(1, [2], 3), "`x` takes an array or a number, but got a list"),
        (lambda: axpy(1, None, 3), "`x` takes an array or a number, but got None"),
        (lambda: axpy(1, 2, jax.random.key(0)), "`y` got a PRNG key"),
        (
            lambda: axpy(1, normal(2), normal(3)),
            r"broadcast.*`x` is float32\[2\], `y` is float32\[3",
        ),
    ],
)
def test_a_bad_function_or_call_says_what_is_wrong(action, message):
    with pytest.raises(jk.ArgumentError, match=message):
        action()


def test_a_function_that_does_not_compile_shows_its_own_line():
    with pytest.raises(jk.CompileError, match=r"test_elementwise.py:\d+(.|\n)*doubled_somehow"):
        jax.eval_shape(jk.elementwise(cu.twice), 1.0)
    with pytest.raises(jk.CompileError, match="twin is overloaded"):
        jk.elementwise(cu.twin)
