"""`Kernel.from_pointer`."""

import ctypes
import gc

import jax
import numpy as np
import pytest
from support import normal, run_python

import jaxkern as jk

SOURCE = r"""
extern "C" __global__ void scale(const float* x, float a, float* y) {
  extern __shared__ float staged[];
  y[threadIdx.x] = a * x[threadIdx.x];
}
template <class T> __global__ void twice(const T* x, T* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }
"""
DECLARATION = 'extern "C" __global__ void scale(const float* x, float a, float* y);'
cu = jk.Module(SOURCE)


@pytest.mark.gpu
def test_a_cufunction_runs_under_jit_and_vmap():
    kernel, x = jk.Kernel.from_pointer(cu.scale.ptr), normal(3, 32)
    scale = jax.jit(jax.vmap(lambda x: kernel(1, 32)(x, np.float32(2), jk.out(x))))
    np.testing.assert_array_equal(scale(x), 2 * x)
    assert (kernel.symbol, kernel.ptr) == ("scale", cu.scale.ptr)
    assert kernel.attributes == cu.scale.attributes
    with pytest.raises(jk.ArgumentError, match="takes 3 arguments, but got 2"):
        kernel(1, 32)(x, jk.out(x))


@pytest.mark.gpu
def test_a_cukernel_runs_with_declarations_and_large_shared_memory():
    from cuda.bindings import driver

    image, x = cu.scale.cubin, normal(32)
    library = driver.cuLibraryLoadData(image, None, None, 0, None, None, 0)[1]
    handle = driver.cuLibraryGetKernel(library, b"scale")[1]
    for pointer in handle, int(handle), ctypes.c_void_p(int(handle)):
        kernel = jk.Kernel.from_pointer(pointer, declarations=DECLARATION)
        np.testing.assert_array_equal(kernel(1, 32, 60_000)(x, a=2, y=jk.out(32)), 2 * x)
    assert kernel.occupancy(32, 62_000) > 0


@pytest.mark.gpu
def test_a_template_instance_runs_with_its_declaration_and_outlives_its_module():
    declaration = "template <class T> __global__ void twice(const T* x, T* y);"
    kernel = jk.Kernel.from_pointer(jk.Module(SOURCE).twice[np.int32].ptr, declarations=declaration)
    gc.collect()
    x = np.arange(32, dtype=np.int32)
    np.testing.assert_array_equal(kernel(1, 32)(x, jk.out(32)), 2 * x)


@pytest.mark.gpu
def test_what_a_pointer_cannot_do_is_refused():
    kernel, x = jk.Kernel.from_pointer(cu.scale.ptr, declarations=DECLARATION), normal(32)
    scale = jax.jit(lambda x: kernel(1, 32)(x, 2, jk.out(x)))
    with pytest.raises(jk.Error, match="cannot be exported"):
        jax.export.export(scale, disabled_checks=jk.export_checks())(x)
    with pytest.raises(jk.ArgumentError, match="attributes belong to its owner"):
        kernel.with_attributes(preferred_shared_memory_carveout=50)
    with pytest.raises(jk.CompileError, match="has no image"):
        _ = kernel.cubin
    with pytest.raises(jk.LaunchError, match="needs a GPU"):
        scale(jax.device_put(x, jax.devices("cpu")[0]))
    wrong = jk.Kernel.from_pointer(cu.scale.ptr, declarations=DECLARATION.replace("t a", "t* a"))
    with pytest.raises(jk.CompileError, match="has 8 bytes, but the kernel's has 4"):
        _ = wrong.signature


@pytest.mark.gpu
def test_the_persistent_cache_never_serves_another_process_s_pointer(tmp_path):
    code = """
        import sys, jax, numpy as np, jaxkern as jk
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        cu = jk.Module('extern "C" __global__ void f(int* y) { *y = %s; }' % sys.argv[2])
        kernel = jk.Kernel.from_pointer(cu.f.ptr)
        print(jax.jit(lambda: kernel(1, 1)(jk.out(1, np.int32)))()[0])
    """
    assert [run_python(code, tmp_path, value).stdout for value in (1, 2)] == ["1\n", "2\n"]
    assert any(tmp_path.iterdir())


@pytest.mark.gpu
def test_memory_that_holds_no_function_is_refused():
    code = """
        import numpy as np, jaxkern as jk
        memory = np.zeros(1000)
        jk.Kernel.from_pointer(memory.ctypes.data)
    """
    assert "is not a CUfunction or a CUkernel" in run_python(code, check=False).stderr


@pytest.mark.parametrize("pointer", [0, -8, 4096, 12345, 2**64, None, "scale", 1.0, True])
def test_what_is_no_address_is_refused(pointer):
    with pytest.raises(jk.ArgumentError, match="a CUfunction or a CUkernel"):
        jk.Kernel.from_pointer(pointer)
