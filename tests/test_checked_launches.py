"""Checks hold for every kind of launch, and under JAX's transformations."""

import contextlib
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from checked_support import (
    HELPERS,
    checking,
    message,
    same_message,
    same_values,
)
from kernels import kernel
from support import gpu_launches, run_python

import jaxkern as jk
from jaxkern._launch.launch import rehearsing

pytestmark = pytest.mark.no_sanitizer

FIELDS = """struct Pair { const float* in[2]; float* out; };
__constant__ float weights[3];
__global__ void k(Pair p, int n, float scale) {
  int t = threadIdx.x;
  p.out[t] = scale * p.in[t % 2][t] * weights[n];
}"""


def test_fields_symbols_and_traced_scalars_are_checked():
    cu, x = jk.Module(FIELDS), np.ones(8, np.float32)

    def call(second, n):
        k = cu.k(1, 8, symbols={"weights": x[:3]})
        return jax.jit(lambda s: k({"in": [x, second], "out": jk.out(x)}, n, s))(2.0)

    assert (same_values(lambda: call(x, 2)) == 2).all()
    assert "p.in[1][5], but `p.in[1]` has 5" in same_message(lambda: call(x[:5], 2))
    assert "weights[3]" in same_message(lambda: call(x, 3))


@pytest.mark.parametrize("shape", [(6,), (2, 3), (8192,)])
def test_each_example_has_only_its_own_part(shape):
    k = kernel("y[t] = x[t + (x[0] == 20)] + counts[t % 3];", HELPERS)
    xs = np.arange(4 * np.prod(shape), dtype=np.int32).reshape(*shape, 4)

    def call(xs):
        function = lambda x: k(1, 4)(x, jk.out(x))  # noqa: E731
        for _ in shape:
            function = jax.vmap(function)
        return function(xs)

    found = same_message(lambda: call(xs))
    assert "vmap example 5" in found and "has 4 elements of int32 in each example" in found
    with checking():
        count, ys = gpu_launches(call, xs + 1)
    assert count == 1 and (ys == xs + 1).all()


def test_nested_examples_are_named_by_each_axis():
    cu = jk.Module(
        "__global__ void k(const int* i, const int* j, int* y) { y[*i == 1 && *j == 2] = 1; }"
    )
    inner = jax.vmap(lambda i, j: cu.k(1, 1)(i, j, jk.out((1,))), (None, 0))
    call = lambda: jax.vmap(inner, (0, None))(np.arange(2), np.arange(4))  # noqa: E731
    assert "vmap example (1, 2)" in same_message(call)


def test_a_fault_ends_a_scan_and_is_seen_among_intermediate_values():
    k = kernel("y[t] = x[t + (x[0] == 5)] + 1;")

    def call(steps):
        step = lambda x, _: (k(1, 64)(k(1, 64)(x, jk.out(x)), jk.out(x)), None)  # noqa: E731
        return jax.jit(lambda x: jax.lax.scan(step, x, length=steps)[0].sum())(np.zeros(64, "i4"))

    assert same_values(lambda: call(2)) == 256
    assert "x[64]" in same_message(lambda: call(10))


def test_a_launch_without_outputs_is_checked():
    cu = jk.Module("__global__ void k(const int* x) { assert(x[threadIdx.x] < 3); }")
    function = jax.jit(lambda x: (cu.k(1, 4)(x), x + 1))
    assert "assertion" in message(lambda: function(np.arange(4)))
    with checking():
        assert function(np.zeros(4, np.int32))[1].tolist() == [1] * 4
    jax.effects_barrier()


def test_derived_gradients_and_elementwise_functions_are_checked():
    cu = jk.Module("""__global__ void k(const float* x, float* y, int shift) {
      y[threadIdx.x] = sinf(x[threadIdx.x + shift]); }
    __device__ float steps[2] = {1, 2};
    __device__ float look(float x) { return steps[int(x)] * x; }""")
    x, look = np.linspace(0, 1.5, 8, dtype=np.float32), jk.elementwise(cu.look)
    slope = jax.grad(lambda x, shift: cu.k(1, 8)(x, jk.out(x), shift).sum())
    same_values(lambda: (slope(x, 0), look(x), jax.grad(lambda x: look(x).sum())(x)))
    assert "x[8]" in message(lambda: jax.jit(slope, static_argnums=1)(x, 1))
    assert "steps[2]" in same_message(lambda: look(x + 1))


def test_loaded_ptx_is_checked():
    k = kernel("y[t] = x[t + 1];")
    with jk.options(arch="compute_80"):
        loaded = jk.load(k.ptx).k
    x = np.arange(8, dtype=np.int32)
    assert "[8], but" in same_message(lambda: loaded(1, 8)(x, jk.out(x)))


def test_a_sharded_batch_is_checked_and_not_gathered():
    k, xs = kernel("y[t] = x[t + (x[0] == 20)];"), np.arange(32, dtype=np.int32).reshape(8, 4)
    mesh = jax.sharding.Mesh(jax.devices()[:4], "i")

    function = jax.jit(jax.vmap(lambda x: k(1, 4)(x, jk.out(x))))
    good, bad = jax.device_put((xs + 1, xs), jax.NamedSharding(mesh, jax.P("i")))
    assert (same_values(lambda: function(good)) == xs + 1).all()
    assert "vmap example 5" in message(lambda: function(bad))
    with checking():
        assert "all-gather" not in function.lower(good).compile().as_text()


def checked_export(arch=None):
    k, platforms = kernel("y[t] = x[t + x[0]];"), ("cpu", "cuda") if arch else None
    with checking(), jk.options(arch=arch):
        function = jax.jit(lambda x: k(1, 4)(x, jk.out(x)))
        export = jax.export.export(
            function, platforms=platforms, disabled_checks=jk.export_checks()
        )
        return export(np.zeros(4, np.int32)).serialize()


@pytest.mark.parametrize("is_stored", [False, True])
def test_an_export_keeps_its_checks(is_stored):
    """The fixture is `checked_export("sm_90a")`, made with the oldest JAX and no GPU."""
    if is_stored and jk.device().is_local and jk.device().capability != 90:
        pytest.skip("the fixture holds machine code for sm_90a")
    path = Path(__file__).parent / "fixtures/checked_v1.export"
    jk.register()
    call = jax.export.deserialize(
        bytearray(path.read_bytes()) if is_stored else checked_export()
    ).call
    assert call(np.arange(4, dtype=np.int32)).tolist() == [0, 1, 2, 3]
    assert "x[4]" in message(lambda: call(np.ones(4, np.int32)), contextlib.nullcontext)


def test_the_option_changes_only_a_gpus_program(monkeypatch):
    def lowered(platform):
        k, x = kernel("y[t] = x[t];"), np.zeros(4, np.int32)
        with jk.options(arch="sm_90a"), rehearsing(False):
            traced = jax.jit(lambda x: k(1, 4)(x, jk.out(x))).trace(x)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    monkeypatch.delenv("JAXKERN_CHECKED", raising=False)
    assert "jaxkern_report" not in lowered("cuda")
    with jk.options(checked=True):
        assert "jaxkern_report" in lowered("cuda") and "jaxkern_report" not in lowered("cpu")
    monkeypatch.setenv("JAXKERN_CHECKED", "1")
    assert "jaxkern_report" in lowered("cuda")
    with jk.options(checked=False):
        assert "jaxkern_report" not in lowered("cuda")


BULK = """__global__ void k(int* y) { asm volatile("cp.async.bulk.commit_group;"); *y = 1; }"""


@pytest.mark.parametrize("reason", ["only machine code", "uses TMA"])
def test_what_cannot_be_checked_runs_as_it_is_with_one_warning(reason):
    with jk.options(arch="sm_90a"):
        plain = jk.Module("__global__ void k(int* y) { *y = 1; }")
        k = jk.Module(BULK).k if "TMA" in reason else jk.load(plain.k.cubin).k

    def lowered(size):
        with jk.options(checked=True, arch="sm_90a"):
            traced = jax.jit(lambda: k(1, 1)(jk.out((size,), np.int32))).trace()
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    with pytest.warns(UserWarning, match=f"k runs unchecked, since it .*{reason}"):
        assert "jaxkern_report" not in lowered(1)
    with warnings.catch_warnings(action="error"):
        assert "jaxkern_launch" in lowered(2)


@pytest.mark.gpu
def test_an_unchecked_fault_points_to_the_option():
    code = """
        import jaxkern as jk
        cu = jk.Module("__global__ void k(int* y, long long i) { y[i] = 1; }")
        cu.k(1, 1)(jk.out((1,)), 2**40).block_until_ready()
    """
    # With these, the launch itself returns the error, before XLA meets it.
    blocking = {"CUDA_LAUNCH_BLOCKING": "1", "XLA_FLAGS": "--xla_gpu_enable_command_buffer="}
    result = run_python(code, env={"JAXKERN_CHECKED": "0", **blocking}, check=False)
    assert "JAXKERN_CHECKED=1" in result.stderr


def test_a_debug_build_is_checked():
    cu = jk.Module("__global__ void k(int* y) {\n  y[threadIdx.x] = 1;\n}", options=["-G"])
    assert "source.cu:2" in same_message(lambda: cu.k(1, 5)(jk.out((4,))))
    with jk.options(checked=True, arch="sm_90a"):
        traced = jax.jit(lambda: cu.k(1, 5)(jk.out((4,)))).trace()
    assert "jaxkern_report" in traced.lower(lowering_platforms=("cuda",)).as_text()
