"""vmap packs small blocks where the kernel cannot tell, and says so where it must loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_launches
from numpy.testing import assert_array_equal
from shards import lowered_for
from support import cuda_hlo, gpu_launches

import jaxkern as jk
from jaxkern._launch import batching, plan

EXAMPLES = 301  # No real block holds a divisor of it.


@pytest.mark.parametrize("seed", range(240 if jax.default_backend() == "gpu" else 12))
def test_a_random_batch_equals_a_loop(seed):
    random_launches.check(seed)


@pytest.fixture
def packs(monkeypatch):
    """How many of the kernel's blocks a real one holds, for each launch that is lowered."""
    found, encode = [], plan.encode

    def noted(launch, program, *rest):
        found.append(program.fold.pack if program.fold else 1)
        return encode(launch, program, *rest)

    monkeypatch.setattr(plan, "encode", noted)
    monkeypatch.setattr(batching, "BUSY_BLOCKS", 1)
    return found


def launcher(body, n, **sizes):
    """`x` and `y` have 8 numbers, and `t` is the thread's index along x."""
    kernel = jk.Module(f"""
    struct Sizes {{ short unused, n; }};
    __global__ void k(const int* x, int* y, int n, Sizes sizes, long long wide) {{
      int t = threadIdx.x;
      {body}
    }}""").k

    def function(x):
        count = x[0] * 0 + 4 if n == "traced" else n
        return kernel(**sizes)(x, jk.out(8, fill=-1), count, {"n": 3}, 2**32 + 2)

    return function


ONE, FOUR, WARP = dict(grid=1, block=1), dict(threads=4), dict(grid=1, block=32)
TURN = (
    "__shared__ int s[8]; if (t < n) s[t] = x[t]; __syncthreads(); if (t < n) y[t] = s[n - 1 - t];"
)
UNEVEN = """__shared__ int s[64];
  if (t >= 32 && x[0] % 3 == 0) return;
  int v = x[t % 8];
  for (int k = 0; k < x[1] % 4; ++k) {
    s[t] = v; __syncthreads(); v += s[x[0] % 3 ? t ^ 33 : t ^ 1]; __syncthreads();
  }
  if (t < 8) y[t] = v;"""
CASES = {
    "one thread": ("for (int i = 0; i < x[0] % 8; ++i) y[i] = x[i] + blockDim.x;", ONE, 4, 256),
    "four of 256": ("if (t + blockIdx.x * 256 < n) y[t] = x[t] + blockDim.x;", FOUR, 4, 64),
    "a stride": ("for (int i = t; i < n; i += blockDim.x * gridDim.x) y[i] = x[i];", FOUR, 5, 32),
    "a field": ("if (t < sizes.n) y[t] = x[t];", FOUR, 4, 64),
    "64 bits": ("if (t + (1ll << 32) < wide) y[t] = x[t];", FOUR, 4, 128),
    "a corner": (
        "if (t < n && threadIdx.y < n) y[2 * threadIdx.y + t] = x[t] + blockDim.y;",
        dict(threads=(2, 2)),
        2,
        64,
    ),
    "a warp": ("int v = __shfl_xor_sync(~0u, x[t % 8], 17); if (t < 8) y[t] = v;", WARP, 4, 8),
    "part of a warp": ("if (t < n) y[t] = __shfl_xor_sync(15, x[t], 1);", FOUR, 4, 8),
    "a barrier": (TURN, FOUR, 4, 64),
    "barriers for two warps": (UNEVEN, dict(grid=1, block=64), 4, 4),
    "blocks that only add": ("atomicAdd(y + t, x[blockIdx.x]);", dict(grid=3, block=2), 4, 128),
    "missing lanes": ("*y = __shfl_down_sync(~0u, *x, 1) * 0 + 1;", ONE, 4, 1),
    "a busy last thread": ("if (t < n || t == 255) y[t % 8] = x[t % 8];", FOUR, 4, 1),
    "a negative bound": ("if (t < 8 || unsigned(t) < n) atomicAdd(y + t % 8, 1);", FOUR, -1, 1),
    "a traced bound": ("if (t < n) y[t] = x[t];", FOUR, "traced", 1),
    "a bound in memory": ("if (t < x[0] % 8) y[t] = x[t];", FOUR, 4, 1),
    "a barrier that counts": ("y[t] = __syncthreads_count(x[t] & 1);", dict(grid=1, block=8), 4, 1),
    "the warp's number": (
        'asm volatile("mov.u32 %0, %%warpid;" : "=r"(t)); *y = t >> 9;',
        ONE,
        4,
        1,
    ),
    "blocks that may wait": ("y[1] = atomicAdd(y, 1) < 9;", dict(grid=2, block=1), 4, 1),
}


@pytest.mark.parametrize(("body", "sizes", "n", "pack"), CASES.values(), ids=CASES)
def test_blocks_are_packed_only_where_the_kernel_cannot_tell(body, sizes, n, pack, packs):
    function = launcher(body, n, **sizes)
    x = np.random.default_rng(0).integers(1000, size=(EXAMPLES, 8), dtype=np.int32)
    launches, y = gpu_launches(jax.jit(jax.vmap(function)), x)
    assert (launches, packs) == (1, [pack])
    assert_array_equal(y, jax.lax.map(function, x))


@pytest.mark.parametrize("arch", ["sm_75", "sm_100"])
def test_packed_blocks_assemble(arch, packs):
    dynamic = "extern __shared__ int d[]; d[t] = x[t]; __syncthreads(); y[t] = d[t ^ 1];"
    for body, sizes in [(TURN, FOUR), (dynamic, dict(grid=1, block=64, shared=256))]:
        cuda_hlo(jax.vmap(launcher(body, 4, **sizes)), np.zeros((64, 8), np.int32), arch=arch)
    assert packs == [64, 4]


def test_a_batch_that_would_not_fill_the_gpu_is_not_packed(packs, monkeypatch):
    monkeypatch.setattr(batching, "BUSY_BLOCKS", 2048)
    function = jax.vmap(launcher("*y = *x;", 4, **ONE))
    for examples in 4095, 4096, 2**23:
        cuda_hlo(function, jax.ShapeDtypeStruct((examples, 8), jnp.int32))
    assert packs == [1, 2, 256]


def test_a_batch_is_packed_for_one_devices_part_and_a_symbolic_one_as_if_large(packs, monkeypatch):
    monkeypatch.setattr(batching, "BUSY_BLOCKS", 2048)
    function = jax.vmap(launcher("*y = *x;", 4, **ONE))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), jnp.int32)
    with jk.options(arch="sm_90a"):
        lowered_for(8, function, jax.ShapeDtypeStruct((2**17, 8), jnp.int32), platform="cuda")
        export = jax.export.export
        export(jax.jit(function), platforms=["cuda"], disabled_checks=jk.export_checks())(rows)
    assert packs == [8, 256]


LOOPS = r"""
__device__ int stash;
__constant__ int gain = 1;
extern "C" __global__ void plain(const int* x, int* y) { *y = *x * gain; }
extern "C" __global__ void stashes(const int* x, int* y) { *y = stash += *x; }
extern "C" __global__ void allocates(const int* x, int* y) { *y = !malloc(*x); }
"""


def without_ptx(cu):
    with jk.options(arch="sm_90a"):
        return jk.load(cu.plain.cubin, declarations="__global__ void plain(const int*, int*);")


@pytest.mark.parametrize(
    ("module", "launch", "message"),
    [
        (None, lambda cu, x: cu.stashes(1, 1), "may write a variable.*jk.scratch"),
        (None, lambda cu, x: cu.allocates(1, 1), "`malloc`.*jk.scratch"),
        (None, lambda cu, x: cu.plain(1, 1, symbols={"gain": x}), "`gain`.*as an argument"),
        (None, lambda cu, x: cu.plain(1, 1, cooperative=True), "cooperative.*axis of its own"),
        (without_ptx, lambda cu, x: cu.plain(1, 1), "no PTX.*fatbin"),
    ],
)
def test_a_loop_over_many_launches_is_warned_of_once(module, launch, message):
    cu = module(jk.Module(LOOPS)) if module else jk.Module(LOOPS)
    function = jax.vmap(lambda x: launch(cu, x)(x, jk.out(())))
    cuda_hlo(function, jnp.arange(64))
    with pytest.warns(UserWarning, match=f"(?s)loops over 65 launches, since .*{message}") as said:
        for examples in 65, 66:
            cuda_hlo(function, jnp.arange(examples))
    assert len(said) == 1
