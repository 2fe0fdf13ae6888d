"""`jk.from_cupy`, and jaxkern's binaries in CuPy. Only the comparisons with CuPy need a GPU."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import gpu_launches, normal

import jaxkern as jk

cupy = pytest.importorskip("cupy")
jit = pytest.importorskip("cupyx.jit")

SOURCE = r"""
#include <cupy/complex.cuh>
__constant__ float gain[2];
extern "C" __global__ void axpy(const float* x, float a, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += FACTOR * a * x[i];
}
extern "C" __global__ void rotate(const complex<float>* x, complex<float> z, complex<float>* y) {
  y[threadIdx.x] = conj(x[threadIdx.x]) * z;
}
extern "C" __global__ void amplify(const float* x, float* y) { y[0] = gain[1] * x[0]; }
namespace ns {
template <class T, int N> __global__ void power(const T* x, T* y) {
  T product = 1;
  for (int k = 0; k < N; ++k) product *= x[threadIdx.x];
  y[threadIdx.x] = product;
}
}
"""
OPTIONS = ("-DFACTOR=2", "--std=c++17")
NAMES = ["ns::power<float, 2>", "ns::power<complex<float>, 3>"]
raw = cupy.RawModule(code=SOURCE, options=OPTIONS, name_expressions=NAMES)
cu = jk.from_cupy(raw)


def rawkernel(function, **options):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # "is experimental"
        return jit.rawkernel(**options)(function)


def complexes(*shape):
    return normal(*shape) + 1j * normal(*shape, seed=1)


def test_a_raw_kernel_runs_under_jit_and_vmap_with_traced_scalars():
    kernel = jk.from_cupy(cupy.RawKernel(SOURCE, "axpy", OPTIONS))
    axpy = jax.jit(jax.vmap(lambda x, a, y: kernel(threads=x.size)(x, a, jk.inout(y), x.size)))
    x, a, y = normal(3, 50), normal(3), normal(3, 50, seed=1)
    np.testing.assert_allclose(axpy(x, a, y), y + 2 * a[:, None] * x, atol=1e-5)
    assert "callback" not in axpy.lower(x, a, y).as_text()
    with pytest.raises(jk.ArgumentError, match="`x`, points to float, but got float16"):
        kernel(1, 1)(x.astype(np.float16), 1, jk.out(x), 1)


def test_cupy_s_complex_numbers_match_complex_arrays_and_scalars():
    x = complexes(8)
    np.testing.assert_allclose(cu.rotate(1, 8)(x, 2j, jk.out(x)), x.conj() * 2j, rtol=1e-6)
    with pytest.raises(jk.ArgumentError, match="but got float32"):
        cu.rotate(1, 8)(x.real, 2j, jk.out(x))


def test_templates_go_by_name_expression_or_by_arguments():
    x, z = normal(8), complexes(8)
    for kernel in cu[NAMES[0]], cu.power[jnp.float32, 2]:
        np.testing.assert_allclose(kernel(1, 8)(x, jk.out(x)), x**2, rtol=1e-6)
    for kernel in cu[NAMES[1]], cu.power[jnp.complex64, 3]:
        np.testing.assert_allclose(kernel(1, 8)(z, jk.out(z)), z**3, rtol=1e-5)


def test_a_raw_module_may_hold_a_path(tmp_path):
    (tmp_path / "k.ptx").write_text(cu.axpy.ptx)
    module, x = jk.from_cupy(cupy.RawModule(path=str(tmp_path / "k.ptx"))), normal(8)
    y = module.axpy(1, 8)(x, np.float32(2), jk.out(x, fill=0), np.int32(8))
    np.testing.assert_array_equal(y, 4 * x)


@pytest.mark.gpu
def test_the_kernels_that_cupy_hands_out_give_cupy_s_results():
    tiny = np.float32([1e-20, 3])  # CuPy flushes the square of the first to zero.
    for name, x in zip(NAMES, (tiny, complexes(2)), strict=True):
        theirs, y = raw.get_function(name), cupy.empty(2, x.dtype)
        theirs((1,), (2,), (cupy.asarray(x), y))
        for kernel in jk.from_cupy(theirs), jk.Kernel.from_pointer(theirs.kernel):
            np.testing.assert_allclose(kernel(1, 2)(x, jk.out(x)), y.get(), rtol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cubin", "ptx"])
def test_jaxkern_s_binaries_run_in_cupy_and_come_back(tmp_path, kind):
    image, path, x = getattr(cu.axpy, kind), tmp_path / f"k.{kind}", normal(8)
    path.write_bytes(image if kind == "cubin" else image.encode())
    theirs, y = cupy.RawModule(path=str(path)).get_function(cu.axpy.symbol), cupy.zeros(8, "f")
    theirs((1,), (8,), (cupy.asarray(x), np.float32(2), y, np.int32(8)))
    np.testing.assert_array_equal(y.get(), 4 * x)
    ours = jk.from_cupy(theirs)(1, 8)(x, np.float32(2), jk.out(x, fill=0), np.int32(8))
    np.testing.assert_array_equal(ours, 4 * x)


@pytest.mark.gpu
def test_a_variable_that_was_filled_in_cupy_is_never_read_as_zero():
    module, x = cupy.RawModule(code=SOURCE, options=("-DFACTOR=1",)), np.float32([2])
    assert jk.from_cupy(module).amplify(1, 1)(x, jk.out(x)) == 0
    cupy.ndarray(2, "f", module.get_global("gain"))[:] = 3
    cupy.cuda.Device().synchronize()
    for kernel in jk.from_cupy(module).amplify, jk.from_cupy(module.get_function("amplify")):
        with pytest.raises(jk.ArgumentError, match=r'symbols={"gain": array}'):
            kernel(1, 1)(x, jk.out(x))
        assert kernel(1, 1, symbols={"gain": np.float32([0, 3])})(x, jk.out(x)) == 6


@pytest.mark.gpu
def test_enable_cooperative_groups_launches_cooperatively():
    code = """#include <cooperative_groups.h>
    extern "C" __global__ void swap(int* staged, int* y) {
      staged[blockIdx.x] = blockIdx.x;
      cooperative_groups::this_grid().sync();
      y[blockIdx.x] = staged[gridDim.x - 1 - blockIdx.x];
    }"""
    kernel = jk.from_cupy(cupy.RawKernel(code, "swap", enable_cooperative_groups=True))
    np.testing.assert_array_equal(kernel(50, 1)(jk.scratch(50), jk.out(50)), np.arange(50)[::-1])


def square(x):
    return x * x


square = rawkernel(square, device=True)


def row_norms(x, scale, y):
    row = jit.grid(1)
    if row < x.shape[0]:
        total = scale * 0
        for column in range(x.shape[1]):
            total += x[row, column] * x[row, column]
        y[row] = scale * total


def total(x, y):
    staged = jit.shared_memory(np.float32, 32)
    staged[jit.threadIdx.x] = square(x[jit.threadIdx.x])
    jit.syncthreads()
    y[()] = staged[0] + staged[31]


def count(x, bins):
    if jit.grid(1) < x.size:
        jit.atomic_add(bins, x[jit.grid(1)], 1)


def norms(x, scale, kernel=jk.from_cupy(rawkernel(row_norms))):  # noqa: B008
    return kernel(threads=len(x), block=32)(x, scale, jk.out(len(x), x.dtype))


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 0.5), ("int32", 3), ("float16", 2.0)])
def test_a_python_kernel_takes_its_types_and_shapes_from_its_arguments(dtype, scale):
    x = (normal(2, 5, 7) * 2).astype(dtype)
    expected = scale * (x.astype(float) ** 2).sum(-1)
    np.testing.assert_allclose(norms(x[0], scale), expected[0], rtol=2e-3)
    batched = jax.jit(jax.vmap(norms, (0, None)))(x, scale)
    np.testing.assert_allclose(batched, expected, rtol=2e-3)


def test_a_python_kernel_may_use_device_functions_shared_memory_and_0_d_outputs():
    x = normal(32)
    y = jk.from_cupy(rawkernel(total))(1, 32)(x, y=jk.out((), x.dtype))
    np.testing.assert_allclose(y, x[0] ** 2 + x[31] ** 2, rtol=1e-6)


def test_a_python_kernel_may_not_write_a_bare_array():
    launch = jk.from_cupy(rawkernel(count))(1, 32)
    x, bins = np.int32([0, 2, 2]), np.zeros(3, np.int32)
    np.testing.assert_array_equal(launch(x, jk.inout(bins)), [1, 0, 2])
    with pytest.raises(jk.ArgumentError, match=r"(?s)`bins`, is not const.*jk.inout\(bins\)"):
        launch(x, bins)


@pytest.mark.gpu
def test_a_python_kernel_gives_cupy_s_result_and_vmaps_in_one_launch():
    x, y = normal(3, 40, 7), cupy.empty(40, "f")
    rawkernel(row_norms)[2, 32](cupy.asarray(x[2]), 0.5, y)
    launches, ours = gpu_launches(jax.vmap(lambda x: norms(x, 0.5)), x)
    assert launches == 1
    np.testing.assert_allclose(ours[2], y.get(), rtol=1e-6)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda k, x: k(1, 1)(x, jk.out(3)), "`bins` has no dtype"),
        (lambda k, x: k(1, 1)(x), "missing a required argument: 'bins'"),
        (lambda k, x: k(1, 1)(1, jk.out(x)), r"(?s)CuPy cannot translate count.*x\.size"),
        (lambda k, x: k[1, 32], r"count\(grid, block\)"),
        (lambda k, x: k.ptx, "no code until a launch"),
        (lambda k, x: jk.from_cupy(square), "is a device function"),
        (lambda k, x: jk.from_cupy(cupy.add), "takes a cupy.RawKernel"),
        (lambda k, x: jk.from_cupy(cupy.RawKernel(SOURCE, "axby")), "Did you mean `axpy`"),
    ],
)
def test_mistakes_are_explained(use, message):
    with pytest.raises(jk.Error, match=message):
        use(jk.from_cupy(rawkernel(count)), np.int32([0]))


@pytest.mark.parametrize(
    "make", [cupy.RawKernel, lambda code, name, **more: cupy.RawModule(code=code, **more)]
)
def test_translate_cucomplex_gives_cucomplex_its_operators(make):
    source = """#include <cuComplex.h>
    extern "C" __global__ void k(const cuComplex* z, cuComplex* y) { *y = *z * cuConjf(*z); }"""
    found = jk.from_cupy(make(source, "k", translate_cucomplex=True))
    z = jnp.array([3 + 4j])
    assert getattr(found, "k", found)(1, 1)(z, jk.out(z)).tolist() == [25]


def test_a_source_keeps_the_meaning_that_it_has_under_nvrtc():
    source = """#ifndef M_PI
    #define M_PI 3.14f
    #endif
    extern "C" __global__ void k(int* y) { y[0] = sizeof(pow(1.f, 2)), y[1] = sizeof(M_PI); }"""
    assert jk.from_cupy(cupy.RawKernel(source, "k"))(1, 1)(jk.out(2)).tolist() == [4, 4]
