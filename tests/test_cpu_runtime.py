"""The interpreter schedules as a GPU may, ends when it should, and trusts no image."""

import concurrent.futures
import random
import struct
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels import fault, kernel, run
from support import run_python

import jaxkern as jk
from jaxkern import _native
from jaxkern._ptx.decode import decode
from jaxkern._ptx.parser import parse

T = np.arange(64)
CALLEES = """
__device__ __noinline__ int neighbour(int v) { return __shfl_xor_sync(~0u, v, 1); }
__device__ __noinline__ int wait(int* s, int t) { s[t] = t; __syncthreads(); return s[63 - t]; }
__device__ __noinline__ void leave(int t) { if (t % 2) asm volatile("exit;"); }
__device__ int sum(int n, const int* above) {
  int own[2] = {n + *above, 0};
  return n ? sum(n - 1, own + n / 99) : own[0];
}
"""
PROGRAMS = {
    "if (t % 2) y[t] = __shfl_xor_sync(~0u, t, 1); else y[t] = -__shfl_xor_sync(~0u, 2 * t, 1);": (
        np.where(T % 2, 2 * (T ^ 1), -(T ^ 1))
    ),
    "if (t % 2) y[t] = neighbour(t); else y[x[t]] = neighbour(x[t]);": T ^ 1,
    "__shared__ int s[64]; y[t] = wait(s, t);": 63 - T,
    "leave(t); y[t] = __popc(__ballot_sync(~0u, 1));": 16 * (1 - T % 2),
    "y[t] = sum(t % 4, x + 1);": 1 + T % 4 * (T % 4 + 1) // 2,
    "y[t] = __syncthreads_count(t % 4 == 0) + 100 * __syncthreads_or(t == 63);": 116 + 0 * T,
    "y[t] = (x + t) - x + (y + t > y) + *(int*)(((size_t)x + 4 * min(t, 60) + 15) / 16 * 16);": (
        T + (T > 0) + np.minimum(-(-T // 4) * 4, 60)
    ),
    "int* p = new int[t + 1]; p[t] = t; y[t] = p[x[t]]; delete[] p;": T,
    """long long a = t, c; asm("{ .reg .b128 q; mov.b128 q, {%1, %1}; mov.b128 {%0, _}, q; }"
    : "=l"(c) : "l"(a)); y[t] = c;""": T,
    "long long start = clock64(); while (clock64() - start < 100000); y[t] = t;": T,
}


@pytest.mark.parametrize("body", PROGRAMS)
def test_a_program_gives_what_cuda_promises(body):
    np.testing.assert_array_equal(run(body, before=CALLEES), PROGRAMS[body])


def test_blocks_can_wait_for_later_ones():
    body = """
      if (!t) { atomicAdd(y, 1); while (atomicAdd(y, 0) < gridDim.x); }
      __syncthreads();
      if (!t) y[b + 1] = *(volatile int*)y;"""
    assert run(body, grid=50, size=51).tolist() == [50] * 51


def test_a_lock_in_global_memory_serves_every_thread():
    body = """while (atomicCAS(y, 0, 1)); __threadfence(); ++*(volatile int*)(y + 1);
      __threadfence(); atomicExch(y, 0);"""
    assert run(body, grid=5)[:2].tolist() == [0, 320]


@pytest.mark.cpu
def test_float_atomics_add_in_the_order_of_the_threads():
    cu = jk.Module("""__global__ void k(const float* x, float* y) {
      atomicAdd(y, x[blockIdx.x * blockDim.x + threadIdx.x]);
    }""")
    x = np.random.default_rng(0).standard_normal(2**16, np.float32)
    assert cu.k(threads=x.size)(x, jk.out((), fill=0)) == np.cumsum(x)[-1]


@pytest.mark.cpu
@pytest.mark.parametrize("index", ["t", "x[b * 64 + t] % 64"])
def test_blocks_that_may_write_one_place_run_in_order(index):
    result = run(f"y[{index}] = y[t] + 1;", grid=20000)
    assert (result[:64] == 20000).all()


@pytest.mark.cpu
def test_each_launch_and_example_starts_from_the_initialisers():
    k = kernel("y[t] = atomicAdd(&count, x[t]);", "__device__ int count = 7;")
    step = jax.vmap(lambda x: k(1, 2)(x, jk.out(x)))
    for _ in range(2):
        assert step(jnp.array([[1, 0], [2, 0]])).tolist() == [[7, 8], [7, 9]]


@pytest.mark.cpu
def test_launches_from_many_threads_share_the_pool():
    k = kernel("int s = 0; for (int i = 0; i < 64; ++i) s += x[i]; y[b * 64 + t] = s;")
    total = jax.jit(lambda x: k(256, 64)(x, jk.out((256 * 64,))).min())
    devices = jax.devices("cpu")

    def work(i):
        return int(total(jax.device_put(np.full(64, i, np.int32), devices[i % len(devices)])))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(16))) == [64 * i for i in range(16)]


@pytest.mark.cpu
def test_printf_formats_as_c_does_and_keeps_the_order_of_the_blocks(capfd):
    run(
        r"""if (!t) printf("%d|%5.2f|%-4s|%c|%llx|%*d|%.2s|%hhu|%%|%n\n",
          b, 1.5f, "ab", 'z', 1ll << 40, 3, 7, "xyz", 257);""",
        grid=300,
    )
    lines = [f"{b}| 1.50|ab  |z|10000000000|  7|xy|1|%|%n" for b in range(300)]
    assert capfd.readouterr().out.splitlines() == lines


@pytest.mark.cpu
@pytest.mark.parametrize(
    "body",
    [
        "while (*(volatile int*)y == 0);",
        'for (;;) asm volatile("");',
        "while (x[1]) __syncthreads();",
    ],
)
def test_a_kernel_that_never_ends_stops_at_the_limit(body, monkeypatch):
    monkeypatch.setenv("JAXKERN_CPU_TIMEOUT", "0.05")
    message = fault(body, grid=3)
    assert "has not ended within the limit of 0.05 s" in message
    assert "source.cu:3" in message and "JAXKERN_CPU_TIMEOUT" in message


@pytest.mark.cpu
def test_a_setting_that_is_no_number_is_an_error(monkeypatch):
    monkeypatch.setenv("JAXKERN_CPU_TIMEOUT", "10s")
    assert 'JAXKERN_CPU_TIMEOUT is "10s"' in fault("y[t] = 1;")


@pytest.mark.cpu
def test_ctrl_c_stops_a_kernel():
    code = """
        import os, signal, threading, jax, jaxkern as jk
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cu = jk.Module("__global__ void k(int n, volatile int* y) { while (*y < n); }")
        launch = jax.jit(lambda n: cu.k(4, 32)(n, jk.out((), fill=0)))
        launch(0).block_until_ready()
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            try:
                launch(1).block_until_ready()
            finally:
                threading.Event().wait(0.1)
        except KeyboardInterrupt:
            print(launch(0))
    """
    assert run_python(code, env={"JAXKERN_CPU_TIMEOUT": "0"}).stdout == "0\n"


@pytest.mark.cpu
def test_an_array_can_be_larger_than_4_gib():
    cu = jk.Module("__global__ void k(const char* x, long long i, char* y) { *y = x[i]; }")
    size = 2**32 + 100
    pages = np.zeros(size + 64, np.int8)  # They are never touched, and JAX does not copy them.
    x = pages[-pages.ctypes.data % 64 :][:size]
    x[-1] = 7
    x = jax.device_put(x, may_alias=True)
    assert cu.k(1, 1)(x, size - 1, jk.out(())) == 7
    with pytest.raises(jax.errors.JaxRuntimeError, match=rf"x\[{size}\], but `x` has {size}"):
        cu.k(1, 1)(x, size, jk.out(())).block_until_ready()


def test_an_image_holds_no_paths(tmp_path):
    path = tmp_path / "fill.cu"
    path.write_text("__global__ void k(int* y) {\n  *y = 1;\n}")
    k = jk.Module.from_file(path).k
    traced = jax.jit(lambda: k(1, 1)(jk.out(()))).trace()
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "fill.cu" in text and str(tmp_path) not in text


def test_a_damaged_image_is_refused_or_harmless():
    k = kernel("__shared__ int s[64]; y[t] = wait(s, t) + sum(t, x) + neighbour(t);", CALLEES)
    image, rng = decode(parse(k.ptx), k.symbol), random.Random(0)
    assert _native.refusal(image) == ""
    assert "malformed" in _native.refusal(image[:-1])
    refused = 0
    for _ in range(1000):
        body = bytearray(image[8:])
        body[rng.randrange(len(body))] = rng.choice(b"0123456789abcdef rlvL[{;\n\0\xff")
        refused += bool(_native.refusal(struct.pack("<q", zlib.crc32(body)) + body))
    assert 500 < refused < 1000
