"""TMA.

A copy and a transpose with TMA loads and stores, against the same cubin launched through the
driver on a stream of its own, with descriptors that are made once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks.harness import Row, race

NEEDS = "gpu"
SIDE, TILE, THREADS = 16384, 32, 128

cu = jk.Module(r"""
#include <cuda.h>

// Where the 128-byte swizzle puts an element of a 32 x 32 tile.
__device__ int place(int row, int column) { return row * 32 + (column ^ row % 8 * 4); }

template <bool TRANSPOSE>
__global__ void move(const __grid_constant__ CUtensorMap x, const __grid_constant__ CUtensorMap y) {
  __shared__ alignas(1024) float loaded[32 * 32];
  __shared__ alignas(1024) float turned[32 * 32];
  __shared__ alignas(8) unsigned long long arrived;
  unsigned barrier = __cvta_generic_to_shared(&arrived), tile = __cvta_generic_to_shared(loaded);
  int column = blockIdx.x * 32, row = blockIdx.y * 32;
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;"
                 "mbarrier.arrive.expect_tx.shared.b64 _, [%0], 4096;"
                 "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%1], [%2, {%3, %4}], [%0];"
                 ::"r"(barrier), "r"(tile), "l"(&x), "r"(column), "r"(row) : "memory");
  }
  __syncthreads();
  asm volatile("{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra W; }"
               ::"r"(barrier) : "memory");
  if (TRANSPOSE) {
    for (int i = threadIdx.x; i < 32 * 32; i += blockDim.x)
      turned[place(i / 32, i % 32)] = loaded[place(i % 32, i / 32)];
    asm volatile("fence.proxy.async;" ::: "memory");
    __syncthreads();
    tile = __cvta_generic_to_shared(turned), column = row, row = blockIdx.x * 32;
  }
  if (threadIdx.x == 0) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
                 ::"l"(&y), "r"(column), "r"(row), "r"(tile) : "memory");
  }
}
""")


def through_jaxkern(kernel: jk.Kernel, x: jax.Array) -> jax.Array:
    maps = (jk.tensor_map(each, (TILE, TILE), swizzle=128) for each in (x, jk.out(x)))
    return kernel((SIDE // TILE, SIDE // TILE), THREADS)(*maps)


def driver(name: str, *args: Any) -> Any:
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*args)
    assert not status, (name, status)
    return results[0] if results else None


class ThroughDriver:
    """Launches a cubin on a stream of its own, with descriptors that are made once."""

    def __init__(self, kernel: jk.Kernel, x: jax.Array) -> None:
        self.y = jax.block_until_ready(jnp.zeros_like(x))
        driver("cuCtxSetCurrent", driver("cuDevicePrimaryCtxRetain", 0))
        module = driver("cuModuleLoadData", kernel.cubin)
        self.function = driver("cuModuleGetFunction", module, kernel.symbol.encode())
        self.stream = driver("cuStreamCreate", 1)
        self.maps = [self._descriptor(array) for array in (x, self.y)]
        self.parameters = np.array([each.getPtr() for each in self.maps], np.uint64)

    @staticmethod
    def _descriptor(array: jax.Array) -> Any:
        from cuda.bindings import driver as api

        return driver(
            "cuTensorMapEncodeTiled",
            api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            2,
            array.unsafe_buffer_pointer(),
            [api.cuuint64_t(SIDE)] * 2,
            [api.cuuint64_t(SIDE * 4)],
            [api.cuuint32_t(TILE)] * 2,
            [api.cuuint32_t(1)] * 2,
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )

    def __call__(self) -> ThroughDriver:
        sizes = (SIDE // TILE, SIDE // TILE, 1, THREADS, 1, 1, 0)
        driver("cuLaunchKernel", self.function, *sizes, self.stream, self.parameters.ctypes.data, 0)
        return self

    def block_until_ready(self) -> ThroughDriver:
        driver("cuStreamSynchronize", self.stream)
        return self


def compare(name: str, kernel: jk.Kernel, x: jax.Array, expected: jax.Array) -> Row:
    ours, theirs = jax.jit(through_jaxkern, static_argnums=0), ThroughDriver(kernel, x)
    times = race(lambda: ours(kernel, x), theirs, seconds=0.05)
    assert jnp.array_equal(ours(kernel, x), expected)
    assert jnp.array_equal(theirs.y, expected)
    return Row(f"TMA {name} of 1 GiB", times[0], "the driver, directly", times[1], target=1 / 1.03)


def run() -> Iterator[Row]:
    if jk.device().capability < 90:
        return
    x = jax.block_until_ready(jax.random.uniform(jax.random.key(0), (SIDE, SIDE)))
    yield compare("copy", cu.move[False], x, x)
    yield compare("transpose", cu.move[True], x, x.T)
