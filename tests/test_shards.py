"""The handlers' side of an automatic mesh, which one GPU can run: each device's part in turn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fft_support import assert_close, light, signal, wide
from numpy.testing import assert_allclose, assert_array_equal
from shards import lowered_for, on_each_shard, our_calls, target_of
from support import gpu_launches, normal

import jaxkern as jk
from jaxkern._call import meshes
from jaxkern._launch.launch import rehearsing
from jaxkern.fft import Load, Store, _splitting

cu = jk.Module(r"""
__global__ void add_at(const int* at, const float* w, const float* table, float* y) {
  y[threadIdx.x] += w[threadIdx.x] * table[*at];
}
__device__ int calls;
__global__ void counted(const int* at, const float* table, float* y) { *y += table[*at] + calls++; }
__device__ float2 pick(size_t i, const float2* x, const int* at, const float* table) {
  return make_float2(x[i].x * table[*at], x[i].y * table[*at]);
}
template <class T> __device__ T wave(T x, T a) { return a * sin(x); }
""")
TABLE = normal(5)


def add_at(at, w, table, y):
    return cu.add_at(1, 3)(at, w, table, jk.inout(y))


def indices(*shape):
    return np.random.default_rng(0).integers(0, 5, (*shape, 1), dtype=np.int32)


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """On the CPU, a device would wait for the others to finish each launch."""
    monkeypatch.setattr(meshes, "cpu_peers", lambda ctx: (1, False))


def call_of(function, *args):
    with rehearsing(jax.default_backend() == "cpu"):
        lowered = lowered_for(4, function, *args)
    (call,) = our_calls(lowered)
    return lowered, call  # The first keeps the second alive.


@pytest.mark.parametrize(
    ("rows", "target", "launches"),
    [
        (8, "split", 4),
        (7, "uneven", 4),
        (5, "uneven", 3),
        (2, "uneven", 2),
        (2**14 + 5, "uneven", 4),
    ],
)
def test_a_device_runs_its_own_examples_in_one_launch_and_no_padding(rows, target, launches):
    at, w, y = indices(rows), normal(3), normal(rows, 3)
    _, call = call_of(jax.vmap(add_at, (0, None, None, 0)), at, w, TABLE, y)
    assert target_of(call) == f"jaxkern_launch_{target}_v1"
    count, (found,) = gpu_launches(on_each_shard, call, [4], at, w[None], TABLE[None], y)
    assert count == launches
    assert_allclose(found, y + w * TABLE[at], atol=1e-6)


@pytest.mark.parametrize("shards", [(2, 2), (1, 4), (1, 1)], ids=str)
def test_nested_batches_are_split_on_either_level(shards):
    at, w, y = indices(3), normal(9, 3), normal(3, 9, 3)
    nested = jax.vmap(jax.vmap(add_at, (None, 0, None, 0)), (0, None, None, 0))
    _, call = call_of(nested, at, w, TABLE, y)
    (found,) = on_each_shard(call, shards, at[:, None], w[None], TABLE[None, None], y)
    assert_allclose(found, y + w * TABLE[at][:, None], atol=1e-6)


def test_a_batch_that_loops_skips_padding_too():
    at, y = indices(6), normal(6, 1)
    loops = jax.vmap(lambda at, table, y: cu.counted(1, 1)(at, table, jk.inout(y)), (0, None, 0))
    _, call = call_of(loops, at, TABLE, y)
    count, (found,) = gpu_launches(on_each_shard, call, [4], at, TABLE[None], y)
    assert count == 6
    assert_array_equal(found, y + TABLE[at])


def test_an_elementwise_function_is_split_along_both_axes():
    x, a = normal(258, 256), normal(256)
    _, call = call_of(jk.elementwise(cu.wave), x, a)
    (found,) = on_each_shard(call, (2, 2), x.reshape(258, 4, 64), a.reshape(1, 4, 64))
    assert_allclose(found.reshape(x.shape), a * np.sin(x), atol=1e-5)


def filtered(x, at, table, y):
    return jk.fft.fftn(Load(cu.pick, x, at, table), store=Store(light.add, jk.inout(y)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "columns", "example", "shards"),
    [(8, 4, (16,), (2, 2)), (3, 5, (16,), (2, 2)), (2, 5, (64, 256), (1, 4))],
    ids=str,
)
def test_a_fused_transform_is_planned_for_a_devices_part(rows, columns, example, shards):
    x, at, y = signal(rows, *example), indices(columns), signal(rows, columns, *example)
    nested = jax.vmap(jax.vmap(filtered, (None, 0, None, 0)), (0, None, None, 0))
    _, call = call_of(nested, x, at, TABLE, y)
    found, _ = on_each_shard(call, shards, x[:, None], at[None], TABLE[None, None], y)
    spectrum = np.fft.fftn(wide(x), axes=range(1, x.ndim))[:, None]
    assert_close(jnp.asarray(found), y + spectrum * TABLE[at].reshape(-1, *[1] * len(example)))


@pytest.mark.gpu
@pytest.mark.skipif(not _splitting.XLA_GATHERS, reason="XLA splits its own FFT")
@pytest.mark.parametrize(("name", "rows"), [("fft", 8), ("rfft", 8), ("rfft", 7), ("irfft", 6)])
def test_a_plain_transform_is_planned_for_a_devices_part(name, rows):
    x = signal(rows, 33, dtype=np.float32 if name == "rfft" else np.complex64)
    _, call = call_of(getattr(jk.fft, name), x)
    found, _ = on_each_shard(call, [4], x)
    assert_close(jnp.asarray(found), getattr(np.fft, name)(wide(x)))


def test_a_step_with_every_kind_of_call_is_lowered_for_eight_gpus():
    def loss(w, at, y, x):
        rows = jax.vmap(add_at, (0, None, None, 0))(at, w, TABLE, y)
        spectra = jax.vmap(jax.vmap(filtered, (0, None, None, 0)), (0, 0, None, 0))(x, at, TABLE, x)
        return jk.elementwise(cu.wave)(rows, w).sum() + abs(spectra).sum()

    args = normal(3), indices(16), normal(16, 3), signal(16, 8, 4)
    with jk.options(arch="sm_80"):
        calls = our_calls(
            lowered := lowered_for(8, jax.value_and_grad(loss), *args, platform="cuda")
        )
    kinds = sorted(target_of(call).removeprefix("jaxkern_") for call in calls)
    assert kinds == ["fft_split_v1", "launch_split_v1", "launch_split_v1", "launch_uneven_v1"]
    assert lowered.as_text().count("sdy.op_sharding_rule") == len(calls)
