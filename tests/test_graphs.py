"""Launches keep their order and their values as nodes of XLA's CUDA graphs."""

import gc
import re
import zlib

import jax
import jax.numpy as jnp
import jaxkern._native
import jaxlib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import cuda_hlo, run_python

import jaxkern as jk
from jaxkern._call import recording, registry
from jaxkern._ptx.parser import parse
from jaxkern._ptx.passes import rewrite
from jaxkern._ptx.passes.scalars import TracedScalar
from jaxkern._ptx.printer import to_text
from jaxkern._toolchain.ptxas import assemble

# Each thread reads at once what a far block of the last kernel wrote, and some write late. So a
# kernel that starts too soon reads old values, or spoils the input of the one before it.
SOURCE = r"""
#define PLACE int i = blockIdx.x * blockDim.x + threadIdx.x, far = n - 1 - i
#define DAWDLE if (blockIdx.x % 3 == 0) __nanosleep(5000)
__constant__ int bias[1];
__device__ int calls;
__global__ void turn(const int* __restrict__ x, int a, int* __restrict__ y, int n) {
  PLACE; if (i >= n) return;
  int v = x[far]; DAWDLE; y[i] = (3 * v + a) & 0xffff;
}
__global__ void late(const int* __restrict__ x, int a, int* __restrict__ y, int n) {
  PLACE; DAWDLE; y[i] = (3 * x[far] + a) & 0xffff;
}
__global__ void biased(const int* x, int a, int* y, int n) {
  PLACE; y[i] = (3 * x[far] + a + bias[0] + (i ? 0 : calls++)) & 0xffff;
}
__global__ void roomy(const int* x, int a, int* y, int n) {
  extern __shared__ int row[];
  PLACE; row[15000 + threadIdx.x] = x[far]; __syncthreads();
  y[i] = (3 * row[15000 + threadIdx.x] + a) & 0xffff;
}
__global__ void sums(const int* __restrict__ x, int a, int* __restrict__ y, int n) {
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = x[i] + a;
}
"""
RELEASING = r"""
__global__ void hasty(const int* x, int* y) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  __nanosleep(100000);
  y[threadIdx.x] = x[threadIdx.x] + 1;
}
"""
cu = jk.Module(SOURCE)
ONE_WAVE, MANY_WAVES = 2**10, 2**21
X = np.arange(ONE_WAVE, dtype=np.int32)


def step(kernel, x, a, spare=0, **launch):
    return kernel(x.size // 256 + spare, 256, **launch)(x, a, jk.out(x), x.size)


def plain(x, a):
    return (3 * x[::-1] + a) & 0xFFFF


def scan(body, length=6):
    return lambda x: jax.lax.scan(lambda x, _: (body(x), None), x, length=length)[0]


def while_loop(body):
    def run(x):
        return jax.lax.while_loop(lambda s: s[0] < 6, lambda s: (s[0] + 1, body(s[1])), (0, x))[1]

    return run


def once(body):
    return body


@pytest.fixture
def recorded(monkeypatch):
    """Lowers as a process with the record stage does. What is lowered so is only read."""
    registry.register()
    monkeypatch.setattr(recording, "_started", True)


def choices(text):
    """Whether each launch waits, and the number of fillers."""
    return re.findall(r"record = (\w+)", text), text.count(f"@{recording.FILLER}")


@pytest.mark.usefixtures("recorded")
@pytest.mark.parametrize(
    "around, kernel, size, arch, expected",
    [
        (once, "turn", ONE_WAVE, "sm_90a", (["false"], 0)),
        (scan, "turn", ONE_WAVE, "sm_90a", (["true"], 3)),
        (while_loop, "turn", ONE_WAVE, "sm_90a", (["true"], 0)),
        (scan, "turn", MANY_WAVES, "sm_90a", (["false"], 0)),
        (scan, "turn", ONE_WAVE, "sm_80", (["false"], 3)),
        (scan, "sums", ONE_WAVE, "sm_90a", (["false"], 3)),
    ],
)
def test_only_a_short_launch_that_repeats_is_made_to_wait(around, kernel, size, arch, expected):
    x = jax.ShapeDtypeStruct((size,), jnp.int32)
    text = cuda_hlo(around(lambda x: step(cu[kernel], x, 1)), x, arch=arch)
    assert choices(text) == expected


@pytest.mark.usefixtures("recorded")
def test_a_body_with_enough_launches_gets_no_filler():
    def body(x):
        for _ in range(4):
            x = step(cu.turn, x, 1)
        return x

    assert choices(cuda_hlo(scan(body), X)) == (["true"] * 4, 0)


@pytest.mark.usefixtures("recorded")
def test_an_export_holds_nothing_that_depends_on_this_jaxlib():
    steps = jax.jit(scan(lambda x: step(cu.turn, x, 1)))
    with jk.options(arch="sm_90a", checked=False):
        exported = jax.export.export(steps, platforms=["cuda"], disabled_checks=jk.export_checks())
        assert choices(exported(X).mlir_module()) == ([], 0)


def test_another_jaxlib_and_the_switch_rule_the_record_stage_out(monkeypatch):
    monkeypatch.delenv("JAXKERN_RECORD", raising=False)
    monkeypatch.setattr(jaxlib, "__version__", "0.11.3")
    assert "0.11.2 or 0.12.1" in recording.obstacle()
    monkeypatch.setenv("JAXKERN_RECORD", "0")
    assert "JAXKERN_RECORD" in recording.obstacle()


@pytest.mark.parametrize("scalars", [[], [TracedScalar(1, "int32", "int32")]])
def test_a_kernel_waits_before_every_load_and_makes_no_promise_about_them(scalars):
    source = """
        __device__ __noinline__ void copy(const int* x, int* y) { *y = __ldg(x); }
        extern "C" __global__ void k(const int* __restrict__ x, int a, int* __restrict__ y) {
          if (threadIdx.x < a) copy(x + x[threadIdx.x], y + threadIdx.x);
        }"""
    with jk.options(arch="sm_90a"):
        ptx = jk.Module(source).k.ptx
    assert "ld.global.nc" in ptx
    module = rewrite(parse(ptx), "k", scalars, waits=True)
    assert next(module.entry("k").instructions).spelling == "griddepcontrol.wait"
    assert ".nc" not in to_text(module)
    assert assemble(to_text(module), "sm_90a").startswith(b"\x7fELF")


def test_a_kernel_that_releases_the_next_one_early_is_assembled_without_that():
    def holds_own_cubin(source):
        with jk.options(arch="sm_90a"):
            kernel = jk.Module(source).hasty
            key = f"{zlib.crc32(kernel.cubin):08x}"
        return key in cuda_hlo(lambda x: kernel(1, 32)(x, jk.out(x)), X[:32])

    assert holds_own_cubin(RELEASING.replace("900", "9000"))
    assert not holds_own_cubin(RELEASING)


@pytest.mark.usefixtures("recorded")
def test_a_loaded_kernel_that_releases_keeps_its_code_and_is_left_to_capture():
    with jk.options(arch="sm_90a"):
        source = RELEASING.replace("__global__", 'extern "C" __global__')
        kernel = jk.load(jk.Module(source).hasty.ptx.encode(), declarations=source).hasty
        key = f"{zlib.crc32(kernel.cubin):08x}"
    text = cuda_hlo(scan(lambda x: kernel(1, 32)(x, jk.out(x))), X[:32])
    assert key in text and choices(text) == ([], 0)


def test_a_launch_works_once_a_mistyped_switch_is_put_right():
    code = """
        import os, pytest, jaxkern as jk
        launch = jk.Module("__global__ void k(int* y) { *y = 7; }").k(1, 1)
        with pytest.raises(jk.ArgumentError, match="JAXKERN_RECORD must be 1 or 0"):
            launch(jk.out(()))
        del os.environ["JAXKERN_RECORD"]
        print(launch(jk.out(())))
    """
    assert run_python(code, env={"JAXKERN_RECORD": "never"}).stdout.strip() == "7"


@pytest.mark.gpu
@pytest.mark.parametrize("around", [once, scan, while_loop])
def test_xlas_kernels_read_all_that_a_releasing_kernel_wrote(around):
    kernel = jk.Module(RELEASING).hasty

    def body(x, add):
        for _ in range(3):
            x = 2 * add(x) % 1001
        return x

    ours = jax.jit(around(lambda x: body(x, lambda x: kernel(1, 32)(x, jk.out(x)))))
    for start in range(5):
        x = X[start:][:32]
        assert_array_equal(ours(x), around(lambda x: body(x, lambda x: x + 1))(x))


def launched(x, a, place):
    if place == 6:  # XLA must capture these two, between nodes.
        return step(cu.roomy, x, a, shared=62_000)
    if place == 9:
        return step(cu.biased, x, a - 5, symbols={"bias": np.int32([5])})
    return step(cu.late, x, a) if place % 2 else step(cu.turn, x, a, spare=place % 4)


def chain(one, a):
    def body(x):
        for place in range(16):
            x = one(x, a if place % 4 == 1 else 7, place)
            if place % 5 == 4:
                x = x ^ 5
        return x

    return body


@pytest.mark.gpu
@pytest.mark.parametrize("size", [ONE_WAVE, 2**17, MANY_WAVES])
@pytest.mark.parametrize("around", [once, scan, while_loop])
def test_each_kernel_of_a_long_chain_reads_what_the_last_one_wrote(around, size):
    ours = jax.jit(lambda x, a: around(chain(launched, a))(x))
    twin = jax.jit(lambda x, a: around(chain(lambda x, a, _: plain(x, a), a))(x))
    before = jaxkern._native.recorded_count()
    inputs = [jnp.arange(size, dtype=jnp.int32) * a % 4099 for a in range(1, 9)]
    calls = [(inputs[a // 3], a) for a in range(24)] + [(inputs[a % 2], a) for a in range(8)]
    results = [ours(*call) for call in calls]  # All are kept, so the outputs move too.
    for call, result in zip(calls, results, strict=True):
        assert jnp.array_equal(result, twin(*call))
    assert (jaxkern._native.recorded_count() > before) == recording.is_on()


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [(), (3,), (2, 5)])
def test_a_scan_of_one_kernel_is_a_graph_and_right_at_every_step(batch):
    def steps(one):
        def run(x, rows):
            return jax.lax.scan(lambda x, a: (y := one(x, a), y[:4]), x, rows)

        for _ in batch:
            run = jax.vmap(run, (0, None))
        return jax.jit(run)

    x, rows = jnp.resize(X[:1001], (*batch, ONE_WAVE)), jnp.arange(300)
    before = jaxkern._native.launch_count()
    found = jax.block_until_ready(steps(lambda x, a: step(cu.turn, x, a))(x, rows))
    if recording.is_on():
        assert jaxkern._native.launch_count() - before < 30
    for ours, twin in zip(found, steps(plain)(x, rows), strict=True):
        assert_array_equal(ours, twin)


@pytest.mark.gpu
def test_a_new_kernel_never_runs_the_code_of_a_dropped_one():
    for a in range(100, 112):
        kernel = jk.Module(f"__global__ void add(int* x) {{ x[threadIdx.x] += {a}; }}").add
        run = jax.jit(scan(lambda x, kernel=kernel: kernel(1, 32)(jk.inout(x))))
        assert_array_equal(run(X[:32]), X[:32] + 6 * a)
        del kernel, run
        jax.clear_caches()
        gc.collect(0)


DOCTOR = "from jaxkern._cli import doctor; print(doctor._graphs())"


@pytest.mark.gpu
def test_doctor_says_which_path_launches_take():
    assert ("record stage, with" in run_python(DOCTOR).stdout) == recording.is_on()
    assert "captures each" in run_python(DOCTOR, env={"JAXKERN_RECORD": "0"}).stdout
