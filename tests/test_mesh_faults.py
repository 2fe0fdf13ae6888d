"""A fault on one of several CPU devices is an error with its line, whatever follows the launch."""

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxkern as jk

pytestmark = pytest.mark.cpu

cu = jk.Module("__global__ void take(const int* at, const float* w, float* y) { *y = w[*at]; }")
W = np.arange(4, dtype=np.float32)
FAULT = r"(?s)kernel take at source.cu:1.*out-of-bounds read of 4 bytes at w\[9\]"


def take(at):
    return cu.take(1, 1)(at, W, jk.out(1))


def sharded(*indices):
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    return jax.device_put(np.int32(indices), NamedSharding(mesh, P("d")))


def on_each_device(function):
    mesh = sharded(0, 0, 0, 0).sharding.mesh
    summed = lambda at: jax.lax.psum(function(at), "d")  # noqa: E731
    return jax.jit(jax.shard_map(summed, mesh=mesh, in_specs=P("d"), out_specs=P()))


def in_a_loop(at):
    return jax.lax.fori_loop(0, 3, lambda k, s: s + jax.vmap(take)(at * (k == 2)).sum(), 0.0)


@pytest.mark.parametrize("make", [lambda: on_each_device(take), lambda: jax.jit(in_a_loop)])
def test_a_fault_before_a_collective_is_raised_and_the_program_still_runs(make):
    step = make()
    for device in range(4):
        with pytest.raises(jax.errors.JaxRuntimeError, match=FAULT):
            step(sharded(*np.roll([9, 1, 2, 3], device))).block_until_ready()
        assert step(sharded(0, 1, 2, 3)) == 6


def test_devices_that_skip_a_launch_do_not_hold_up_the_others():
    step = on_each_device(lambda at: jax.lax.cond(at[0] < 4, take, lambda at: at * 0.0, at))
    assert step(sharded(1, 2, 9, 3)) == 6
    assert step(sharded(9, 9, 9, 3)) == 3
