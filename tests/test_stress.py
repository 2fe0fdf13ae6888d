"""Many threads, dropped modules and abrupt exits. scripts/stress.py runs the long trials."""

import concurrent.futures
import gc
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import run_python

import jaxkern as jk
from jaxkern._launch.launch import Launch

SOURCE = r"""
__constant__ int bias[1];
template <int N> __global__ void affine(const int* x, int a, int* y) {
  y[threadIdx.x] = a * x[threadIdx.x] + N + OFFSET + bias[0];
}
"""


def in_threads(work, count=16):
    start = threading.Barrier(count)

    def run(i):
        start.wait()
        return work(i)

    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_sixteen_threads_trace_compile_and_launch_at_once():
    shared = jk.Module(SOURCE, defines={"OFFSET": 1000})
    x = np.arange(64, dtype=np.int32).reshape(2, 32)

    def work(i):
        cu = shared if i % 2 else jk.Module(SOURCE).define(OFFSET=1000)
        f = jax.jit(jax.vmap(lambda x, a: cu.affine[i % 3](1, 32)(x, a, jk.out(x)), (0, None)))
        return [f(x, i + step) for step in range(20)]

    for i, results in enumerate(in_threads(work)):
        assert_array_equal(results, [(i + step) * x + i % 3 + 1000 for step in range(20)])


def test_threads_that_share_an_executable_keep_their_own_symbols():
    affine = jk.Module(SOURCE, defines={"OFFSET": 0}).affine[0]
    f = jax.jit(lambda bias: affine(1, 1, symbols={"bias": bias})(bias, 1, jk.out(())))
    results = in_threads(lambda i: [f(np.int32(100 * i + step)) for step in range(50)])
    assert_array_equal(results, 2 * (100 * np.arange(16)[:, None] + np.arange(50)))


def test_a_dropped_module_frees_its_executables():
    client = jax.devices()[0].client
    x = jnp.arange(4)
    gc.collect()
    before = len(client.live_executables())
    cu = jk.Module(SOURCE, defines={"OFFSET": 5})
    assert cu.affine[0](1, 4)(x, 1, jk.out(x)).tolist() == [5, 6, 7, 8]
    assert len(client.live_executables()) > before
    alive = weakref.ref(cu)
    del cu
    gc.collect()
    assert alive() is None and len(client.live_executables()) <= before


def test_jax_keeps_a_bounded_number_of_the_launches_of_dropped_modules():
    x = jax.ShapeDtypeStruct((4,), jnp.int32)
    affine = jk.Module(SOURCE, defines={"OFFSET": 0}).affine[0]
    for grid in range(1, 2301):
        jax.eval_shape(lambda x, grid=grid, k=affine: k(grid, 53)(x, 1, jk.out(x)), x)
    del affine
    gc.collect()
    kept = [each for each in gc.get_objects() if type(each) is Launch]
    # No other test has this block, so their launches do not count.
    assert sum(each.geometry.block == (53, 1, 1) for each in kept) < 2100


def test_a_process_exits_cleanly_with_work_in_flight():
    result = run_python("""
        import jax, jax.numpy as jnp, jaxkern as jk
        spin = jk.Module('''__global__ void spin(float* x, int n) {
          float v = *x;
          for (int i = 0; i < n; ++i) v = v * 0.5f + 1;
          *x = v;
        }''').spin
        steps = 5_000_000 if jax.default_backend() == "gpu" else 200_000
        x = jnp.zeros(4096)
        for _ in range(20):
            x = spin(1, 1)(jk.inout(x), steps)
        print("queued")
    """)
    assert result.stdout == "queued\n" and "jaxkern" not in result.stderr


@pytest.mark.gpu
@pytest.mark.no_sanitizer
def test_a_fault_on_the_gpu_is_a_runtime_error():
    code = """
        import jaxkern as jk
        wild = jk.Module("__global__ void wild(int* y) { y[1ll << 40] = 1; }").wild
        wild(1, 1)(jk.out(4)).block_until_ready()
    """
    result = run_python(code, check=False)
    assert result.returncode != 0 and "ILLEGAL_ADDRESS" in result.stderr
