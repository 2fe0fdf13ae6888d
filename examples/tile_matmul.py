"""A matrix product in CUDA Tile C++, with its gradient, tuned for the GPU at hand.

The kernel says what a block does to whole tiles. The compiler chooses the threads, the shared
memory, the copies and the tensor-core instructions. It needs jaxkern's extra `tile`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

SOURCE = r"""
#include <cuda_bf16.h>
#include <cuda_tile.h>
namespace ct = cuda::tiles;
using namespace ct::literals;

// c[m, n] = a[m, k] @ b[k, n], where n and k are multiples of 8. A block makes one tile of c.
// Without __restrict__, it is several times slower.
template <class T, int TM, int TN, int TK, int CTAS, int OCCUPANCY>
[[cutile::hint(0, num_cta_in_cga = CTAS, occupancy = OCCUPANCY)]]
__tile_global__ void matmul(const T* __restrict__ a, const T* __restrict__ b, T* __restrict__ c,
                            int m, int n, int k) {
  // Rows that are known to start at multiples of 16 bytes can be copied by TMA.
  a = ct::assume_aligned(a, 16_ic), b = ct::assume_aligned(b, 16_ic);
  c = ct::assume_aligned(c, 16_ic);
  n = ct::assume_divisible(n, 8_ic), k = ct::assume_divisible(k, 8_ic);
  ct::partition_view left{ct::tensor_span{a, ct::extents{m, k}}, ct::shape<TM, TK>{}};
  ct::partition_view right{ct::tensor_span{b, ct::extents{k, n}}, ct::shape<TK, TN>{}};
  ct::partition_view out{ct::tensor_span{c, ct::extents{m, n}}, ct::shape<TM, TN>{}};

  // Blocks sweep bands of 8 tile rows, so that those which run together share inputs in L2.
  int rows = (m + TM - 1) / TM, per_band = 8 * ((n + TN - 1) / TN), block = ct::bid().x;
  int top = block / per_band * 8, height = rows - top < 8 ? rows - top : 8;
  int i = top + block % per_band % height, j = block % per_band / height;

  auto sum = ct::zeros<ct::tile<float, ct::shape<TM, TN>>>();
  for (int step : ct::irange(0, (k + TK - 1) / TK))
    sum = ct::mma(left.load_masked(i, step), right.load_masked(step, j), sum);
  out.store_masked(ct::element_cast<T>(sum), i, j);
}
"""
cu = jk.Module(SOURCE)

CHOICES: dict[str, list] = {
    "tile": [(128, 128, 64), (128, 128, 128), (128, 256, 64), (256, 128, 64)],
    "ctas": [1, 2],
    "occupancy": [1, 2],
}


def fits(tile: tuple[int, int, int], ctas: int, occupancy: int) -> bool:
    """Whether the sums fit in registers. A tile is split among `ctas` multiprocessors."""
    return tile[0] * tile[1] <= 128 * 128 * ctas


def reference(a: jax.Array, b: jax.Array, **_: Any) -> jax.Array:
    return jnp.dot(a, b, preferred_element_type=jnp.float32).astype(a.dtype)


@jk.op(static_argnames=("tile", "ctas", "occupancy", "module"), reference=reference)
def matmul(
    a: jax.Array,
    b: jax.Array,
    tile: tuple[int, int, int] = (128, 128, 64),
    ctas: int = 1,
    occupancy: int = 1,
    module: jk.Module = cu,
) -> jax.Array:
    """`a @ b` for 16-bit floats. `module` may also be this kernel's cubin, from `jk.load`."""
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"a and b must be [m, k] and [k, n], got {a.shape} and {b.shape}.")
    (m, k), n = a.shape, b.shape[1]
    if not a.size or not b.size:
        return jnp.zeros((m, n), a.dtype)
    a, b = jnp.pad(a, [(0, 0), (0, -k % 8)]), jnp.pad(b, [(0, -k % 8), (0, -n % 8)])
    blocks = -(-m // tile[0]) * -(-n // tile[1])
    launch = module.matmul[a.dtype, *tile, ctas, occupancy](blocks)
    return launch(a, b, jk.out((m, b.shape[1])), m, b.shape[1], a.shape[1])[:, :n]


matmul.deftranspose(lambda g, a, b, **config: matmul(g, b.T, **config), argnum=0)
matmul.deftranspose(lambda g, a, b, **config: matmul(a.T, g, **config), argnum=1)


def main() -> None:
    if jax.default_backend() != "gpu":
        with jk.options(arch="sm_90a"):
            cubin = cu.matmul[jnp.bfloat16, 128, 128, 64, 1, 1].cubin
        print(f"Tile kernels need a GPU to run. For an H100, this one is {len(cubin)} bytes.")
        return
    a, b = np.random.default_rng(0).standard_normal((2, 4096, 4096)).astype(jnp.bfloat16)
    tuning = jk.tune(matmul, a, b, expected=reference(a, b), where=fits, **CHOICES)
    print(tuning)
    matmul.check(a[:300, :200], b[:200, :100], **tuning.best)


if __name__ == "__main__":
    main()
