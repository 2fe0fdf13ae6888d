"""Bad arguments and launch sizes raise when tracing, and say what to do."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import cuda_hlo

import jaxkern as jk

cu = jk.Module(r"""
__global__ void scale(const float* x, float a, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = a * x[i];
}
template <class T> __global__ void take(T value, int* y) { *y = sizeof(value); }
template <class T> __global__ void point(const T* x, int* y) { *y = 0; }
__global__ void untyped(void* y) {}
__global__ void __launch_bounds__(128) bounded(int* y) { *y = 0; }
__global__ void tiled(float* y) {
  __shared__ float tile[1024];
  tile[threadIdx.x] = 1;
  __syncthreads();
  *y = tile[1];
}
__global__ void by_arch(
#if __CUDA_ARCH__ >= 900
    float* y
#else
    int* y
#endif
) { *y = 1; }
__device__ float twice(float x) { return 2 * x; }
""")
X = np.ones(4, np.float32)


def raises(error, *fragments):
    return pytest.raises(error, match="(?s)" + ".*".join(map(re.escape, fragments)))


def test_errors_are_ours_and_of_the_builtin_kind():
    assert issubclass(jk.ArgumentError, TypeError) and issubclass(jk.LaunchError, ValueError)
    for error in (jk.ArgumentError, jk.LaunchError, jk.CompileError, jk.ToolchainError):
        assert issubclass(error, jk.Error)


def test_an_error_shows_the_signature_the_parameter_and_the_fix():
    with pytest.raises(jk.ArgumentError) as caught:
        cu.scale(1, 4)(X.astype(np.float16), 2.0, jk.out(X), 4)
    assert str(caught.value).splitlines() == [
        "scale(const float* x, float a, float* y, int n)",
        "  parameter 1, `x`, points to float, but got float16[4].",
        "  Cast it with x.astype(jnp.float32), or make the kernel a template.",
    ]
    assert (cu.scale(1, 4)(X, 2.0, jk.out(X), 4) == 2).all()


@pytest.mark.parametrize(
    ("changes", "fragments"),
    [
        (dict(x=np.ones(4)), ["`x`", "float64[4]", "astype"]),
        (dict(x=X.astype(">f4")), ["`x`", ">f4"]),
        (dict(x=[1.0]), ["`x`", "a list", "JAX or NumPy array"]),
        (dict(x=1.0), ["`x`", "is a pointer", "the float 1.0"]),
        (dict(x=jax.ShapeDtypeStruct((4,), "f")), ["`x`", "jk.out"]),
        (dict(x=jk.out(X)), ["`x`", "cannot write", "order of the arguments"]),
        (dict(y=X), ["`y`", "jk.inout(y)", "jk.const(y)"]),
        (dict(y=jk.out(X, jnp.int32)), ["`y`", "points to float", "int32[4]"]),
        (dict(y=jk.out(X, fill="0")), ["`y`", "fill", "'0'"]),
        (dict(y=jk.out(X, fill=1e39)), ["`y`", "does not fit"]),
        (dict(y=jk.out(X, fill=np.ones(3))), ["`y`", "does not broadcast"]),
        (dict(a=X), ["`a`", "float32[4]", "one number"]),
        (dict(a=None), ["`a`", "got None"]),
        (dict(a=1j), ["`a`", "real part"]),
        (dict(a=jnp.complex64(1)), ["`a`", "real part"]),
        (dict(a=jk.out(X)), ["`a`", "Only a pointer"]),
        (dict(a=1e39), ["`a`", "does not fit", "inf"]),
        (dict(a=1e-60), ["`a`", "does not fit", "0.0"]),
        (dict(a=10**400), ["`a`", "does not fit"]),
        (dict(n=4.0), ["`n`", "is int", "the float 4.0", "//"]),
        (dict(n=2**31), ["`n`", "2147483648", "does not fit"]),
        (dict(n=jnp.float32(4)), ["`n`", "float32[]", "static_argnames"]),
        (dict(m=4), ["no parameter `m`", "x, a, y, n"]),
    ],
)
def test_a_bad_argument_is_named(changes, fragments):
    with raises(jk.ArgumentError, *fragments):
        cu.scale(1, 4)(**{"x": X, "a": 2.0, "y": jk.out(X), "n": 4, **changes})


def test_the_wrong_number_of_arguments_is_explained():
    with raises(jk.ArgumentError, "takes 4 arguments, but got 2", "missing: `y`, `n`"):
        cu.scale(1, 4)(X, 2.0)
    with raises(jk.ArgumentError, "takes 4 arguments, but got 5"):
        cu.scale(1, 4)(X, 2.0, jk.out(X), 4, 4)
    with raises(jk.ArgumentError, "`x` twice"):
        cu.scale(1, 4)(X, 2.0, jk.out(X), 4, x=X)


@pytest.mark.parametrize(
    ("ctype", "value"),
    [("unsigned", -1), ("bool", 2), ("short", 40000), ("long long", 2**63), (jnp.float16, 1e5)],
)
def test_a_scalar_that_does_not_fit_is_refused(ctype, value):
    with raises(jk.ArgumentError, "`value`", "does not fit"):
        cu.take[ctype](1, 1)(value, jk.out(()))


def test_a_python_float_is_not_rounded_on_its_way_to_a_double():
    def f(value):
        return cu.take["double"](1, 1)(value, jk.out(()))

    with raises(jk.ArgumentError, "already rounded", "static_argnames"):
        jax.jit(f)(0.1)
    assert jax.jit(f)(jnp.float32(0.1)) == jax.jit(f, static_argnames="value")(0.1) == 8


@pytest.mark.parametrize(
    ("ctype", "x", "fragment"),
    [
        ("int", np.ones(4, np.uint32), "points to int, but got uint32[4]"),
        ("bool", np.ones(4, np.uint8), "points to bool"),
        ("unsigned char", np.ones(4, np.int8), "int8[4]"),
        ("float", np.ones(4, np.complex64), "complex64[4]"),
        (jnp.float16, np.ones(4, jnp.bfloat16), "bfloat16[4]"),
        ("float4", np.ones(6, np.float32), "multiple of 4 elements"),
        ("float4", np.ones(4, np.int32), "int32[4]"),
        ("float3", np.ones(3, np.complex64), "complex64[3]"),
        ("double", np.ones(4), "jax_enable_x64"),
        ("long long", np.ones(4, np.int32), "jax_enable_x64"),
        ("void", np.ones(4, np.int64), "jax_enable_x64"),
        ("void", np.ones(4, jnp.int4), "whole bytes"),
        ("void", np.array(["a"]), "JAX dtype"),
        ("float*", np.ones(4, np.uint32), "cannot hold addresses"),
    ],
)
def test_an_array_is_never_cast(ctype, x, fragment):
    with raises(jk.ArgumentError, "`x`", fragment):
        cu.point[ctype](1, 1)(x, jk.out(()))


def test_an_output_for_void_needs_a_dtype_that_jax_allows():
    with raises(jk.ArgumentError, "jk.out(shape, dtype)"):
        cu.untyped(1, 1)(jk.out(4))
    with raises(jk.ArgumentError, "jax_enable_x64"):
        cu.untyped(1, 1)(jk.out(4, np.float64))


@pytest.mark.parametrize(
    ("make", "fragment"),
    [
        (lambda: jk.out((2, -1)), "negative"),
        (lambda: jk.out((2.5,)), "must be ints"),
        (lambda: jk.out(2, 3), "A shape is one tuple"),
        (lambda: jk.inout((2, 3)), "takes a JAX or NumPy array"),
        (lambda: jk.const(None), "takes a JAX or NumPy array"),
        (lambda: jk.inout(jax.new_ref(jnp.ones(2))), "ref[...]"),
        (lambda: cu.scale(1, 1)(jax.new_ref(jnp.ones(2)), 1, None, 0), "ref[...]"),
        (lambda: cu.take[1.5], "template argument"),
        (lambda: cu.twice(1, 1), "jk.elementwise"),
        (lambda: cu.scale(1, 1, symbols=[X]), "symbols maps names"),
        (lambda: jk.options(arch="hopper").__enter__(), "sm_90a"),
        (lambda: jk.ctype("no such dtype"), "Expected a dtype"),
    ],
)
def test_misuse_of_the_small_functions_is_explained(make, fragment):
    with raises(jk.ArgumentError, fragment):
        make()


@pytest.mark.parametrize(
    ("config", "fragments"),
    [
        (dict(), ["either a grid or threads=", "neither"]),
        (dict(grid=1, threads=4), ["both"]),
        (dict(grid=1), ["no block"]),
        (dict(grid=1, block=0), ["block must be at least 1"]),
        (dict(grid=-1, block=1), ["grid must be at least 0"]),
        (dict(grid=4 / 2, block=1), ["takes ints", "//"]),
        (dict(grid=True, block=1), ["takes ints"]),
        (dict(grid=(1, 1, 1, 1), block=1), ["one to three"]),
        (dict(grid=X, block=1), ["second call"]),
        (dict(grid=1, block=(32, 33)), ["1056 threads", "at most 1024"]),
        (dict(grid=1, block=(1, 1, 65)), ["65 in z", "at most 64"]),
        (dict(grid=(1, 65536), block=1), ["65536 in y", "at most 65535"]),
        (dict(grid=2**31, block=1), ["2147483648 in x"]),
        (dict(grid=1, block=1, shared=-1), ["shared must be at least 0"]),
        (dict(grid=1, block=1, shared=2**20), ["1048576 bytes of shared memory", "allows"]),
        (dict(grid=0, block=1), ["empty", "`y`", "fill"]),
    ],
)
def test_a_bad_launch_says_what_was_asked_and_what_is_allowed(config, fragments):
    with raises(jk.LaunchError, "scale", *fragments):
        cu.scale(**config)(X, 2.0, jk.out(X), 4)


def test_a_traced_grid_names_static_argnames():
    with raises(jk.LaunchError, "traced", "static_argnames"):
        jax.jit(lambda n: cu.scale(threads=n)(X, 2.0, jk.out(X), 4))(4)


def test_launch_bounds_are_checked():
    with raises(jk.LaunchError, "256 threads", "__launch_bounds__ allow 128"):
        cu.bounded(threads=4, block=256)(jk.out(()))


def test_static_shared_memory_counts_towards_the_limit():
    with raises(jk.LaunchError, "4096 static"):
        cu.tiled(1, 32, jk.device().max_shared)(jk.out(()))


def test_an_unknown_function_lists_those_present():
    with raises(jk.Error, "no function `scal`", "Did you mean `scale`", "bounded"):
        cu["scal"]
    assert not hasattr(cu, "scal")


def test_types_that_differ_between_targets_are_refused():
    with jk.options(arch="sm_90a"):
        traced = jax.jit(lambda: cu.by_arch(1, 1)(jk.out(()))).trace()
    with raises(jk.CompileError, "depend on the architecture", "float*", "int*"):
        traced.lower(lowering_platforms=("cpu",))


@pytest.mark.cpu
def test_lowering_for_cuda_without_a_gpu_asks_for_an_arch():
    def f():
        return cu.bounded(1, 1)(jk.out(()))

    with raises(jk.Error, "no GPU", "jk.options(arch="):
        jax.jit(f).trace().lower(lowering_platforms=("cuda",))
    assert "jaxkern_launch_v1" in cuda_hlo(f)


def test_other_platforms_are_pointed_to_a_reference():
    with raises(jk.Error, "reference="):
        jax.jit(lambda: cu.bounded(1, 1)(jk.out(()))).trace().lower(lowering_platforms=("tpu",))


@pytest.mark.cpu
@pytest.mark.parametrize("config", [dict(cooperative=True), dict(cluster=2)])
def test_what_needs_a_gpu_points_to_the_reference(config):
    with raises(jk.LaunchError, "needs a GPU", "reference=", "use_reference"):
        cu.bounded(2, 1, **config)(jk.out(()))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: cu.scale(X, 2.0, jk.out(X), 4),
        lambda: cu.untyped(jk.out(X)),
        lambda: cu.scale((1,), (4,), (X, 2.0, jk.out(X), 4)),
        lambda: cu.scale[1, 4],
    ],
)
def test_a_launch_in_the_style_of_another_library_shows_ours(mistake):
    with pytest.raises(jk.Error, match=r"\(grid, block\)\(arguments\)"):
        mistake()


def test_a_numpy_fill_that_would_wrap_around_is_refused():
    launch = cu.untyped(1, 1)
    assert launch(jk.out(2, np.int8, fill=np.array([-128, 127]))).tolist() == [-128, 127]
    with pytest.raises(jk.ArgumentError, match="300, which does not fit in -128 to 127"):
        launch(jk.out(2, np.int8, fill=np.array([1, 300])))


@pytest.mark.parametrize("image", [X, jk.const(X)], ids=["bare", "marked"])
def test_an_array_for_a_texture_is_told_what_to_do(image):
    sampler = jk.Module("__global__ void k(cudaTextureObject_t image, float* y) {}")
    with raises(jk.ArgumentError, "texture or surface", "const T* __restrict__"):
        sampler.k(1, 1)(image, jk.out(()))
