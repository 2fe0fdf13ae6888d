"""A guarded kernel still fits the GPU, and after a fault all its threads end."""

import re

import jax
import numpy as np
import pytest
from checked_support import FAULTS, SOUND, TILES, launch, message, same_values

import jaxkern as jk

pytestmark = pytest.mark.no_sanitizer

HUNGRY = """__global__ void k(const float* x, float* y) {
  float v[28], sum = 0;
  for (int i = 0; i < 28; ++i) v[i] = ((volatile float*)x)[threadIdx.x + 1024 * i];
  __syncthreads();
  for (int i = 0; i < 28; ++i) sum += v[i] * ((volatile float*)x)[threadIdx.x ^ i];
  y[threadIdx.x] = sum;
}"""

TOGETHER = """#include <cooperative_groups.h>
namespace cg = cooperative_groups;
__global__ void grid(int* y, int* z, int shift) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, n = gridDim.x * blockDim.x;
  y[i + shift] = i;
  cg::this_grid().sync();
  z[i] = y[n - 1 - i];
}
__global__ void cluster(int* y, int shift, int step) {
#if __CUDA_ARCH__ >= 900
  __shared__ int s[32];
  auto all = cg::this_cluster();
  s[threadIdx.x] = blockIdx.x, all.sync();
  int* other = all.map_shared_rank(s, all.block_rank() ^ step);
  y[blockIdx.x * 32 + threadIdx.x] = other[threadIdx.x + shift], all.sync();
#endif
}"""
together = jk.Module(TOGETHER)


def whole_grid(shift):
    blocks = together.grid.occupancy(256) * jk.device().multiprocessors
    y = jk.out((blocks * 256,))
    return together.grid(blocks, 256, cooperative=True)(y, y, shift)


def neighbours(shift, step):
    return together.cluster(4, 32, cluster=2)(jk.out((128,)), shift, step)


def test_a_kernel_that_is_short_of_registers_still_runs_1024_threads():
    k, x = jk.Module(HUNGRY).k, np.ones(1024 * 28, np.float32)
    assert (same_values(lambda: k(1, 1024)(x, jk.out((1024,)))) == 28).all()


@pytest.mark.gpu
def test_a_cooperative_grid_that_fills_the_gpu_is_checked():
    assert same_values(lambda: whole_grid(0))[1][-1] == 0
    assert "block (0, 0, 0), thread (0, 0, 0)" in message(lambda: whole_grid(-1))


@pytest.mark.gpu
def test_the_shared_memory_of_a_cluster_is_checked():
    if jk.device().capability < 90:
        pytest.skip("this GPU has no clusters")
    assert same_values(lambda: neighbours(0, 1))[::32].tolist() == [1, 0, 3, 2]
    assert "s[32], but `s` has 32 elements" in message(lambda: neighbours(1, 1))
    assert "in no shared variable" in message(lambda: neighbours(0, 2))


STUCK = [
    "int i = t; while (x[i] != -1) ++i; y[t] = i;",
    "int n = x[t + 64]; while (n != 1) n = n % 2 ? 3 * n + 1 : n / 2, atomicAdd(y, 1);",
    "while (!atomicCAS(y + 64, 0, 1)) {}",
    "if (t == 33) y[x[1] * 64] = 1; else while (!((volatile int*)y)[0]) {} __syncthreads();",
    "if (t == 1) y[x[1] * 64] = 1; else while (!((volatile int*)y)[0]) {} __syncwarp();",
    "if (t < 8) { y[t + 64] = 1; return; } __syncthreads(); y[t] = __shfl_xor_sync(~0u, t, 1);",
    "int v = x[t + 60]; __syncthreads(); y[t] = __shfl_xor_sync(~0u, v, 1);",
    """if (t < 32) while (!atomicCAS(y + 64, 0, 1)) {}
    asm volatile("barrier.sync 1, 64;"); y[t] = 1;""",
]


@pytest.mark.parametrize("body", STUCK)
def test_no_thread_waits_for_ever_on_a_skipped_access(body):
    assert re.search(r"at [xy]\[64\]", message(launch(body)))


def reports(function, arch):
    with jk.options(checked=True, arch=arch):
        lowered = jax.jit(function).trace().lower(lowering_platforms=("cuda",))
    return lowered.as_text().count("@jaxkern_report")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100"])
def test_every_kind_of_guard_assembles(arch):
    bodies = [*FAULTS, *SOUND] if arch == "sm_90a" else [*SOUND[-4:], STUCK[-1]]
    body = "".join(f"{{{each}}}" for each in bodies).replace("__trap", "if (x[1]) __trap")
    assert reports(launch(body), arch) == 1


def test_guarded_grids_clusters_and_matrices_assemble():
    def everything():
        y, a = jk.out((512,)), np.ones(256, np.float16)
        grid = together.grid(2, 256, cooperative=True)(y, y, 0)
        return grid, neighbours(0, 1), jk.Module(TILES).k(1, 32)(a, jk.out((256,)), 0)

    assert reports(everything, "sm_90a") == 3
